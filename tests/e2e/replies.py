"""Reads a reply as (reasoning, text, calls, finish) from each protocol, whole or streamed."""

import json

from agent import CHAT, MESSAGES, RESPONSES, message_of, user

STOP_REASONS = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}


def read_chat(answer):
    """`answer` is a whole answer, or a stream's list of chunks."""
    stream = isinstance(answer, list)
    if stream:
        choices = [chunk["choices"][0] for chunk in answer]
        parts = [choice["delta"] for choice in choices]
    else:
        choices, parts = answer["choices"], [message_of(answer)]
    calls = {}
    for call in (call for part in parts for call in part.get("tool_calls", [])):
        function = call["function"]
        key = call["index"] if stream else call["id"]
        calls.setdefault(key, [function.get("name"), ""])[1] += function["arguments"]
    texts = ("".join(p.get(key) or "" for p in parts) for key in ("reasoning_content", "content"))
    return *texts, list(calls.values()), choices[-1]["finish_reason"]


def through_chat(server, tools, body, stream):
    body = {"messages": [user("x")], "tools": tools, **body}
    return read_chat((server.stream if stream else server.post)(CHAT, body))


def through_messages(server, tools, body, stream):
    functions = [tool["function"] for tool in tools]
    tools = [{"name": f["name"], "input_schema": f["parameters"]} for f in functions]
    body = {"messages": [user("x")], "tools": tools, **body}
    if stream:
        events = server.stream(MESSAGES, body)
        parts = [e.get("content_block") or e.get("delta") or {} for e in events]
    else:
        answer = server.post(MESSAGES, body)
        parts = [*answer["content"], answer]
    calls = []
    for part in parts:
        if part.get("type") == "tool_use":
            calls.append([part["name"], "" if stream else json.dumps(part["input"])])
        elif "partial_json" in part:
            calls[-1][1] += part["partial_json"]
    texts = ("".join(part.get(key, "") for part in parts) for key in ("thinking", "text"))
    reason = next(part["stop_reason"] for part in parts if part.get("stop_reason"))
    return *texts, calls, STOP_REASONS[reason]


def read_responses(answer):
    """`answer` is a whole answer, or a stream's list of events."""
    if isinstance(answer, list):
        events, answer = answer, answer[-1]["response"]
        items = [e["item"] for e in events if e["type"] == "response.output_item.done"]
    else:
        items = answer["output"]
    texts = (
        "".join(item["content"][0]["text"] for item in items if item["type"] == kind)
        for kind in ("reasoning", "message")
    )
    calls = [[item["name"], item["arguments"]] for item in items if "call_id" in item]
    ended = "tool_calls" if calls else "stop"
    return *texts, calls, "length" if answer["status"] == "incomplete" else ended


def through_responses(server, tools, body, stream):
    body = {"input": "x", "tools": [{"type": "function", **t["function"]} for t in tools], **body}
    return read_responses((server.stream if stream else server.post)(RESPONSES, body))


def without_repeated_keys(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


def assert_reply_everywhere(server, tools, body, want):
    for through in (through_chat, through_messages, through_responses):
        for stream in (False, True):
            reasoning, text, calls, finish = through(server, tools, body, stream)
            calls = [(n, json.loads(a, object_pairs_hook=without_repeated_keys)) for n, a in calls]
            # As JSON, so that 1, 1.0 and true differ.
            got = json.dumps((reasoning, text, calls, finish))
            assert got == json.dumps(want), (through.__name__, stream)


def assert_parsed(server, case):
    """Checks a case of the kind `parse` from tests/data."""
    want = case["expect"]
    body = {
        "enable_thinking": case["thinking"],
        "qwarm_force": {"text": case["output"], "finish": case["ended"]},
    }
    calls = [(call["name"], call["arguments"]) for call in want["tool_calls"]]
    reply = (want["reasoning"], want["content"], calls, want["finish_reason"])
    assert_reply_everywhere(server, case.get("tools") or [], body, reply)
