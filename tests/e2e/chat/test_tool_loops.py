"""The official SDKs in streamed tool loops, and each protocol's own habits."""

import json

import anthropic
import openai
import pytest

from agent import CHAT, MESSAGES, RESPONSES, SCHEMA, call_text, force, message_of, tool, user
from harness.server import events

CALLS = force("Two reads.\n\n" + call_text(path="a.c", limit=5) + "\n" + call_text(path="7"))
ARGUMENTS = [{"path": "a.c", "limit": 5}, {"path": "7"}]
ANSWER = force("Both are fine.", reasoning="Done.")
FLAT_TOOL = {"type": "function", "name": "read", "description": "Reads.", "parameters": SCHEMA}
CLAUDE_TOOL = {"name": "read", "description": "Reads.", "input_schema": SCHEMA}


def openai_client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


@pytest.mark.threads
def test_chat_completions(fresh):
    messages = [user("Check the files.")]

    def turn(forced):
        settings = {
            "tools": [tool()],
            "stream_options": {"include_usage": True},
            "extra_body": forced,
        }
        api = openai_client(fresh).chat.completions
        with api.stream(model="x", messages=messages, **settings) as stream:
            return stream.get_final_completion()

    first = turn(CALLS)
    reply = first.choices[0].message
    assert (reply.content, first.choices[0].finish_reason) == ("Two reads.", "tool_calls")
    assert [json.loads(call.function.arguments) for call in reply.tool_calls] == ARGUMENTS
    messages.append(reply.model_dump())
    messages += [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in reply.tool_calls]
    second = turn(ANSWER)
    assert second.choices[0].message.content == "Both are fine."
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 2


@pytest.mark.threads
def test_messages(fresh):
    api = anthropic.Anthropic(base_url=fresh.url, api_key="none", max_retries=0).messages
    messages = [user("Check the files.")]
    settings = {"model": "x", "tools": [CLAUDE_TOOL], "system": "Be brief."}
    settings["thinking"] = {"type": "enabled", "budget_tokens": 1024}

    def turn(forced):
        with api.stream(
            messages=messages, max_tokens=2000, extra_body=forced, **settings
        ) as stream:
            return stream.get_final_message()

    first = turn(CALLS)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert first.content[0].thinking == "Let me see."
    assert first.content[0].signature
    assert [block.input for block in first.content[2:]] == ARGUMENTS
    assert first.stop_reason == "tool_use"
    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": "ok"} for b in first.content[2:]
    ]
    messages += [{"role": "assistant", "content": first.content}, user(results)]
    counted = api.count_tokens(messages=messages, **settings).input_tokens
    second = turn(ANSWER)
    assert (second.content[1].text, second.stop_reason) == ("Both are fine.", "end_turn")
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted
    assert (
        second.usage.cache_read_input_tokens
        >= first.usage.input_tokens + first.usage.output_tokens - 2
    )


@pytest.mark.threads
def test_responses(fresh):
    items = [user("Check the files.")]

    def turn(forced):
        api = openai_client(fresh).responses
        with api.stream(model="x", input=items, tools=[FLAT_TOOL], extra_body=forced) as stream:
            seen = list(stream)
            assert [event.sequence_number for event in seen] == list(range(len(seen)))
            return stream.get_final_response()

    first = turn(CALLS)
    assert [item.type for item in first.output] == ["reasoning", "message"] + ["function_call"] * 2
    assert [json.loads(item.arguments) for item in first.output[2:]] == ARGUMENTS
    items += [item.model_dump() for item in first.output]
    items += [
        {"type": "function_call_output", "call_id": i.call_id, "output": "ok"}
        for i in first.output[2:]
    ]
    second = turn(ANSWER)
    assert (second.output_text, second.status) == ("Both are fine.", "completed")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 2
    assert 0 < second.usage.output_tokens_details.reasoning_tokens < second.usage.output_tokens


def test_answers_fit_the_sdks_own_types(tiny):
    answer = tiny.chat("x", tools=[tool()], logprobs=True, **CALLS)
    openai.types.chat.ChatCompletion.model_validate(answer)
    body = {
        "messages": [user("x")],
        "tools": [CLAUDE_TOOL],
        "thinking": {"type": "adaptive"},
        **CALLS,
    }
    anthropic.types.Message.model_validate(tiny.post(MESSAGES, body))
    openai.types.responses.Response.model_validate(
        tiny.post(RESPONSES, {"input": "x", "tools": [FLAT_TOOL], **CALLS})
    )


def test_the_three_apis_render_one_prompt(fresh):
    bodies = {
        CHAT: {
            "messages": [{"role": "system", "content": "Be brief."}, user("x")],
            "tools": [tool()],
        },
        MESSAGES: {
            "system": "Be brief.",
            "messages": [user("x")],
            "tools": [CLAUDE_TOOL],
            "thinking": {"type": "adaptive"},
        },
        RESPONSES: {"instructions": "Be brief.", "input": "x", "tools": [FLAT_TOOL]},
    }
    lines = [fresh.line_of(fresh.post(path, body | CALLS)) for path, body in bodies.items()]
    assert all("from=undo" in line and "diverged" not in line for line in lines[1:])


def test_custom_and_namespace_tools(fresh):
    tools = [
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "definition": 'start: "x"'},
        },
        {"type": "namespace", "name": "notes", "description": "Notes.", "tools": [FLAT_TOOL]},
        {"type": "web_search"},
    ]
    patch = '*** Begin "x"\n' * 100
    forced = force(
        call_text("patch", input=patch) + "\n" + call_text("notes__read", path="1", limit=2)
    )
    stream = fresh.stream(RESPONSES, {"input": "x", "tools": tools, **forced})
    deltas = [e["delta"] for e in stream if e["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == patch
    first = stream[-1]["response"]
    assert [e["item"] for e in stream if e["type"] == "response.output_item.done"] == first[
        "output"
    ]
    _, custom, function = first["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", patch)
    assert (function["namespace"], function["name"]) == ("notes", "read")
    assert json.loads(function["arguments"]) == {"path": "1", "limit": 2}
    outputs = [
        {"type": f"{c['type']}_output", "call_id": c["call_id"], "output": "ok"}
        for c in (function, custom)
    ]
    second = fresh.post(
        RESPONSES, {"input": [user("x"), *first["output"], *outputs], "tools": tools, **ANSWER}
    )
    assert "from=live" in fresh.line_of(second)


def test_long_arguments_stream_while_they_are_made(fresh):
    forced = force(call_text(path="line\n" * 40_000))
    with fresh.open(
        "POST", CHAT, {"messages": [user("x")], "tools": [tool()], "stream": True, **forced}
    ) as response:
        received = 0
        for chunk in events(response):
            for call in chunk["choices"][0]["delta"].get("tool_calls", []):
                received += len(call["function"]["arguments"])
            if received > 1000:
                break
    fresh.await_log("finish=cancelled")  # So the reply was still being made.


def test_a_cut_off_call_is_never_complete(tiny):
    cut = force(call_text(path="x" * 900)[:-40], finish="length")
    claude = {"messages": [user("x")], "tools": [CLAUDE_TOOL], **cut}
    assert "tool_calls" not in message_of(tiny.chat("x", tools=[tool()], **cut))
    assert tiny.post(MESSAGES, claude)["content"] == []
    assert tiny.stream(MESSAGES, claude)[-2]["delta"]["stop_reason"] == "max_tokens"
    stream = tiny.stream(RESPONSES, {"input": "x", "tools": [FLAT_TOOL], **cut})
    assert [e["item"]["type"] for e in stream if e["type"] == "response.output_item.done"] == [
        "reasoning"
    ]
    assert stream[-1]["type"] == "response.incomplete"


def test_tool_choice(tiny):
    settings = {"tools": [tool("a"), tool("b")], "enable_thinking": False}
    assert message_of(tiny.chat("x", tool_choice="none", **settings, **force(call_text("a")))) == {
        "role": "assistant",
        "content": call_text("a"),
    }
    for choice, start in [
        ("required", ""),
        ({"type": "function", "function": {"name": "b"}}, "=b>\n"),
    ]:
        answer = tiny.chat("x", tool_choice=choice, logprobs=True, max_tokens=12, **settings)
        text = "".join(entry["token"] for entry in answer["choices"][0]["logprobs"]["content"])
        assert text.startswith("<tool_call>\n<function" + start)


def test_anthropic_stop_sequences_and_prefill(tiny):
    answer = tiny.post(MESSAGES, {"messages": [user("x")], "stop_sequences": ["b"], **force("abc")})
    assert answer["content"] == [{"type": "text", "text": "a"}]
    assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "b")
    count = MESSAGES + "/count_tokens"
    bare = tiny.post(count, {"messages": [user("x")]})["input_tokens"]
    begun = tiny.post(count, {"messages": [user("x"), {"role": "assistant", "content": "{"}]})
    assert begun["input_tokens"] == bare + 1


def test_files_and_hosted_tools_leave_a_note(tiny):
    file = {"type": "file", "file": {"file_data": "data:application/pdf;base64,AAAA"}}
    body = {
        "messages": [user([{"type": "text", "text": "See "}, file])],
        "tools": [{"type": "web_search"}],
    }
    prompt = tiny.post("/apply-template", body)["prompt"]
    assert "See [file omitted" in prompt
    assert '"web_search", "note": "Not available' in prompt
    assert "AAAA" not in prompt
    document = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    messages = [
        user([document]),
        {"role": "assistant", "content": [search, {"type": "redacted_thinking", "data": "x"}]},
        user([{"type": "tool_result", "tool_use_id": "t", "content": [document]}]),
    ]
    hosted = {"tools": [{"type": "web_search_20250305", "name": "web_search"}], "max_tokens": 1}
    tiny.post(
        MESSAGES,
        {"messages": messages, "tool_choice": {"type": "tool", "name": "web_search"}, **hosted},
    )
    items = [
        user([{"type": "input_file", "file_id": "x"}]),
        {"type": "web_search_call", "id": "w"},
        user("So?"),
    ]
    tiny.post(RESPONSES, {"input": items, "max_output_tokens": 1})


def test_a_deferred_tool_is_shown_where_it_is_loaded(fresh):
    body = {"messages": [user("x")], "tools": [CLAUDE_TOOL]}
    first = fresh.post(MESSAGES, body | force(call_text(path="a")))
    loaded = {"type": "tool_result", "tool_use_id": first["content"][0]["id"], "content": []}
    body["messages"] += [{"role": "assistant", "content": first["content"]}, user([loaded])]
    without = fresh.post(MESSAGES + "/count_tokens", body)["input_tokens"]
    loaded["content"] = [{"type": "tool_reference", "tool_name": "late"}]
    body["tools"].insert(0, {**CLAUDE_TOOL, "name": "late", "defer_loading": True})
    second = fresh.post(MESSAGES, body | force(call_text("late", path="1")))
    assert "from=live" in fresh.line_of(second)
    assert (
        second["usage"]["input_tokens"] + second["usage"]["cache_read_input_tokens"] > without + 50
    )
    assert second["content"][0]["input"] == {"path": "1"}


@pytest.mark.parametrize("field", ["previous_response_id", "conversation"])
def test_stored_responses_are_refused(tiny, field):
    status, answer = tiny.request("POST", RESPONSES, {"input": "x", field: "resp_1"})
    assert status == 400
    assert f"'{field}' is not supported" in answer["error"]["message"]


def test_a_waiting_client_gets_headers_and_then_empty_events(fresh):
    text = fresh.filler(250_000, 1)
    bodies = {CHAT: {"messages": [user(text)]}, RESPONSES: {"input": text}}
    bodies[MESSAGES] = {"messages": [user(text)], "thinking": {"type": "adaptive"}}
    responses = [fresh.open("POST", path, body | {"stream": True}) for path, body in bodies.items()]
    chat, codex, claude = (
        [next(stream) for _ in range(n)]
        for stream, n in zip(map(events, responses), (2, 3, 3), strict=True)
    )
    assert chat[1]["choices"] == [{"index": 0, "delta": {}, "finish_reason": None}]
    assert [e["type"] for e in codex] == ["response.created"] + ["response.in_progress"] * 2
    assert [e["type"] for e in claude] == [
        "message_start",
        "content_block_start",
        "content_block_delta",
    ]
    assert claude[2]["delta"] == {"type": "thinking_delta", "thinking": ""}
    fresh.stop()
    chat, codex, claude = (list(events(response))[-1] for response in responses)
    assert "shutting down" in chat["error"]["message"]
    assert codex["type"] == "response.failed"
    assert claude["error"]["type"] == "overloaded_error"
