"""Requests from clients that were written for other servers."""

import gzip
import json
import re
import zlib

import anthropic
import openai
import pytest

from agent import (
    CHAT,
    MESSAGES,
    RESPONSES,
    SCHEMA,
    assistant,
    call_text,
    calling,
    force,
    message_of,
    result,
    system,
    tool,
    user,
)

COMPLETIONS = "/v1/completions"
CHAT_ROUTES = [CHAT, MESSAGES, RESPONSES]


def body_for(route, messages=None, **fields):
    if route == COMPLETIONS:
        return {"prompt": "Hi", **fields}
    return {"input" if route == RESPONSES else "messages": messages or [user("Hi")], **fields}


def tools_for(route, *names):
    if route == CHAT:
        return [tool(name) for name in names]
    return [{"name": n, "parameters" if route == RESPONSES else "input_schema": {}} for n in names]


def text_of(answer):
    if "choices" in answer:
        return message_of(answer)["content"]
    blocks = answer.get("content") or answer["output"][-1]["content"]
    return blocks[-1]["text"]


def called(answer):
    if "choices" in answer:
        return [call["function"]["name"] for call in message_of(answer).get("tool_calls", [])]
    return [item["name"] for item in answer.get("content") or answer["output"] if "name" in item]


def prompt_of(server, messages, **fields):
    return server.post("/apply-template", {"messages": messages, **fields})["prompt"]


def fingerprint(server, route, body):
    """Equal for equal prompts: their length, and a reply that is sampled from them."""
    answer = server.post(
        route, body | {"enable_thinking": False, "max_tokens": 6, "temperature": 0}
    )
    usage = answer["usage"]
    tokens = usage.get("prompt_tokens") or usage["input_tokens"]
    return tokens + usage.get("cache_read_input_tokens", 0), text_of(answer)


def refusal(server, route, body):
    status, answer = server.request("POST", route, body)
    assert status == 400, answer
    return answer["error"]["message"]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize("base", ["", "/v1/v1", "/v1/", "//v1//v1"])
def test_a_base_url_may_lack_v1_or_repeat_it(tiny, base):
    for route in CHAT_ROUTES:
        answer = tiny.post(base + route.removeprefix("/v1"), body_for(route, **force("Teal.")))
        assert text_of(answer) == "Teal."
    assert tiny.get(base + "/models") == tiny.get("/v1/models")
    assert tiny.post(base + "/tokenize", {"content": "a"})["tokens"] == tiny.tokens("a")


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_every_thinking_switch_works_on_every_route(tiny, route):
    def thinks(fields):
        answer = tiny.post(route, body_for(route, **fields, **force("Teal.", "Pondering.")))
        assert text_of(answer) == "Teal."
        return "Pondering." in json.dumps(answer)

    def spellings(on):
        effort = "low" if on else "none"
        return [
            {"thinking": {"type": "enabled" if on else "disabled"}},
            {"thinking": on},
            {"think": on},
            {"reasoning": {"effort": effort}},
            {"reasoning": {"enabled": on}},
            {"reasoning_effort": effort},
            {"reasoning_effort": "HIGH" if on else "off"},
            {"enable_thinking": str(on)},
            {"disable_reasoning": not on},
            {"chat_template_kwargs": {"thinking": on}},
            {"reasoning_effort": "none" if on else "high", "enable_thinking": on},
            {"enable_thinking": not on, "chat_template_kwargs": {"enable_thinking": on}},
        ]

    for on in (True, False):
        for fields in spellings(on):
            assert thinks(fields) == on, fields
    assert thinks({"reasoning": {"summary": "auto"}}) == (route != MESSAGES)
    assert "'enable_thinking'" in refusal(tiny, route, body_for(route, enable_thinking="maybe"))


def test_every_protocol_counts_reasoning_tokens(tiny):
    reasoning = "Seven is prime, and so is eleven."
    extra = {"enable_thinking": True, **force("Yes.", reasoning)}
    ask = {"model": "m", "messages": [user("Hi")], "extra_body": extra}
    client = openai.OpenAI(base_url=tiny.url, api_key="x")
    whole = client.chat.completions.create(**ask)
    *_, last = client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    response = client.responses.create(model="m", input="Hi", extra_body=extra)
    message = anthropic.Anthropic(base_url=tiny.url, api_key="x").messages.create(
        max_tokens=99, **ask
    )
    [count] = {
        whole.usage.completion_tokens_details.reasoning_tokens,
        last.usage.completion_tokens_details.reasoning_tokens,
        response.usage.output_tokens_details.reasoning_tokens,
        message.usage.output_tokens_details.thinking_tokens,
    }
    assert count == len(tiny.tokens(reasoning) + tiny.tokens("\n</think>"))


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_content_parts_start_on_their_own_lines(tiny, route):
    def same(a, b):
        return fingerprint(tiny, route, body_for(route, a)) == fingerprint(
            tiny, route, body_for(route, b)
        )

    billing = "x-anthropic-billing-header: cc_version=1;"
    assert same(
        [system(parts(billing, "Be brief.\nBe kind.")), user("Hi")],
        [system("Be brief.\nBe kind."), user("Hi")],
    )
    assert same(
        [user(parts("One.", "", "Two.\n", "Three.", "\nFour."))],
        [user("One.\nTwo.\nThree.\nFour.")],
    )
    assert not same([user(parts("One.", "Two."))], [user("One.Two.")])
    assert same(
        [user("Hi"), assistant(parts("Hel", "lo")), user("Bye")],
        [user("Hi"), assistant("Hello"), user("Bye")],
    )


def test_reasoning_is_read_in_every_form_that_clients_send_it_back(tiny):
    def history(**fields):
        return [user("Go"), {"role": "assistant", "content": "Done.", **fields}, result("a", "ok")]

    want = prompt_of(tiny, history(reasoning_content="Plan it."))
    assert "<think>\nPlan it.\n</think>" in want
    thoughts = [
        {"type": "reasoning", "text": "Plan it."},
        {"type": "thinking", "thinking": "Plan it.", "signature": "s"},
        {"type": "thinking", "thinking": parts("Plan", " it.")},
    ]
    forms = [{"content": [thought, *parts("Done.")]} for thought in thoughts]
    forms += [{key: "Plan it."} for key in ("reasoning", "reasoning_text", "thinking")]
    forms += [{"reasoning_details": [{"type": "reasoning.text", "text": "Plan it."}]}]
    forms += [forms[0] | {"reasoning_content": "Plan it.", "thinking_blocks": [thoughts[1]]}]
    for form in forms:
        assert prompt_of(tiny, history(**form)) == want, form
    for form in forms[:3]:
        prints = [
            fingerprint(tiny, route, body_for(route, history(**form))) for route in CHAT_ROUTES
        ]
        assert prints[0] == prints[1] == prints[2]


def test_a_failed_result_is_marked_on_every_protocol(tiny):
    chat = [user("Go"), calling("a", path="x"), result("a", "Gone.") | {"is_error": True}]
    use = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "x"}}
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "Gone.", "is_error": True}
    call = {"type": "function_call", "call_id": "a", "name": "read", "arguments": '{"path":"x"}'}
    output = {"type": "function_call_output", "call_id": "a", "output": "Gone.", "status": "failed"}
    histories = {
        CHAT: chat,
        MESSAGES: [user("Go"), assistant([use]), user([failed])],
        RESPONSES: [user("Go"), call, output],
    }
    [marked] = {fingerprint(tiny, r, body_for(r, history)) for r, history in histories.items()}
    assert marked != fingerprint(tiny, CHAT, body_for(CHAT, [*chat[:2], result("a", "Gone.")]))


def test_chat_completions_reads_tools_and_calls_in_anthropics_form(tiny):
    tools = [{"name": "read", "description": "Reads.", "input_schema": SCHEMA}]
    use = {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "a"}}
    output = {"type": "tool_result", "tool_use_id": "c", "content": parts("int x;")}
    mixed = prompt_of(tiny, [user("Go"), assistant([use]), user([output])], tools=tools)
    plain = [user("Go"), calling("c", path="a"), result("c", "int x;")]
    assert mixed == prompt_of(tiny, plain, tools=[tool()])
    answer = tiny.chat("Go", tools=tools, **force(call_text(path=7, limit=7)))
    arguments = message_of(answer)["tool_calls"][0]["function"]["arguments"]
    assert json.loads(arguments) == {"path": "7", "limit": 7}
    assert "'input_schema'" in refusal(tiny, MESSAGES, body_for(MESSAGES, tools=[tool()]))


@pytest.mark.parametrize("value", [{"rows": [1, "é"]}, [{"a": None}, 2], 4.5, False])
def test_a_result_that_is_not_content_is_shown_as_json(tiny, value):
    history = [user("Go"), calling("c", path="a")]
    as_text = result("c", json.dumps(value, ensure_ascii=False))
    assert prompt_of(tiny, [*history, result("c", value)]) == prompt_of(tiny, [*history, as_text])


def test_the_last_message_is_continued_on_request(tiny):
    begun = [user("Pick one."), assistant("I pick")]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    assert prompt_of(tiny, begun, **flags).endswith("I pick")
    assert prompt_of(tiny, [begun[0], begun[1] | {"prefix": True}]).endswith("I pick")
    assert "I pick<|im_end|>\n<|im_start|>assistant" in prompt_of(tiny, begun)
    assert prompt_of(tiny, begun, add_generation_prompt=False).endswith("I pick<|im_end|>\n")
    assert len({fingerprint(tiny, r, body_for(r, begun, **flags)) for r in CHAT_ROUTES}) == 1
    for route in CHAT_ROUTES:
        assert "'continue_final_message'" in refusal(tiny, route, body_for(route, **flags))


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_allowed_tools_limits_the_calls_and_keeps_the_prompt(tiny, route):
    def body(mode, *names):
        entries = [{"function": {"name": n}} if route == CHAT else {"name": n} for n in names]
        allowed = {"mode": mode, "tools": [{"type": "function", **entry} for entry in entries]}
        choice = {
            "type": "allowed_tools",
            **({"allowed_tools": allowed} if route == CHAT else allowed),
        }
        return body_for(route, tools=tools, tool_choice=choice)

    tools = tools_for(route, "look", "undo", "push", "stop")
    if route == CHAT:
        tools = [{"type": "function", "function": {"name": t["function"]["name"]}} for t in tools]
    sampled = {"parallel_tool_calls": False, "enable_thinking": False, "temperature": 2}
    for seed in range(4):
        answer = tiny.post(
            route, body("required", "push") | sampled | {"seed": seed, "max_tokens": 300}
        )
        assert called(answer) == ["push"]
    free = fingerprint(tiny, route, body_for(route, tools=tools))
    assert fingerprint(tiny, route, body("auto", "push"))[0] == free[0]
    assert "'absent'" in refusal(tiny, route, body("auto", "absent"))
    assert "allows no tool" in refusal(tiny, route, body("required"))


def test_functions_are_served_in_their_own_shape(tiny):
    create = openai.OpenAI(base_url=tiny.url + "/v1", api_key="x").chat.completions.create
    functions = [tool()["function"]]
    ask = {"model": "m", "messages": [user("Go")], "functions": functions}
    ask["extra_body"] = force(call_text(path="a.c"))
    [choice] = create(**ask).choices
    call = choice.message.function_call
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert (call.name, json.loads(call.arguments)) == ("read", {"path": "a.c"})
    chunks = [chunk.choices[0] for chunk in create(**ask, stream=True)]
    deltas = [c.delta.function_call for c in chunks if c.delta.function_call]
    assert (deltas[0].name, chunks[-1].finish_reason) == ("read", "function_call")
    assert "".join(delta.arguments for delta in deltas) == call.arguments

    old = {"role": "assistant", "function_call": {"name": "read", "arguments": '{"path":"z"}'}}
    history = [user("Old"), old, {"role": "function", "name": "read", "content": "text"}]
    modern = [user("Old"), calling("a", path="z"), result("a", "text")]
    assert prompt_of(tiny, history, functions=functions) == prompt_of(tiny, modern, tools=[tool()])
    named = {"functions": functions, "function_call": {"name": "absent"}}
    assert "'absent'" in refusal(tiny, CHAT, body_for(CHAT, **named))
    for route in (MESSAGES, RESPONSES):
        assert "'functions'" in refusal(tiny, route, body_for(route, functions=functions))


ANSWER = {"enum": ["yes", "no"]}
ENFORCED = [
    ({"guided_json": ANSWER}, '"(yes|no)"'),
    ({"guided_json": json.dumps(ANSWER), "response_format": {"type": "json_object"}}, '"(yes|no)"'),
    ({"json_schema": ANSWER}, '"(yes|no)"'),
    ({"format": ANSWER}, '"(yes|no)"'),
    ({"structured_outputs": {"json": ANSWER, "regex": None}}, '"(yes|no)"'),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": ANSWER}}}, '"(yes|no)"'),
    ({"text": {"format": {"type": "json_schema", "schema": ANSWER}}}, '"(yes|no)"'),
    ({"guided_choice": ["teal", "ochre"]}, "teal|ochre"),
    ({"structured_outputs": {"choice": ["teal", "ochre"]}}, "teal|ochre"),
    ({"guided_regex": "[a-c]{3}-[0-9]"}, "[a-c]{3}-[0-9]"),
    ({"structured_outputs": {"regex": "[a-c]{3}"}}, "[a-c]{3}"),
]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_fields_that_constrain_the_reply_are_enforced(tiny, route):
    for fields, pattern in ENFORCED:
        answer = tiny.post(
            route, body_for(route, **fields, enable_thinking=False, max_tokens=200, seed=1)
        )
        assert re.fullmatch(pattern, text_of(answer).strip()), fields


@pytest.mark.parametrize("route", [*CHAT_ROUTES, COMPLETIONS])
def test_constraints_that_are_not_enforced_are_refused_by_name(tiny, route):
    refused = [
        ({"grammar": 'root ::= "a"'}, "'grammar'"),
        ({"guided_grammar": "start: A"}, "'guided_grammar'"),
        ({"guided_whitespace_pattern": " ?"}, "'guided_whitespace_pattern'"),
        ({"structured_outputs": {"grammar": "start: A"}}, "'structured_outputs.grammar'"),
        ({"structured_outputs": "json"}, "'structured_outputs'"),
        ({"nvext": {"guided_json": SCHEMA}}, "'nvext.guided_json'"),
        ({"allowed_token_ids": [1]}, "'allowed_token_ids'"),
        ({"bad_words": ["a"]}, "'bad_words'"),
        ({"logit_bias": [[1, -100]]}, "'logit_bias'"),
        ({"guided_choice": []}, "'guided_choice'"),
        ({"guided_json": "{"}, "'guided_json'"),
        ({"guided_json": SCHEMA, "guided_regex": "a"}, "'guided_json' and 'guided_regex'"),
    ]
    if route == COMPLETIONS:
        refused += [(fields, next(iter(fields))) for fields, _ in ENFORCED]
    for fields, name in refused:
        assert name in refusal(tiny, route, body_for(route, **fields))
    unset = {"grammar": "", "logit_bias": {}, "guided_json": None, "structured_outputs": {}}
    tiny.post(route, body_for(route, **unset, guided_decoding_backend="any", max_tokens=1))


def zstd_frame(*blocks):
    """A frame as RFC 8878 defines it. A block is bytes to store, or a number of spaces."""
    frame = b"\x28\xb5\x2f\xfd\x00\x38"  # No checksum and no size; a window of 128 KiB.
    for i, block in enumerate(blocks):
        is_run = isinstance(block, int)
        header = (block if is_run else len(block)) << 3 | is_run << 1 | (i == len(blocks) - 1)
        frame += header.to_bytes(3, "little") + (b" " if is_run else block)
    return frame


ENCODERS = [
    ("gzip", gzip.compress),
    ("X-GZIP, identity", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
    ("deflate", zlib.compress),
    ("deflate", lambda data: zlib.compress(data)[2:-4]),
    ("zstd", lambda data: zstd_frame(data[:9]) + zstd_frame(data[9:], 1 << 17)),
]


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_compressed_bodies(tiny, route):
    data = json.dumps(body_for(route, **force("Teal."))).encode()
    for encoding, encode in ENCODERS:
        headers = {"Content-Encoding": encoding}
        status, answer = tiny.request("POST", route, encode(data), headers)
        assert (status, text_of(answer)) == (200, "Teal.")
        for damaged in (encode(data)[:-2], b"\xff" * 20, b""):
            status, answer = tiny.request("POST", route, damaged, headers)
            assert status == 400 and "the body is not valid" in answer["error"]["message"]
    for encoding in ("br", "gzip, zstd"):
        status, answer = tiny.request("POST", route, data, {"Content-Encoding": encoding})
        assert status == 415 and "gzip, deflate, zstd" in answer["error"]["message"]


def test_the_size_limit_applies_after_decompression(tiny):
    gibibyte_of_spaces = {
        "zstd": zstd_frame(*[1 << 17] * 8192),
        "gzip": gzip.compress(b" " * (1 << 20)) * 1024,
    }
    for encoding, data in gibibyte_of_spaces.items():
        status, answer = tiny.request("POST", MESSAGES, data, {"Content-Encoding": encoding})
        assert (status, answer["error"]["type"]) == (413, "request_too_large")
