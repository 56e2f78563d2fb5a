"""tests/data/field.jsonl: models that stray from their format, and clients written for other
servers. The expected values are model-labelled. A case whose `why` begins "The limit of" shows what
a repair must leave alone."""

import base64
import json
import re

import pytest

from agent import CHAT, cached, message_of
from harness.server import ROOT
from replies import assert_parsed, read_chat, read_responses

LINES = (ROOT / "tests" / "data" / "field.jsonl").read_text().splitlines()
CASES = [json.loads(line) for line in LINES]


def each_case(kind):
    cases = [case for case in CASES if case["kind"] == kind]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


@each_case("parse")
def test_output_is_parsed(tiny, case):
    assert_parsed(tiny, case)


def prompt_of(server, body):
    return server.post("/apply-template", body)["prompt"]


def replies(server, case):
    """(reasoning, text, calls, finish) for each seed, whole and streamed."""
    if "body_base64" in case:
        body = base64.b64decode(case["body_base64"])
        yield read_responses(server.request("POST", case["path"], body, case["headers"])[1])
        return
    for seed in range(case.get("seeds", 1)):
        body = case["body"] | {"seed": seed}
        whole = read_chat(server.post(case["path"], body))
        assert read_chat(server.stream(case["path"], body)) == whole
        yield whole


def check_reply(reply, want):
    reasoning, text, calls, finish = reply
    if "reply" in want:
        fields = ("reasoning", "content", "tool_calls", "finish_reason")
        assert [reasoning, text.strip(), calls, finish] == [want["reply"][f] for f in fields]
    if "answered" in want:
        assert finish == "length" or text.strip()
    if "calls_among" in want:
        assert calls and {name for name, _ in calls} <= set(want["calls_among"])
    for key, pattern in want.get("values_match", {}).items():
        assert calls and all(re.fullmatch(pattern, json.loads(a)[key]) for _, a in calls)


@each_case("request")
def test_request_is_served(tiny, case):
    want, body = case["expect"], case.get("body")
    before = tiny.post(CHAT, case["after"]) if "after" in case else None
    sent = base64.b64decode(case["body_base64"]) if "body_base64" in case else body
    method = "POST" if sent else "GET"
    status, answer = tiny.request(method, case["path"], sent, case.get("headers", {}))
    assert status == want["status"], answer
    assert all(text in json.dumps(answer) for text in want.get("text_has", []))
    assert all(text in prompt_of(tiny, body) for text in want.get("prompt_has", []))
    if "prompt_ends" in want:
        assert prompt_of(tiny, body).endswith(want["prompt_ends"])
    if "prompt_as_with" in want:
        assert prompt_of(tiny, body) == prompt_of(tiny, body | want["prompt_as_with"])
    if "reuses" in want:
        assert cached(answer) >= want["reuses"] * before["usage"]["prompt_tokens"]
    if "reasoning_tokens_of" in want:
        assert message_of(answer)["reasoning_content"] == want["reasoning_tokens_of"]
        counted = answer["usage"]["completion_tokens_details"]["reasoning_tokens"]
        assert 0 <= counted - len(tiny.tokens(want["reasoning_tokens_of"])) <= 3
    if want.keys() & {"reply", "answered", "calls_among", "values_match"}:
        for reply in replies(tiny, case):
            check_reply(reply, want)
