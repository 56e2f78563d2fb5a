"""Replies and tool loops in Qwen4's chat format, on a Qwen4 model."""

import json
import shutil

import jsonschema
import pytest

from agent import (
    MESSAGES,
    cached,
    call_text,
    computed,
    force,
    message_of,
    result,
    system,
    tool,
    user,
)
from harness import qwen4
from harness.qwen4_chat import give_chat_format
from harness.server import Server, prose
from replies import assert_reply_everywhere

CALL, PARSED = call_text(path="a"), ("read", {"path": "a"})
EFFORT_CHANGED = "the reasoning effort or the thinking switch changed"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen4_chat")
    model = give_chat_format(qwen4.write(folder / "model", qwen4.MODELS["moe"]))
    with Server(model, folder / "cache", "--allow-forced-output") as running:
        yield running


@pytest.mark.parametrize(
    ("output", "reasoning", "text", "calls"),
    [
        ("So, use </think>Done.", "So, use", "Done.", []),
        ("```\ncode</think>Done.", "```\ncode", "Done.", []),
        (f"Maybe\n{CALL}\n</think>No.", f"Maybe\n{CALL}", "No.", []),
        (f"</think>{CALL}{CALL}", "", "", [PARSED] * 2),
        (f"Hm.</think>I will look.{CALL}{CALL}", "Hm.", "I will look.", [PARSED] * 2),
        (f"Hm.</think>```\nx\n```{CALL}", "Hm.", "```\nx\n```", [PARSED]),
        (f"Hm.</think>> quoted{CALL}", "Hm.", "> quoted", [PARSED]),
        ("Hm.</think>Write `<tool_call>` first.", "Hm.", "Write `<tool_call>` first.", []),
    ],
)
def test_replies(server, output, reasoning, text, calls):
    body = {"enable_thinking": True, "qwarm_force": {"text": output}}
    want = (reasoning, text, calls, "tool_calls" if calls else "stop")
    assert_reply_everywhere(server, [tool()], body, want)


def generated_text(server, answer):
    ids = [token["id"] for token in answer["choices"][0]["logprobs"]["content"]]
    return server.post("/detokenize", {"tokens": ids})["content"]


def test_constrained_replies_have_its_layout(server):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    settings = {"thinking_budget": 3, "max_tokens": 400, "logprobs": True}
    answer = server.chat("x", response_format=wanted, **settings)
    jsonschema.validate(json.loads(message_of(answer)["content"]), schema)
    assert "</think>{" in generated_text(server, answer)

    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    settings |= {"tools": tools, "tool_choice": "required", "thinking_budget": 0}
    answers = [server.chat("x", temperature=100, seed=i, **settings) for i in range(10)]
    assert max(len(message_of(answer)["tool_calls"]) for answer in answers) > 1
    for answer in answers:
        text = generated_text(server, answer)
        assert text.startswith("</think><tool_call>\n<function=f>\n")
        assert text.count("</tool_call><tool_call>") == len(message_of(answer)["tool_calls"]) - 1


def test_anthropics_system_blocks_share_a_turn(server):
    blocks = [{"type": "text", "text": text} for text in ("One.", "Two.")]
    prompt = server.post("/apply-template", {"messages": [system("One.\n\nTwo."), user("x")]})
    body = {"system": blocks, "messages": [user("x")], "thinking": {"type": "adaptive"}}
    counted = server.post(MESSAGES + "/count_tokens", body)["input_tokens"]
    assert counted == len(server.tokens(prompt["prompt"])) + 1  # ".\n\n" is not one token here.


def test_a_tool_loop_stays_warm_until_the_effort_changes(server):
    messages = [system(prose(300, 1)), user("Go.")]
    length = 0
    for step in range(4):
        reply = force(f"Step {step}.{CALL}{CALL}" if step != 2 else "Done.")
        answer = server.chat(messages, tools=[tool()], **reply)
        assert cached(answer) >= length - 1
        length = answer["usage"]["total_tokens"]
        message = {k: v for k, v in message_of(answer).items() if k != "reasoning_content"}
        results = [result(call["id"], " text\n") for call in message.get("tool_calls", [])]
        messages += [message, *(results or [user("More.")])]
        if step == 1:
            server.restart()

    server.chat("Another conversation.", reasoning_effort="low")
    answer = server.chat(messages, tools=[tool()], reasoning_effort="low")
    assert computed(answer) > length / 2
    assert EFFORT_CHANGED in server.line_of(answer)
    server.restart()
    answer = server.chat(messages, tools=[tool()], enable_thinking=False)
    assert EFFORT_CHANGED in server.line_of(answer)


def test_qwen38_names_a_change_of_effort_too(templates, hybrid, tmp_path):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(templates["qwen3_8"])
    messages = [system(prose(300, 2)), user("Go.")]
    with Server(folder, tmp_path / "cache") as server:
        server.chat(messages)
        for effort in ("low", "medium"):
            assert EFFORT_CHANGED in server.line_of(server.chat(messages, reasoning_effort=effort))
        edited = server.chat([system(prose(300, 3)), user("Go.")])
        assert "the system text differs" in server.line_of(edited)
