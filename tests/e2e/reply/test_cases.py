"""tests/data/cases.jsonl: small inputs of the kinds that break servers. The expected values are
model-labelled."""

import json

import pytest

from agent import MESSAGES, RESPONSES, call_text, force, message_of
from harness.server import ROOT
from replies import assert_parsed

LINES = (ROOT / "tests" / "data" / "cases.jsonl").read_text().splitlines()
CASES = {case["id"]: case for case in map(json.loads, LINES)}


def of_kind(kind):
    return [name for name, case in CASES.items() if case["kind"] == kind]


@pytest.mark.parametrize("name", of_kind("parse"))
def test_output_is_parsed(tiny, name):
    assert_parsed(tiny, CASES[name])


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
