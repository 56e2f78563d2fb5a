"""The cache against the habits of real clients."""

import json
import re
import shutil

import pytest

from agent import (
    CHAT,
    MESSAGES,
    assistant,
    cached,
    call_text,
    calling,
    computed,
    force,
    message_of,
    result,
    system,
    tool,
    user,
)
from harness.server import Server, await_true, events, prose, run

TOOLS = [tool(), tool("grep")]
NEW = 40  # More than a short message and the turn's frame, and less than any reply here.


def step(server, messages, number, **settings):
    """One round of a tool loop, with a long reasoning."""
    forced = force(call_text(path=f"{number}.c", limit=3), reasoning=prose(100, number))
    answer = server.chat(messages, tools=TOOLS, **forced, **settings)
    reply = message_of(answer)
    messages += [reply, result(reply["tool_calls"][0]["id"], "ok")]
    return answer


def conclude(server, messages):
    answer = server.chat(messages, tools=TOOLS, **force("All done.", reasoning=prose(100, 0)))
    messages.append(message_of(answer))
    server.await_idle()


def set_arguments(reply, **arguments):
    reply["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments, separators=(",", ":"))


@pytest.mark.parametrize(
    "mangle",
    [
        lambda reply: reply.pop("reasoning_content"),
        lambda reply: reply.update(
            content="\n\n", reasoning_content=reply["reasoning_content"] + "\n"
        ),
        lambda reply: set_arguments(reply, limit=3.0, whole=False, path="1.c"),
    ],
)
def test_the_reply_cache_undoes_harmless_changes_across_a_restart(fresh, mangle):
    messages = [user("Go.")]
    step(fresh, messages, 1)
    mangle(messages[1])
    fresh.restart()
    assert computed(step(fresh, messages, 2)) < NEW


@pytest.mark.parametrize(
    ("mangle", "shown"),
    [
        (lambda reply: set_arguments(reply, path="other.c", limit=3), "other.c"),
        (lambda reply: set_arguments(reply, path="1.c", limit=3, whole=True), "<parameter=whole>"),
        (lambda reply: set_arguments(reply, path="1.c", limit=3, dry=False), "<parameter=dry>"),
        (lambda reply: set_arguments(reply, path="1.c", limit=3, whole=None), "<parameter=whole>"),
        (lambda reply: reply.update(reasoning_content="Mine."), "<think>\nMine.\n"),
        (lambda reply: reply.update(content="Added."), "Added."),
    ],
)
def test_the_clients_version_wins_over_a_real_change(fresh, mangle, shown):
    messages = [user("Go.")]
    step(fresh, messages, 1)
    mangle(messages[1])
    assert shown in fresh.post("/apply-template", {"messages": messages, "tools": TOOLS})["prompt"]
    assert "the client changed the reply" in fresh.line_of(step(fresh, messages, 2))


def test_strict_prompt_renders_only_and_all_that_was_sent(tmp_path):
    with Server("random:tiny", tmp_path, "--allow-forced-output", "--strict-prompt") as server:
        messages = [system("x-anthropic-billing-header: 1"), user("Go.")]
        step(server, messages, 1)
        del messages[2]["reasoning_content"]
        prompt = server.post("/apply-template", {"messages": messages, "tools": TOOLS})["prompt"]
        assert "<think>\n\n</think>\n\n<tool_call>" in prompt
        assert "billing" in prompt
        conclude(server, messages)
    assert "AHEAD" not in server.log


@pytest.mark.parametrize("between", [[], [system("Late.")], [user("Also this.")]])
def test_results_are_rendered_in_the_order_of_their_calls(tiny, between):
    reply = calling("a", path="1")
    reply["tool_calls"] += calling("b", path="2")["tool_calls"]

    def prompt(*rest):
        return tiny.post("/apply-template", {"messages": [user("Go."), *rest]})["prompt"]

    first, second = result("a", "first"), result("b", "second")
    want = prompt(reply, first, *between, second)
    assert want.index("first") < want.index("second")
    assert prompt(reply, second, *between, first) == want
    apart = prompt(calling("a", path="1"), calling("b", path="2"), second, *between, first)
    assert apart.index("first") < apart.index("second")


def test_the_model_sees_that_a_result_is_an_error(tiny):
    def prompt(**fields):
        messages = [user("Go."), calling("a", path="1"), result("a", "No file.") | fields]
        return tiny.post("/apply-template", {"messages": messages})["prompt"]

    assert prompt(is_error=False) == prompt()
    assert prompt(is_error=True) == prompt().replace("No file.", "[tool error]\nNo file.")


def test_the_billing_line_takes_nothing_of_the_next_part_with_it(tiny):
    def prompt(*texts):
        messages = [system([{"type": "text", "text": text} for text in texts]), user("Go.")]
        return tiny.post("/apply-template", {"messages": messages})["prompt"]

    assert prompt("x-anthropic-billing-header: 1", "Be brief.") == prompt("Be brief.")


def test_schema_keys_keep_the_order_that_a_reply_was_generated_under(fresh):
    messages = [user("Begin.")]
    settings = {"enable_thinking": False, **force("Ready.")}
    fresh.chat(messages, tools=TOOLS, **settings)
    fresh.await_idle()
    reordered = json.loads(json.dumps(TOOLS, sort_keys=True))
    answer = fresh.chat([*messages, assistant("Ready."), user("On.")], tools=reordered, **settings)
    assert computed(answer) < NEW
    new = fresh.post("/apply-template", {"messages": messages, "tools": reordered})["prompt"]
    assert json.dumps(reordered[0]) in new


def test_a_conversation_keeps_its_order_of_blocks_and_its_tools(fresh):
    messages = [system("One."), system("Two."), user("Go.")]
    step(fresh, messages, 1)
    messages[:2] = messages[1::-1]
    assert computed(fresh.chat(messages, tools=TOOLS[::-1], **force("Fine."))) < NEW
    fresh.await_idle()
    # As Codex compacts: the same history without its tools.
    compact = fresh.chat(
        [*messages, assistant("Fine."), user("Summarise.")], **force(call_text(path="x"))
    )
    assert computed(compact) < NEW
    assert "tool_calls" not in message_of(compact)
    stranger = fresh.post("/apply-template", {"messages": messages[:3]})["prompt"]
    assert "<tools>" not in stranger


@pytest.mark.threads
def test_a_short_loop_is_computed_without_its_reasoning_while_the_user_reads(fresh):
    messages = [user("Go.")]
    for number in range(3):
        step(fresh, messages, number)
    conclude(fresh, messages)
    fresh.await_log("AHEAD")
    messages.append(user("Next."))
    prompt = fresh.post("/apply-template", {"messages": messages, "tools": TOOLS})["prompt"]
    assert prompt.count("<think>") == 1
    assert computed(step(fresh, messages, 9)) < NEW


def test_a_short_prompt_resumes_at_its_human_message_when_reasoning_is_dropped(fresh):
    """The prompt is too short for a checkpoint, so only a snapshot in memory can spare it."""
    messages = [user("Go.")]
    first = step(fresh, messages, 0)["usage"]["prompt_tokens"]
    conclude(fresh, messages)
    assert first - NEW < int(fresh.await_log(r"AHEAD cached=(\d+)")[1]) < 512


def test_a_long_loop_keeps_its_reasoning_so_a_quick_follow_up_is_warm(fresh):
    messages = [user("Go.")]
    for number in range(3):
        step(fresh, messages, number)
        messages[-1]["content"] = fresh.filler(700, number)
        del messages[-2]["reasoning_content"]
    messages.append(message_of(fresh.chat(messages, tools=TOOLS, **force("All done."))))
    messages.append(user("Next."))
    assert computed(step(fresh, messages, 9)) < NEW
    assert "AHEAD" not in fresh.log
    conclude(fresh, messages)
    body = {"messages": [*messages, user("More.")], "tools": TOOLS}
    assert fresh.post("/apply-template", body)["prompt"].count("</think>") == 4


def test_kept_reasoning_follows_from_the_history_alone(tiny):
    def keeps(*loop, tools=TOOLS, then="Next."):
        body = {"messages": [user("Go."), *loop, user(then)], "tools": tools}
        return "WHY" in tiny.post("/apply-template", body)["prompt"]

    def loop(digits):
        return [calling("a", "WHY", path="1"), result("a", "1" * digits), assistant("Done.")]

    def length(messages):  # With its reasoning, as the newest loop has it.
        body = {"messages": [user("Go."), *messages]}
        return len(tiny.tokens(tiny.post("/apply-template", body)["prompt"]))

    longest = 1 + 2048 - (length(loop(1)) - length([]))  # Each digit is a token.
    assert not keeps(*loop(longest))
    assert keeps(*loop(longest + 1))
    assert not keeps(*loop(longest + 1), tools=[])
    assert keeps(*loop(1)[:2])
    assert keeps(*loop(1)[:1])
    assert keeps(*loop(1), then="[Request interrupted by user]\nStop.")
    assert not keeps(assistant("Done.") | {"reasoning_content": "WHY" + "1" * 3000})
    assert keeps(assistant("1" * 3000) | {"reasoning_content": "WHY"})


def test_a_hit_that_rereads_much_says_so(fresh):
    messages = [system(fresh.filler(600, 1)), user("Go.")]
    step(fresh, messages, 1)
    messages[-1]["content"] = fresh.filler(1000, 2)
    assert "re-read" not in fresh.line_of(step(fresh, messages, 2))
    messages += [assistant("Done."), user("Next.")]
    line = fresh.line_of(step(fresh, messages, 3))
    reread = re.search(r"HIT .* re-read (\d+) tokens of earlier turns: the template drops", line)
    assert reread and 1000 < int(reread[1]) < 1200


@pytest.mark.parametrize("partial", [[], [assistant("I was about")]])
def test_an_interrupted_loop_keeps_its_reasoning_for_good(fresh, partial):
    messages = [user("Go.")]
    for number in range(8):
        messages += [
            calling(f"c{number}", prose(100, number), path="a"),
            result(f"c{number}", prose(300, number)),
        ]
    body = {"messages": messages, "tools": TOOLS, "stream": True, "ignore_eos": True, "seed": 1}
    with fresh.open("POST", CHAT, body) as response:
        next(c for c in events(response) if c["choices"][0]["delta"].get("reasoning_content"))
    fresh.await_idle()
    messages += [*partial, user("Stop.")]
    answer = step(fresh, messages, 1)
    assert cached(answer) > 4000
    assert computed(answer) < NEW
    conclude(fresh, messages)
    fresh.restart()
    assert computed(step(fresh, [*messages, user("More.")], 2)) < NEW


def test_qwen36_keeps_reasoning_when_there_are_tools(templates, hybrid, tmp_path):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(templates["qwen3_6"])
    with Server(folder, tmp_path / "cache", "--allow-forced-output") as server:
        messages = [user("Go.")]
        step(server, messages, 1)
        conclude(server, messages)
        messages.append(user("Next."))
        assert computed(step(server, list(messages), 2)) < NEW
        body = {
            "messages": messages,
            "tools": TOOLS,
            "chat_template_kwargs": {"preserve_thinking": False},
        }
        assert server.post("/apply-template", body)["prompt"].count("<think>") == 1
    assert "AHEAD" not in server.log


def test_the_log_names_a_changing_line_and_the_flag_that_drops_it(tmp_path):
    def converse(server):
        messages = [user("Go.")]
        for number in range(4):
            opening = system(f"{prose(60, 1)}\nThe user's turn (id): {number}f3a9\n{prose(400, 2)}")
            answer = server.chat([opening, *messages], **force("Yes."))
            messages += [message_of(answer), user("More.")]
        return answer

    with Server("random:tiny", tmp_path / "a", "--allow-forced-output") as server:
        line = server.line_of(converse(server))
        assert re.search(
            r'token \d+ in message 0 \(system\): had "\df3a9.*got "3f3a9.*system text differs', line
        )
        pattern = server.await_log(r"keeps changing in the line \"The user's.* --drop-line '(.*)'")[
            1
        ]
    with Server(
        "random:tiny", tmp_path / "b", "--allow-forced-output", "--drop-line", pattern
    ) as server:
        assert computed(converse(server)) < NEW


def test_a_recorded_trace_replays_and_holds_no_key(tmp_path):
    trace = tmp_path / "a trace.jsonl"
    with Server(
        "random:tiny", tmp_path / "cache", "--allow-forced-output", "--record", trace
    ) as server:
        messages = [system(prose(500, 1)), user("Go.")]
        answers = []
        for number in range(2):
            answers.append(step(server, messages, number))
            # A request is recorded after its answer has gone out, so the next could overtake it.
            await_true(lambda: trace.read_bytes().count(b"\n") == len(answers))
        keys = {"Authorization": "Bearer hunter2", "X-Api-Key": "hunter2", "X-App": "cli"}
        assert (
            server.request("POST", MESSAGES + "/count_tokens", {"messages": [user("x")]}, keys)[0]
            == 200
        )
    assert "hunter2" not in trace.read_text()
    assert trace.stat().st_mode & 0o077 == 0
    trace.write_bytes(b"\xef\xbb\xbf" + trace.read_bytes().replace(b"\n", b"\r\n\r\n"))
    report = json.loads(run("bench", "replay", trace, "--json").stdout)
    rows = report["traces"][0]["requests"]
    assert [row["computed"] for row in rows] == [computed(answer) for answer in answers]
    assert [row["offered"] for row in rows] == [
        answer["usage"]["prompt_tokens"] for answer in answers
    ]
    assert report["ratio"] == 1
    trace.write_text('{"path": "/v1/messages", "body": {}}')
    assert "line 1: 'messages' must be" in run("bench", "replay", trace).stderr


@pytest.mark.threads
def test_replay_counts_the_work_ahead_after_the_last_request(tmp_path):
    body = {"messages": [user("Go.")], "tools": [tool()]}
    trace = tmp_path / "trace.jsonl"
    reply = {"reasoning": "Hm.", "text": "Done."}
    trace.write_text(json.dumps({"path": CHAT, "body": body, "reply": reply}))
    done = run("bench", "replay", trace, trace, "--json")
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout)["traces"]
    assert first["ahead"] > 0 and first == second
