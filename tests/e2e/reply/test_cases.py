"""tests/data/cases.jsonl: small inputs of the kinds that break servers. The expected values are
model-labelled."""

import json

import pytest

from agent import CHAT, MESSAGES, RESPONSES, call_text, force, message_of, user
from harness.server import ROOT

LINES = (ROOT / "tests" / "data" / "cases.jsonl").read_text().splitlines()
CASES = {case["id"]: case for case in map(json.loads, LINES)}


def of_kind(kind):
    return [name for name, case in CASES.items() if case["kind"] == kind]


def through_chat(server, tools, body):
    answer = server.post(CHAT, {"messages": [user("x")], "tools": tools, **body})
    message = message_of(answer)
    calls = [
        (c["function"]["name"], json.loads(c["function"]["arguments"]))
        for c in message.get("tool_calls", [])
    ]
    finish = answer["choices"][0]["finish_reason"]
    return message.get("reasoning_content", ""), message["content"] or "", calls, finish


def through_chat_stream(server, tools, body):
    choices = [
        c["choices"][0]
        for c in server.stream(CHAT, {"messages": [user("x")], "tools": tools, **body})
    ]
    calls = {}
    for call in (call for choice in choices for call in choice["delta"].get("tool_calls", [])):
        calls.setdefault(call["index"], [call["function"].get("name"), ""])[1] += call["function"][
            "arguments"
        ]
    texts = (
        "".join(c["delta"].get(key, "") for c in choices)
        for key in ("reasoning_content", "content")
    )
    return (
        *texts,
        [(name, json.loads(text)) for name, text in calls.values()],
        choices[-1]["finish_reason"],
    )


def through_messages(server, tools, body):
    tools = [
        {"name": t["function"]["name"], "input_schema": t["function"]["parameters"]} for t in tools
    ]
    answer = server.post(MESSAGES, {"messages": [user("x")], "tools": tools, **body})
    texts = (
        "".join(block.get(key, "") for block in answer["content"]) for key in ("thinking", "text")
    )
    calls = [(block["name"], block["input"]) for block in answer["content"] if "input" in block]
    finish = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
    return *texts, calls, finish[answer["stop_reason"]]


def through_responses(server, tools, body):
    tools = [{"type": "function", **t["function"]} for t in tools]
    answer = server.stream(RESPONSES, {"input": "x", "tools": tools, **body})[-1]["response"]
    items = answer["output"]
    texts = (
        "".join(i["content"][0]["text"] for i in items if i["type"] == kind)
        for kind in ("reasoning", "message")
    )
    calls = [(item["name"], json.loads(item["arguments"])) for item in items if "call_id" in item]
    return (
        *texts,
        calls,
        "length" if answer["status"] == "incomplete" else "tool_calls" if calls else "stop",
    )


@pytest.mark.parametrize(
    "through", [through_chat, through_chat_stream, through_messages, through_responses]
)
@pytest.mark.parametrize("name", of_kind("parse"))
def test_output_is_parsed(tiny, name, through):
    case, want = CASES[name], CASES[name]["expect"]
    body = {
        "enable_thinking": case["thinking"],
        "qwarm_force": {"text": case["output"], "finish": case["ended"]},
    }
    got = through(tiny, case.get("tools") or [], body)
    calls = [(call["name"], call["arguments"]) for call in want["tool_calls"]]
    # As JSON, so that 1 and true differ.
    assert json.dumps(got) == json.dumps(
        (want["reasoning"], want["content"], calls, want["finish_reason"])
    )


def send(server, name):
    case = CASES[name]
    body = case["raw_body"].encode() if "raw_body" in case else case["body"]
    with server.open("POST", case["path"], body) as response:
        text = response.read().decode()
        assert response.status == case["expect"]["status"], text
    return text if text.startswith("data:") else json.loads(text)


@pytest.mark.parametrize("name", of_kind("request"))
def test_request_gets_its_status(tiny, name):
    send(tiny, name)


def prompt_of(server, name):
    return server.post("/apply-template", CASES[name]["body"])["prompt"]


def total_input(answer):
    return sum(count for key, count in answer["usage"].items() if "input" in key)


def test_the_billing_line_never_reaches_the_prompt(fresh):
    first, second, third = (send(fresh, name) for name in ("R04a", "R04b", "R37a"))
    assert "from=undo" in fresh.line_of(second)
    assert "diverged" not in fresh.line_of(second)
    assert total_input(first) == total_input(second) == total_input(third)


def test_a_system_message_of_only_noise_goes_with_all_its_blocks(tiny):
    noise = {"type": "text", "text": "x-anthropic-billing-header: 1"}
    blocks = [noise, {"type": "tool_use", "id": "a", "name": "f", "input": {}}]
    messages = [{"role": "system", "content": blocks}, {"role": "user", "content": "Hi"}]
    counts = [tiny.post(MESSAGES + "/count_tokens", {"messages": messages[i:]}) for i in (0, 1)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", ["R05a", "R27a"])
def test_a_late_system_message_extends_the_prompt(fresh, name):
    body = CASES[name]["body"]
    calls = force(call_text("open_file", path="b.c"))  # So that nothing is warmed ahead.
    without = fresh.post(
        MESSAGES, {**body, "messages": body["messages"][:-1], **calls, "max_tokens": 99}
    )
    line = fresh.line_of(send(fresh, name))
    assert "from=undo" in line
    assert f"cached={total_input(without) - 7} " in line  # All but the reply's opening.
    assert 'got "system\\n' in line


def test_system_and_developer_messages(tiny):
    assert prompt_of(tiny, "R25a").startswith("<|im_start|>system\nAnswer in French.<|im_end|>")
    assert "Answer briefly.\n\nUse British spelling." in prompt_of(tiny, "R26a")


def test_calls_in_the_history(tiny):
    prompt = prompt_of(tiny, "R28a")
    assert "</think>\n\n<tool_call>\n<function=open_file>\n<parameter=path>\na.c\n" in prompt
    assert "<tool_response>\nint x;\n</tool_response>" in prompt
    assert prompt == prompt_of(tiny, "R29a") == prompt_of(tiny, "R30a")


def test_tool_choices(tiny):
    assert "tool_calls" not in message_of(send(tiny, "R31a"))
    assert "'close_file', which is not declared" in send(tiny, "R31b")["error"]["message"]


def test_counts(tiny):
    whole = tiny.post(MESSAGES, {**CASES["R32a"]["body"], "max_tokens": 1})
    assert send(tiny, "R32a")["input_tokens"] == total_input(whole)
    *_, last, done = send(tiny, "R37b").strip().split("\n\n")
    usage = json.loads(last.removeprefix("data: "))["usage"]
    assert done == "data: [DONE]"
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]


def test_a_mixed_tool_list_offers_its_functions(tiny):
    body = {**CASES["R33a"]["body"], "tool_choice": {"type": "function", "name": "open_file"}}
    tiny.post(RESPONSES, body)


def test_spelled_control_tokens_stay_text(tiny):
    text = CASES["R42a"]["body"]["messages"][0]["content"]
    frame = len(tiny.tokens(prompt_of(tiny, "R42a").replace(text, "@"))) - 1
    assert send(tiny, "R42a")["usage"]["prompt_tokens"] == frame + len(
        tiny.tokens(text, parse_special=False)
    )
