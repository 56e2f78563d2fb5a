"""Output that strays from the format, through the whole server. The parser's unit tests have the
variants of each slip. The expected values are model-labelled."""

import json
import random

import pytest

from agent import cached, call_text, message_of, result, tool, user
from replies import assert_reply_everywhere

CALL = call_text(path="a.c", limit=5)
READ = ("read", {"path": "a.c", "limit": 5})
EXAMPLE = f"Like this:\n\n~~~\n{CALL}\n~~~"
JSON_BODY = json.dumps({"name": READ[0], "arguments": json.dumps(READ[1])})

# Output that starts in the reasoning, and the text and the calls that it means.
SLIPS = {
    "call in the reasoning": (f"Hm.\n{CALL}\n</think>", "", [READ]),
    "think end twice": (f"Hm.\n</think>\n</think>\n\n{CALL}", "", [READ]),
    "no opener": ("Hm.\n</think>\n\nSo.\n" + CALL.removeprefix("<tool_call>"), "So.", [READ]),
    "unclosed value": ("Hm.\n</think>\n\n" + CALL.replace("</parameter>\n", ""), "", [READ]),
    "JSON body": (f"Hm.\n</think>\n\n<tool_call>\n{JSON_BODY}\n</tool_call>", "", [READ]),
    "fraction": ("Hm.\n</think>\n\n" + call_text(path="a.c", limit=5.0), "", [READ]),
    "example": (f"Hm.\n</think>\n\n{EXAMPLE}\n\n{CALL}", EXAMPLE, [READ]),
}


def forcing(output):
    return {"enable_thinking": True, "qwarm_force": {"text": output, "finish": "stop"}}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_is_repaired_and_stays_warm(tiny, name):
    output, text, calls = SLIPS[name]
    assert_reply_everywhere(tiny, [tool()], forcing(output), ("Hm.", text, calls, "tool_calls"))
    first = tiny.chat(name, tools=[tool()], **forcing(output))
    reply = message_of(first)
    history = [user(name), reply, result(reply["tool_calls"][0]["id"], "ok")]
    second = tiny.chat(history, tools=[tool()], enable_thinking=True, max_tokens=1)
    assert cached(second) >= first["usage"]["total_tokens"] - 2


def random_value(rng, depth):
    if depth > 0 and rng.random() < 0.6:
        items = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        return rng.choice([items, tuple(items), {f"k'{i}": v for i, v in enumerate(items)}])
    text = "".join(rng.choices("a'\"\\\n\t\0,:]é\u2028🦉\U000e0001", k=rng.randrange(5)))
    return rng.choice([text, text, None, True, False, rng.randrange(-99, 99), rng.random() * 1e20])


def test_what_python_prints_is_read_back(tiny):
    rng = random.Random(1)
    values = [random_value(rng, 3) for _ in range(40)]
    schema = {"properties": {"all": {"type": "array"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    answer = tiny.chat("x", tools=tools, **forcing("</think>" + call_text("f", all=repr(values))))
    arguments = message_of(answer)["tool_calls"][0]["function"]["arguments"]
    assert json.dumps(json.loads(arguments)) == json.dumps({"all": values})


def test_a_reply_that_thinks_does_not_end_without_an_answer(tiny):
    """The same seed without the ban draws an end token within the reasoning."""
    settings = {"enable_thinking": True, "temperature": 2, "top_k": 0, "top_p": 1}
    settings |= {"max_tokens": 300, "logprobs": True, "top_logprobs": 3}
    prevented = 0
    for seed in range(16):
        answer = tiny.chat("Plan.", seed=seed, **settings)
        ended = answer["choices"][0]["finish_reason"] == "stop"
        assert not ended or message_of(answer)["content"].strip()
        free = tiny.chat("Plan.", seed=seed, ignore_eos=True, **settings)
        tokens = [entry["token"] for entry in free["choices"][0]["logprobs"]["content"]]
        marks = [t for t in tokens if t in ("</think>", "<|im_end|>", "<|endoftext|>")]
        prevented += bool(marks) and marks[0] != "</think>"
        # The first token has the same history in both, and the ban must not change its odds.
        first, free_first = (a["choices"][0]["logprobs"]["content"][0] for a in (answer, free))
        assert first["top_logprobs"] == free_first["top_logprobs"]
    assert prevented > 0


def test_reasoning_tokens_end_at_a_doubtful_think_end(tiny):
    answer = tiny.post(
        "/v1/responses", {"input": "x", **forcing("```\nx\n</think>\n\nA long enough answer.")}
    )
    counted = answer["usage"]["output_tokens_details"]["reasoning_tokens"]
    assert 0 <= counted - len(tiny.tokens("```\nx\n</think>")) <= 1
