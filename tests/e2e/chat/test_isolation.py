"""No conversation changes another's prompt, or shows through any route."""

import copy
import json
import random
import re
import shutil
import tarfile

import pytest

from agent import (
    MESSAGES,
    RESPONSES,
    assistant,
    call_text,
    force,
    message_of,
    result,
    system,
    tool,
    user,
)
from harness.server import ROOT, Server, prose

KEEP = ("--allow-forced-output", "--preserve-thinking", "on")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Shows all reasoning, so that any that leaks is in the prompt."""
    with Server("random:tiny", tmp_path_factory.mktemp("cache"), *KEEP) as running:
        yield running


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    """Remembers nothing."""
    flags = (*KEEP, "--disable-prefix-cache")
    with Server("random:tiny", tmp_path_factory.mktemp("cache"), *flags) as running:
        yield running


def prompt_of(server, messages, tools=()):
    return server.post("/apply-template", {"messages": messages, "tools": list(tools)})["prompt"]


def reply_to(server, messages, text, reasoning, tools=()):
    """The reply as a client that drops reasoning sends it back."""
    reply = message_of(server.chat(messages, tools=list(tools), **force(text, reasoning)))
    reply.pop("reasoning_content", None)
    return reply


def shuffled_keys(rng, value):
    if isinstance(value, dict):
        return {key: shuffled_keys(rng, value[key]) for key in rng.sample(list(value), len(value))}
    return value


class Conversation:
    """It equals many others, except for its marker, which stands in one place of its opening."""

    PLACES = ("system", "late system", "tool", "user", "reasoning", "result", "argument")

    def __init__(self, rng, marker):
        self.rng, self.marker = rng, marker
        place = rng.choice(self.PLACES)
        at = {name: marker if name == place else "" for name in self.PLACES}
        self.blocks = [system("One."), system("Two." + at["system"])]
        self.tools = [tool(), tool("grep" + at["tool"])] if at["tool"] or rng.random() < 0.7 else []
        self.history = [user("Go." + at["user"])]
        if at["late system"]:
            self.history.append(system(marker))
        if at["reasoning"]:
            self.history += [assistant("Yes.") | {"reasoning_content": marker}, user("More.")]
        if at["result"] or at["argument"]:
            function = {"name": "read", "arguments": json.dumps({"path": "a" + at["argument"]})}
            self.history += [
                {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
                result("c", "ok" + at["result"]),
            ]
        self.replies = 0
        self.prompt = ""

    def request(self):
        """The order of blocks, tools and keys changes every time."""
        rng = self.rng
        tools = [shuffled_keys(rng, t) for t in rng.sample(self.tools, len(self.tools))]
        return rng.sample(self.blocks, 2) + self.history, tools

    def advance(self, server, messages, tools):
        calls = tools and self.rng.random() < 0.5
        text = call_text(path="a") if calls else "Yes."
        reply = reply_to(server, messages, text, f"About {self.marker}.", tools)
        answer = result(reply["tool_calls"][0]["id"], "ok") if calls else user("More.")
        self.history += [reply, answer]
        self.replies += 1


def imitate(conversation):
    """All that a stranger could guess: everything but the marker and the call ids."""
    text = json.dumps(conversation.request()).replace(conversation.marker, "")
    return json.loads(re.sub(r"call_\w+", "call_0123456789abcdef", text))


@pytest.mark.parametrize("seed", range(2))
def test_other_conversations_never_change_a_prompt(server, empty, seed):
    rng = random.Random(seed)
    conversations = [Conversation(rng, f"MARK{seed}x{n}K") for n in range(12)]
    for _ in range(50):
        own = rng.choice(conversations)
        messages, tools = own.request()
        prompt = prompt_of(server, messages, tools)
        assert set(re.findall(r"MARK\w+K", prompt)) == {own.marker}
        assert prompt.count(f"About {own.marker}.") == own.replies
        if own.replies == 0:
            assert prompt == prompt_of(empty, messages, tools)
        assert prompt.startswith(own.prompt)
        own.prompt = prompt
        own.advance(server, messages, tools)

        messages, tools = imitate(own)
        tools = rng.choice([tools, []])
        assert prompt_of(server, messages, tools) == prompt_of(empty, messages, tools)


def test_a_chat_without_tools_gets_none_from_a_stranger(server, empty):
    opening = [system("Shared."), user("Hello.")]
    own = reply_to(server, opening, "Hi.", "")
    reply_to(server, opening, "Hi.", "", [tool("secret")])
    messages = [*opening, own, user("Which tools do you have?")]
    assert prompt_of(server, messages) == prompt_of(empty, messages)


def test_only_an_issued_call_id_brings_back_reasoning_and_tools(server, empty):
    messages = [user("Read it.")]
    reply = reply_to(server, messages, call_text(path="a"), "SECRET", [tool()])
    issued = reply["tool_calls"][0]["id"]
    again = server.chat(messages, tools=[tool()], **force(call_text(path="a"), "OTHER"), seed=1)
    twin = server.chat(messages, tools=[tool()], **force(call_text(path="a"), "OTHER"), seed=1)
    assert message_of(again)["tool_calls"][0]["id"] != message_of(twin)["tool_calls"][0]["id"]
    for tools in ([tool()], []):
        prompt = prompt_of(server, [*messages, reply, result(issued, "ok")], tools)
        assert "SECRET" in prompt and "<tools>" in prompt
        for foreign in ("call_1", "", issued[:-1], issued[-8:]):
            forged = copy.deepcopy(reply)
            forged["tool_calls"][0]["id"] = foreign
            history = [*messages, forged, result(foreign, "ok")]
            assert prompt_of(server, history, tools) == prompt_of(empty, history, tools)


def test_an_issued_item_id_brings_back_tools(server):
    def prompt_tokens(items):
        body = {"input": [user("Compact."), *items, user("Summarise.")], **force("Short.")}
        return server.post(RESPONSES, body)["usage"]["input_tokens"]

    body = {"input": "Compact.", "tools": [{"type": "function", **tool()["function"]}]}
    first = server.post(RESPONSES, body | force("Done."))
    foreign = [item | {"id": "msg_0123456789abcdef_0"} for item in first["output"]]
    assert prompt_tokens(foreign) < first["usage"]["input_tokens"]
    assert prompt_tokens(first["output"]) > first["usage"]["total_tokens"]


def test_a_prefill_that_equals_a_reply_stays_the_clients_own(server, empty):
    body = {"messages": [user("Agreed?")], "thinking": {"type": "adaptive"}}
    server.post(MESSAGES, body | force("Yes.", prose(50, 1)))
    body["messages"].append(assistant("Yes."))
    count = MESSAGES + "/count_tokens"
    assert server.post(count, body) == empty.post(count, body)
    body["messages"].append(user("Why?"))
    assert server.post(count, body)["input_tokens"] > empty.post(count, body)["input_tokens"] + 50


def test_equal_openings_keep_their_own_reasoning_or_none(server):
    opening = [user("Twins.")]
    first = [*opening, reply_to(server, opening, "Yes.", "FIRST"), user("One.")]
    first += [reply_to(server, first, "Fine.", "FIRST"), user("More.")]
    before = prompt_of(server, first)
    assert before.count("FIRST") == 2

    second = [*opening, reply_to(server, opening, "Yes.", "SECOND"), user("Two.")]
    assert prompt_of(server, first) == before
    assert not re.search("FIRST|SECOND", prompt_of(server, second))
    second += [reply_to(server, second, "Fine.", "LATER"), user("More.")]
    assert re.findall("FIRST|SECOND|LATER", prompt_of(server, second)) == ["LATER"]


def test_a_peers_replies_follow_the_same_rules(server, empty, tmp_path):
    messages = [system("Private."), user("Peer.")]
    messages += [reply_to(server, messages, "Yes.", "SECRET"), user("More.")]
    with Server("random:tiny", tmp_path, *KEEP, "--cache-read-dir", server.cache) as peer:
        assert "SECRET" in prompt_of(peer, messages)
        assert prompt_of(peer, messages[1:]) == prompt_of(empty, messages[1:])


def test_the_list_of_requests_quotes_cached_text_only_to_its_own_conversation(server):
    def cached_text(messages):
        answer = server.chat(messages, **force("Yes."))
        recent = server.get("/v1/requests")["data"]
        return next(r for r in recent if r["id"] == answer["id"])["divergence"].get("had", "")

    history = [user("Listed."), assistant("Yes."), user("A question of my own.")]
    server.chat([system("The password is SECRET."), *history], **force("Yes."))
    assert cached_text([system("The password is ?"), *history[:2], user("Another.")]) == ""
    assert "SECRET" in cached_text([system("The password is !"), *history])


def test_a_version_1_reply_needs_a_checkpoint_of_the_same_prompt(tmp_path):
    with tarfile.open(ROOT / "tests" / "data" / "store-v1.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            with (tmp_path / member.name).open("wb") as file:
                shutil.copyfileobj(archive.extractfile(member), file)
    case = json.loads((tmp_path / "expected.json").read_text())[0]
    messages = case["request"]["messages"]
    with Server(tmp_path / "model", tmp_path / "cache", *case["flags"]) as old:
        assert "Easy." not in prompt_of(old, [system("A stranger."), *messages])
        assert "Easy." not in prompt_of(old, messages, [tool()])
        messages += [reply_to(old, messages, "That one.", "New."), user("Sure?")]
        assert re.findall(r"Easy\.|New\.", prompt_of(old, messages)) == ["Easy.", "New."]
