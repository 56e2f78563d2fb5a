"""Constrained replies, judged by the jsonschema package and by the SDKs' own parsers."""

import contextlib
import datetime
import itertools
import json
import os
import random
import re
import uuid
from typing import Annotated, Literal

import anthropic
import openai
import pydantic
import pytest
from jsonschema import Draft202012Validator, FormatChecker

from agent import CHAT, MESSAGES, RESPONSES, call_text, message_of, tool, user
from harness.server import Server
from random_schemas import FORMATS, Schemas, jumble

WORD = {"type": "string", "maxLength": 4}
RUNS = int(os.environ.get("QWARM_SCHEMA_RUNS", "80"))
ROUND = 8  # Runs with the same route and tools, whose prompt is then read once.
NO_FIT = "fits the schema"


def validator(schema):
    checker = FormatChecker(())
    # A KeyError here means that the package which checks the format is missing.
    checker.checkers = {
        name: Draft202012Validator.FORMAT_CHECKER.checkers[name] for name in FORMATS
    }
    return Draft202012Validator(schema, format_checker=checker)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def body_for(route, schema=None, tools=None, choice=None, strict=True, **settings):
    """One request in a protocol's words. `choice` is "required", "none" or a tool's name."""
    body = {"max_tokens": 600, "temperature": 1, "seed": 0, "enable_thinking": False, **settings}
    body["input" if route == RESPONSES else "messages"] = [user("Go.")]
    form = {"name": "answer", "schema": schema, "strict": strict}
    if schema is not None and route == CHAT:
        body["response_format"] = {"type": "json_schema", "json_schema": form}
    elif schema is not None:
        key = "text" if route == RESPONSES else "output_config"
        body[key] = {"format": {"type": "json_schema", **form}}
    for name, parameters in (tools or {}).items():
        key = "input_schema" if route == MESSAGES else "parameters"
        entry = {"name": name, key: parameters, "strict": strict}
        body.setdefault("tools", []).append({"function": entry} if route == CHAT else entry)
    named = {
        "type": "function",
        **({"function": {"name": choice}} if route == CHAT else {"name": choice}),
    }
    if choice and route == MESSAGES:
        kind = {"required": "any", "none": "none"}.get(choice, "tool")
        body["tool_choice"] = {"type": kind, **({"name": choice} if kind == "tool" else {})}
    elif choice:
        body["tool_choice"] = choice if choice in ("required", "none") else named
    return body


def no_constant(name):
    raise ValueError(f"{name} is not JSON")


def loads(text):
    return json.loads(text, parse_constant=no_constant)


def read(route, answer):
    """Whether the reply ended by itself, its text, and its calls."""
    if route == CHAT:
        message = message_of(answer)
        calls = [call["function"] for call in message.get("tool_calls", [])]
        ended, text = answer["choices"][0]["finish_reason"] != "length", message["content"] or ""
    elif route == RESPONSES:
        calls = [item for item in answer["output"] if item["type"] == "function_call"]
        parts = [item["content"] for item in answer["output"] if item["type"] == "message"]
        ended, text = answer["status"] == "completed", "".join(part[0]["text"] for part in parts)
    else:
        calls = [(b["name"], b["input"]) for b in answer["content"] if b["type"] == "tool_use"]
        text = "".join(block.get("text", "") for block in answer["content"])
        return answer["stop_reason"] != "max_tokens", text, calls
    return ended, text, [(call["name"], loads(call["arguments"])) for call in calls]


def ask(server, route, *arguments, **settings):
    return read(route, server.post(route, body_for(route, *arguments, **settings)))


def refusal(server, route, *arguments, **settings):
    status, answer = server.request("POST", route, body_for(route, *arguments, **settings))
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), answer
    assert (answer.get("type") == "error") == (route == MESSAGES)
    return answer["error"]["message"]


def sampling(seed):
    settings = {"seed": seed, "top_k": [0, 20, 200][seed // 3 % 3]}
    return settings | ({"enable_thinking": True, "thinking_budget": 5} if seed % 7 == 0 else {})


def check_json(server, route, seed):
    """Whether a reply ended by itself. If so, it has been checked."""
    schema = Schemas(seed).document()
    status, answer = server.request("POST", route, body_for(route, schema, **sampling(seed)))
    if status != 200:
        assert NO_FIT in answer["error"]["message"]
        return False
    ended, text, calls = read(route, answer)
    if ended:
        assert not calls
        validator(schema).validate(loads(text))
    return ended


def check_calls(server, route, seed):
    maker = Schemas(seed // ROUND)
    tools = {name: maker.parameters() for name in ("get", "get_more")}
    choice = "required" if seed % 4 else "get"
    body = body_for(
        route, None, tools, choice, strict=seed // ROUND % 2 == 0, max_tokens=400, **sampling(seed)
    )
    if seed % ROUND != 1:
        body["parallel_tool_calls"] = False
        if route == MESSAGES:
            body["tool_choice"]["disable_parallel_tool_use"] = True
    status, answer = server.request("POST", route, body)
    if status != 200:
        assert "no call fits" in answer["error"]["message"]
        return False
    ended, text, calls = read(route, answer)
    if ended:
        assert calls and not text
        assert len(calls) == 1 or seed % ROUND == 1
        assert choice in ("required", calls[0][0])
    for name, arguments in calls:
        validator(tools[name]).validate(arguments)
        branches = tools[name].get("anyOf", [tools[name]])
        assert any(
            set(arguments) <= set(branch["properties"])
            or branch.get("additionalProperties")
            or "patternProperties" in branch
            for branch in branches
        )
    return ended


@pytest.mark.parametrize("check", [check_json, check_calls])
def test_random_weights_fit_random_schemas(tiny, check):
    ended = 0
    for seed in itertools.count():
        ended += check(tiny, [CHAT, RESPONSES, MESSAGES][seed // ROUND % 3], seed)
        assert seed < RUNS * 1.5, "too few replies end by themselves"
        if ended == RUNS:
            break
    assert "no token could go on" not in tiny.log


def test_a_jumble_of_keywords_is_enforced_or_refused(tiny):
    checked = 0
    for seed in range(5 * RUNS):
        schema = jumble(random.Random(seed))
        body = body_for(CHAT, schema, seed=seed, max_tokens=40, strict=seed % 4 > 0)
        status, answer = tiny.request("POST", CHAT, body)
        if status != 200:
            assert status == 400
            assert re.search(f"cannot enforce|{NO_FIT}|than the limit", answer["error"]["message"])
            continue
        ended, text, _ = read(CHAT, answer)
        assert ended or answer["usage"]["completion_tokens"] == 40, f"a dead end in {schema}"
        meta = Draft202012Validator(Draft202012Validator.META_SCHEMA)
        if ended and seed % 4 > 0 and meta.is_valid(schema):
            with contextlib.suppress(
                RecursionError
            ):  # The schema applies itself to the same value.
                validator(schema).validate(loads(text))
                checked += 1
    assert checked > 100


def is_let_through(server, schema, text):
    """A reply that continues `text` is refused unless the grammar takes all of it."""
    body = body_for(MESSAGES, schema, max_tokens=1)
    body["messages"].append({"role": "assistant", "content": text})
    status, answer = server.request("POST", MESSAGES, body)
    assert status == 200 or re.search(f"does not fit|{NO_FIT}", answer["error"]["message"])
    return status == 200 and answer["stop_reason"] == "end_turn"


def test_exactly_the_valid_documents_are_let_through(tiny):
    verdicts = []
    for seed in range(2 * RUNS):
        maker = Schemas(seed, closed=True)
        inner = maker.document()
        # Within a list even a number has a clear end.
        schema = {"type": "array", "items": inner, "$defs": inner.pop("$defs")}
        for layout in ({}, {"indent": 2}, {"separators": (",", ":")}, {"indent": "\t"}):
            value = [maker.near(inner, schema)]
            valid = validator(schema).is_valid(value)
            text = json.dumps(value, ensure_ascii=False, **layout)
            assert is_let_through(tiny, schema, text) == valid, (seed, text)
            verdicts.append(valid)
    assert 0.3 < sum(verdicts) / len(verdicts) < 0.7


TWO = {"type": "string", "minLength": 2, "maxLength": 2}
NESTED = {"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": n} for n in (1, 2, 3)]}


@pytest.mark.parametrize(
    "schema, good, bad",
    [
        (TWO, [r'"\ud83d\ude00\u00e9"', '"😀é"', r'"\n\/"'], [r'"\ud83dab"', r'"\ude00a"', '"😀"']),
        ({}, ["[1e-7, -0.0, 1E+30]", '{"a": {}}'], ["[01]", "[1.]", "[1e999]", "[NaN]", "[1,]"]),
        ({}, ["[" + " " * 64 + "]"], ["[" + " " * 65 + "]", "[\n\n]"]),
        (NESTED, ["[" * 64 + "]" * 64, "[[],[],[]]"], ["[" * 65 + "]" * 65, "[[],[],[],[]]"]),
        (record(b={}, a={}), ['{"b":1,"a":2}'], ['{"a":1,"b":2}', '{"b":1,"a":2,"c":3}']),
        (
            {"properties": {"a": {"const": 1}}, "additionalProperties": True},
            ['{"ab":2,"a":1}'],
            ['{"a":2}', r'{"\u0061":2}', '{"a":1,"a":1}'],
        ),
        (
            {"items": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}},
            [f"[{2**62}, {-(2**62)}]"],
            [f"[{2**63}]", f"[{-(2**63) - 1}]", f"[{2**64 + 1}]"],
        ),
        (
            {"items": {"pattern": "^[é😀]/$"}},
            [r'["\u00E9\/"]', r'["\ud83d\ude00/"]'],
            [r'["\u00e8/"]', r'["\ud83d\ude01/"]', r'["é/\n"]'],
        ),
        (
            {"uniqueItems": True},
            ['[1, "1", true, [1], [[1]], 10, 0, false]', '[[1, 2], [2, 1], {"a": 1}, {"b": 1}]'],
            [
                *["[1, 1.0]", "[0, -0.0]", r'["é", "\u00e9"]', "[[], [ ]]", "[null, 1, null]"],
                '[{"a": 1, "b": [2]}, {"b": [2], "a": 1}]',
            ],
        ),
        ({}, ['{"a": {"a": 1}, "ab": 2}'], ['{"a": 1, "a": 2}']),
        ({"items": {"multipleOf": 0.01}}, ["[0, -1.25, 3]"], ["[0.001]", "[1e2]", "[0.07]"]),
        (
            {"items": {"oneOf": [{"multipleOf": 3}, {"multipleOf": 5}], "type": "integer"}},
            ["[3, 10]"],
            ["[15]", "[2]"],
        ),
        (
            {"items": {"not": {"enum": ["ab", 2, None]}}},
            ['["a", "abc", 2.5, true, []]'],
            ['["ab"]', r'["\u0061b"]', "[2.0]", "[null]"],
        ),
        (
            {"properties": {"a": {}, "b": {}}, "dependencies": {"a": ["b"]}},
            ["{}", '{"b": 1}', '{"a": 1, "b": 2}'],
            ['{"a": 1}'],
        ),
        (
            {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "type": "object"},
            ['{"a": 1}', '{"b": 1, "c": 1}'],
            ["{}", '{"a": 1, "b": 2}'],
        ),
        ({"propertyNames": {"maxLength": 1}}, ['{"a": 1, "é": 2}'], ['{"ab": 1}']),
        ({"contains": {"const": 1}}, ["[2, 1]"], ["[]", "[2]"]),
        ({"items": {"format": "color"}}, ['["anything"]'], []),
        ({"items": [WORD], "additionalItems": False}, ['["a"]'], ['["a","b"]', "[1]"]),
    ],
)
def test_edges_of_the_grammar(tiny, schema, good, bad):
    assert [text for text in good + bad if is_let_through(tiny, schema, text)] == good


def test_json_object(tiny):
    form = {"type": "json_object"}
    replies = []
    for seed in range(4):
        chat = body_for(CHAT, response_format=form, seed=seed, max_tokens=2000)
        responses = body_for(RESPONSES, text={"format": form}, seed=seed, max_tokens=2000)
        replies += [
            read(CHAT, tiny.post(CHAT, chat)),
            read(RESPONSES, tiny.post(RESPONSES, responses)),
        ]
    assert all(text.startswith("{") for _, text, _ in replies)
    assert {type(loads(text)) for ended, text, _ in replies if ended} == {dict}
    older = body_for(MESSAGES, output_format={"type": "json_schema", "schema": {"const": "x"}})
    assert read(MESSAGES, tiny.post(MESSAGES, older)) == (True, '"x"', [])


def test_a_format_with_tools_allows_either(tiny):
    schema = {"const": "<tool_call><function=f></function></tool_call>"}
    tools = {"f": record(x=WORD)}
    one = {"parallel_tool_calls": False}  # Random weights might never stop calling.
    replies = [ask(tiny, CHAT, schema, tools, seed=seed, **one) for seed in range(20)]
    assert {bool(calls) for _, _, calls in replies} == {True, False}
    for ended, text, calls in replies:
        assert ended and (not text if calls else loads(text) == schema["const"])
        for _, arguments in calls:
            validator(tools["f"]).validate(arguments)
    for seed in range(6):
        _, text, calls = ask(tiny, CHAT, schema, tools, "none", seed=seed)
        assert (loads(text), calls) == (schema["const"], [])


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_strict_tool_leaves_the_text_free(tiny, route):
    tools = {"f": record(since={"type": "string", "format": "date-time"})}
    _, text, calls = ask(tiny, route, None, tools, max_tokens=20)
    assert len(text) > 20 and not calls


def test_one_call_at_a_time(tiny):
    def counts(**settings):
        replies = [
            ask(tiny, CHAT, None, {"f": {}}, "required", seed=n, **settings) for n in range(20)
        ]
        return {len(calls) for _, _, calls in replies}

    assert max(counts()) > 1
    assert counts(parallel_tool_calls=False) == {1}
    # Calls at the end of reasoning that was never closed.
    two = {"qwarm_force": {"text": call_text(path="a") + "\n" + call_text(path="b")}}
    answer = tiny.chat("x", tools=[tool()], parallel_tool_calls=False, enable_thinking=True, **two)
    assert read(CHAT, answer) == (True, "", [("read", {"path": "a"})])


def test_reasoning_stays_free_and_the_call_follows_it(tiny):
    settings = {"enable_thinking": True, "thinking_budget": 30, "seed": 1, "logprobs": True}
    free, held = (
        tiny.post(CHAT, body_for(CHAT, None, {"f": {}}, choice, strict=False, **settings))
        for choice in (None, "f")
    )
    assert message_of(held)["reasoning_content"] == message_of(free)["reasoning_content"]
    *written, end = (entry["token"] for entry in held["choices"][0]["logprobs"]["content"])
    call = "<tool_call>\n<function=f>\n</function>\n</tool_call>"
    assert "".join(written).endswith("</think>\n\n" + call)
    assert end in ("<|im_end|>", "<|endoftext|>")


@pytest.mark.parametrize(
    "keyword, schema",
    [
        ("pattern", {**WORD, "pattern": r"(a)\1"}),
        ("pattern", {**WORD, "pattern": "[a"}),
        ("pattern", {**WORD, "pattern": "[[:alpha:]]"}),
        ("patternProperties", {"enum": [{}], "patternProperties": {"(?<=a)": {}}}),
        ("multipleOf", {"type": "integer", "multipleOf": 0}),
        ("unevaluatedProperties", {**WORD, "unevaluatedProperties": False}),
        ("$ref", {**WORD, "$ref": "other.json"}),
        ("$ref", {**WORD, "$ref": "#/properties/x"}),
        ("minLength", {**WORD, "minLength": "1"}),
        ("type", {"type": "text", "const": "a"}),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(tiny, keyword, schema):
    outer = record(x=schema)
    for route in (CHAT, RESPONSES, MESSAGES):
        assert f"enforce '{keyword}' in the property 'x'" in refusal(tiny, route, outer)
        message = refusal(tiny, route, None, {"f": outer})
        assert "the tool 'f'" in message and f"'{keyword}' in the property 'x'" in message
    assert list(loads(ask(tiny, CHAT, outer, strict=False, seed=1)[1])) == ["x"]
    assert list(ask(tiny, CHAT, None, {"f": outer}, "f", strict=False, seed=1)[2][0][1]) == ["x"]


def test_a_one_of_whose_branches_are_apart_is_enforced(tiny):
    branches = [{"properties": {"kind": {"const": n}, f"of{n}": WORD}} for n in range(60)]
    schema = {"type": "object", "required": ["kind"], "oneOf": branches}
    for seed in range(5):
        validator(schema).validate(loads(ask(tiny, CHAT, schema, seed=seed)[1]))


def test_many_conditions_on_one_property_do_not_multiply(tiny):
    conditions = [
        {"if": {"properties": {"kind": {"const": n}}}, "then": record(size={"const": -n})}
        for n in range(40)
    ]
    schema = {**record(kind={"enum": list(range(40))}), "allOf": conditions}
    for seed in range(3):
        validator(schema).validate(loads(ask(tiny, CHAT, schema, seed=seed)[1]))


@pytest.mark.parametrize("name", FORMATS)
def test_formats_in_answers_and_calls(tiny, name):
    schema = record(x={"type": "string", "format": name, "maxLength": 45})
    for seed in range(RUNS // 20):
        validator(schema).validate(loads(ask(tiny, CHAT, schema, seed=seed, top_k=0)[1]))
        [(_, arguments)] = ask(tiny, CHAT, None, {"f": schema}, "f", seed=seed)[2]
        validator(schema).validate(arguments)


def test_a_pattern_past_the_limit_fails_only_a_strict_schema(tiny):
    schema = record(x={**WORD, "pattern": "a[ab]{30}$"})
    assert "'pattern' in the property 'x'" in refusal(tiny, CHAT, schema)
    assert len(loads(ask(tiny, CHAT, schema, strict=False)[1])["x"]) <= 4
    assert "at the property 'a.b'" in refusal(
        tiny, CHAT, record(a=record(b={**WORD, "format": "date"}))
    )


def test_a_regular_expression_or_a_choice_is_the_whole_answer(tiny):
    pattern = r'(<tool_call>|\n)? ?[a-c"\\é]{2,4}\.\s?'
    choices = ["yes", "yes, and", "<think>", " é\n", ""]
    seen = set()
    for seed in range(30):
        ended, text, _ = ask(tiny, CHAT, guided_regex=pattern, **sampling(seed))
        assert ended and re.fullmatch(pattern, text)
        seen.add(ask(tiny, CHAT, guided_choice=choices, **sampling(seed))[1])
    assert len(seen) > 3 and seen <= set(choices)
    assert "backreferences" in refusal(tiny, CHAT, guided_regex=r"(a)\1")


def test_only_allowed_tools_are_called(tiny):
    allowed = [{"type": "function", "function": {"name": "get_more"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": allowed}}
    tools = {"get": {}, "get_more": {}, "put": {}}
    for seed in range(8):
        calls = ask(tiny, CHAT, None, tools, strict=False, tool_choice=choice, seed=seed)[2]
        assert {name for name, _ in calls} == {"get_more"}


def chain(length, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**definitions, str(length): WORD}}


def test_limits(tiny):
    either = [{"anyOf": [record(**{f"{side}{n}": WORD}) for side in "ab"]} for n in range(40)]
    for schema, cause in [
        ({"type": "string", "minLength": 3, "maxLength": 2}, NO_FIT),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, NO_FIT),
        (record(next={"$ref": "#"}), NO_FIT),
        (chain(70, lambda inner: record(x=inner)), "64 levels"),
        (chain(5000, lambda inner: inner), "128 references"),
        ({"allOf": either}, "256 alternatives"),
        (record(**{f"p{n}": {"maxLength": n} for n in range(100_000)}), "too complex"),
        ("text", "must be an object"),
    ]:
        for route in (CHAT, MESSAGES):
            assert cause in refusal(tiny, route, schema, strict=False)
    assert "the tool 'a>b'" in refusal(tiny, CHAT, None, {"a>b": {}}, "a>b")
    assert "no call fits" in refusal(tiny, CHAT, None, {"f": record(**{"<": WORD})}, "required")
    assert "its type is not 'object'" in refusal(tiny, CHAT, None, {"f": WORD}, "required")
    assert "json_object or" in refusal(tiny, CHAT, response_format={"type": "yaml"})


def test_large_schemas_within_the_limits(tiny):
    for schema in [
        chain(50, lambda inner: {"anyOf": [inner, inner], "allOf": [inner, inner]}),
        {"enum": [f"city {n}" for n in range(20_000)]},
        {"anyOf": [{"const": n} for n in range(2000)]},
        {**record(**{f"p{n}": WORD for n in range(40_000)}), "required": ["p2999"]},
    ]:
        ended, text, _ = ask(tiny, CHAT, schema, seed=1, max_tokens=60)
        if "$ref" in schema:  # jsonschema would follow each of its 4^50 paths.
            assert len(loads(text)) <= 4
        elif ended:
            validator(schema).validate(loads(text))
        else:
            assert re.match(r'{\s*"p\d+"\s*:\s*"', text)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    good: bool


class Person(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(min_length=1, max_length=20)]
    age: int | None
    born: datetime.date
    id: uuid.UUID
    pets: Annotated[list[Cat | Dog], pydantic.Field(max_length=2)]


class Verdict(pydantic.BaseModel):
    good: bool
    size: Literal["small", "large"]


class City(pydantic.BaseModel):
    city: str
    continent: Literal["Europe", "Asia", "Africa"]


@pytest.mark.threads
def test_the_sdks_parse_random_weights(tiny):
    client = openai.OpenAI(base_url=tiny.url + "/v1", api_key="none", max_retries=0)
    settings = {"model": "x", "extra_body": {"seed": 1, "thinking_budget": 4}}
    chat = {"messages": [user("Who?")], **settings}
    answer = client.chat.completions.parse(response_format=Person, **chat)
    person = answer.choices[0].message.parsed
    assert isinstance(person, Person)
    with client.chat.completions.stream(response_format=Person, **chat) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == person
    assert (
        client.responses.parse(input="Who?", text_format=Person, **settings).output_parsed == person
    )
    tools = [openai.pydantic_function_tool(Person)]
    answer = client.chat.completions.parse(tools=tools, tool_choice="required", **chat)
    assert isinstance(answer.choices[0].message.tool_calls[0].function.parsed_arguments, Person)
    claude = anthropic.Anthropic(base_url=tiny.url, api_key="none", max_retries=0)
    assert isinstance(
        claude.messages.parse(output_format=Verdict, max_tokens=500, **chat).parsed_output, Verdict
    )


@pytest.mark.heavy
def test_a_real_model_fills_in_the_schema(smollm, tmp_path):
    question = [
        user("What is the capital of France, and on which continent is it? Answer in JSON.")
    ]
    settings = {"model": "x", "messages": question, "max_tokens": 100}
    with Server(smollm, tmp_path) as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)
        answer = client.chat.completions.parse(response_format=City, temperature=0, **settings)
        assert answer.choices[0].message.parsed == City(city="Paris", continent="Europe")
        claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        greedy = {"extra_body": {"temperature": 0}}
        assert (
            claude.messages.parse(output_format=City, **greedy, **settings).parsed_output.city
            == "Paris"
        )
        # Its vocabulary has no token for the tags, so it spells them out.
        tools = {"find": record(city={"type": "string", "maxLength": 12}, days={"enum": [1, 2]})}
        ended, _, [(_, arguments)] = ask(server, CHAT, None, tools, "find", seed=1)
        assert ended
        validator(tools["find"]).validate(arguments)
