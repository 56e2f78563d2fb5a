"""Thinking budgets, and replies that loop."""

import pytest

from agent import CHAT, MESSAGES, RESPONSES, force, message_of, user

# Whatever is written once is written for ever.
STUCK = {"frequency_penalty": -100, "enable_thinking": False, "max_tokens": 2100}


def tokens_of(answer):
    return [entry["token"] for entry in answer["choices"][0]["logprobs"]["content"]]


@pytest.mark.parametrize("budget", [0, 1, 12])
def test_a_budget_closes_the_reasoning(tiny, budget):
    settings = {"enable_thinking": True, "logprobs": True, "max_tokens": 30, "ignore_eos": True}
    free = tokens_of(tiny.chat("Think.", **settings))
    answer = tiny.chat("Think.", thinking_budget=budget, **settings)
    held = tokens_of(answer)
    end = held.index("</think>") - 1
    assert budget <= end <= budget + 3  # A character may have been open.
    assert held[: end + 3] == [*free[:end], "\n", "</think>", "\n\n"]
    assert "</think>" not in free and len(held) == 30 and message_of(answer)["content"]


def test_each_protocol_has_a_budget(tiny):
    settings = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
    thinking = {"type": "enabled", "budget_tokens": 5}
    answer = tiny.post(MESSAGES, {"messages": [user("x")], "thinking": thinking, **settings})
    assert [block["type"] for block in answer["content"]] == ["thinking", "text"]
    reasoning = {"effort": "low", "max_tokens": 5}
    answer = tiny.post(RESPONSES, {"input": "x", "reasoning": reasoning, **settings})
    assert [item["type"] for item in answer["output"]] == ["reasoning", "message"]
    status, answer = tiny.request("POST", CHAT, {"messages": [user("x")], "thinking_budget": "few"})
    assert status == 400 and "'thinking_budget' must be" in answer["error"]["message"]


def test_a_loop_ends_the_reply(tiny):
    answer = tiny.chat("Go on.", **STUCK)
    assert answer["choices"][0]["finish_reason"] == "length"
    assert answer["usage"]["completion_tokens"] == 2048
    tiny.await_log(f"ended {answer['id']} in an endless loop with a period of 1 ")


def test_a_loop_that_was_asked_for_goes_on(tiny):
    assert tiny.chat("Go on.", ignore_eos=True, **STUCK)["usage"]["completion_tokens"] == 2100
    answer = tiny.chat("Go on.", **force("0" * 2100))
    assert message_of(answer)["content"] == "0" * 2100
