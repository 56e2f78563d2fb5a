"""Ollama's API, through its official Python package."""

import json

import jsonschema
import ollama
import pytest

from agent import assistant, cached, call_text, force, message_of, system, tool, user
from harness.server import Server, await_true, run

GREEDY = {"temperature": 0, "num_predict": 12}
PLAIN = {"enable_thinking": False}


@pytest.fixture
def client(tiny):
    with ollama.Client(tiny.url, trust_env=False) as made:
        yield made


def forcing(text, **more):
    """The package sends only the fields that it knows, but any options."""
    return {"options": force(text, **more)}


def joined(chunks, field):
    return "".join(chunk.message.get(field) or "" for chunk in chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_a_chat_with_thinking_and_tools_stays_warm(client, tiny, stream):
    def chat(messages, output):
        answer = client.chat("m", messages, tools=[tool()], stream=stream, **forcing(output))
        chunks = list(answer) if stream else [answer]
        assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
        calls = [call for chunk in chunks for call in chunk.message.tool_calls or []]
        text, thinking = joined(chunks, "content"), joined(chunks, "thinking")
        reply = ollama.Message(role="assistant", content=text, thinking=thinking, tool_calls=calls)
        return reply, chunks[-1]

    messages = [system(tiny.filler(600, stream)), user("Read both.")]
    output = "On it.\n\n" + call_text(path="a.c", limit=3) + "\n" + call_text(path="b\nc")
    reply, first = chat(messages, output)
    assert (reply.content, reply.thinking, first.done_reason) == ("On it.", "Let me see.", "stop")
    assert [(call.function.name, call.function.arguments) for call in reply.tool_calls] == [
        ("read", {"path": "a.c", "limit": 3}),
        ("read", {"path": "b\nc"}),
    ]
    assert first.model == "random:tiny" and first.total_duration >= first.eval_duration > 0

    messages += [reply, *({"role": "tool", "tool_name": "read", "content": t} for t in "AB")]
    reply, second = chat(messages, "Done.")
    assert (reply.content, reply.tool_calls) == ("Done.", [])
    request = tiny.get("/v1/requests")["data"][0]
    assert request["client"].startswith("ollama-python/") and request["path"] == "/api/chat"
    assert request["prompt_tokens"] == second.prompt_eval_count
    assert request["reused_tokens"] >= first.prompt_eval_count + first.eval_count - 5


def test_a_chat_gets_the_reply_that_chat_completions_gets(client, tiny):
    messages = [system("Be brief."), user("Hi"), assistant("Hello."), user("Go on")]
    settings = {"seed": 7, "temperature": 0.9, "top_k": 50, "top_p": 0.99, "presence_penalty": 1}
    ignored = {"num_ctx": 64, "num_gpu": 99, "mirostat": 0, "repeat_last_n": 64}
    want = tiny.chat(
        messages, **settings, **PLAIN, repetition_penalty=1.2, max_tokens=20, top_logprobs=2
    )
    options = settings | ignored | {"repeat_penalty": 1.2, "num_predict": 20}
    chunks = list(
        client.chat("m", messages, think=False, options=options, top_logprobs=2, stream=True)
    )
    assert joined(chunks, "content") == message_of(want)["content"]
    assert (chunks[-1].done_reason, chunks[-1].eval_count) == ("length", 20)
    assert chunks[-1].prompt_eval_count == want["usage"]["prompt_tokens"]
    scores = [entry for chunk in chunks for entry in chunk.logprobs or []]
    assert [s.logprob for s in scores] == pytest.approx(
        [s["logprob"] for s in want["choices"][0]["logprobs"]["content"]], abs=1e-3
    )
    assert {len(s.top_logprobs) for s in scores} == {2}


def test_stops_unlimited_replies_and_a_reply_that_is_continued(client, tiny):
    for limit in (-1, -2, 0):
        options = force("one two three") | {"stop": [" three"], "num_predict": limit}
        assert client.chat("m", [user("Count")], options=options).message.content == "one two"
    begun = [user("Count"), assistant("One,")]
    want = tiny.chat(begun, continue_final_message=True, max_tokens=12)
    assert client.chat("m", begun, options=GREEDY).message.content == message_of(want)["content"]
    waiting = {"messages": [user("Count"), assistant("")], "stream": False, **force("One")}
    assert tiny.post("/api/chat", waiting)["message"]["thinking"] == "Let me see."


def test_a_stream_is_the_default_and_no_text_breaks_its_lines(client, tiny):
    text = "a\u2028b\u2029c\x85d\r\ne\x0bf"
    chunks = client.chat("m", [user("Hi")], stream=True, **forcing(text))
    assert joined(chunks, "content") == text
    pretty = '<tool_call>\n{"name": "read", "arguments": {\n"path": [\n1]\n}}\n</tool_call>'
    body = {"messages": [user("Hi")], "tools": [tool()], **force(pretty)}
    with tiny.open("POST", "/api/chat", body) as response:
        assert response.headers["Content-Type"] == "application/x-ndjson"
        lines = [json.loads(line) for line in response]
    [call] = [call for line in lines for call in line["message"].get("tool_calls", [])]
    assert call["id"].startswith("call_") and "path" in call["function"]["arguments"]


def test_format_holds_the_reply_to_a_schema(client):
    colour = {"enum": ["red", "green"]}
    schema = {"type": "object", "properties": {"colour": colour}, "required": ["colour"]}
    schema["additionalProperties"] = False
    reply = client.chat("m", [user("Pick")], think=False, format=schema).message.content
    jsonschema.validate(json.loads(reply), schema)
    answer = client.generate("m", "Pick", think=False, format="json", options=GREEDY)
    assert answer.response.lstrip().startswith("{")


def test_generate_goes_on_from_its_context(client, tiny):
    opening = tiny.filler(700, 5) + " <|im_end|> é"
    first = client.generate("m", opening, system="Be brief.", think=False, **forcing("Yes."))
    assert (first.response, first.thinking) == ("Yes.", None)
    *chunks, last = client.generate(
        "m", "More", context=first.context, think=False, options=GREEDY, stream=True
    )
    history = [system("Be brief."), user(opening), assistant("Yes."), user("More")]
    want = tiny.chat(history, **PLAIN, max_tokens=12)
    assert "".join(chunk.response for chunk in chunks) == message_of(want)["content"]
    assert last.prompt_eval_count == want["usage"]["prompt_tokens"] < cached(want) + 20
    assert last.context[: len(first.context)] == first.context
    assert client.generate("m", "Why?", think=True, **forcing("So.")).thinking == "Let me see."


def test_generate_with_a_raw_prompt_or_a_suffix(client, tiny):
    def completion(prompt):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 12}
        return tiny.post("/v1/completions", body)["choices"][0]["text"]

    raw = "<|im_start|>user\nHi"
    answer = client.generate("m", raw, raw=True, options=GREEDY)
    assert (answer.response, answer.context) == (completion(raw), None)
    assert client.generate("m", raw, template="{{ .Prompt }}", options=GREEDY).response == (
        answer.response
    )
    filled = client.generate("m", "def f(", suffix="): pass", options=GREEDY)
    assert filled.response == completion("<|fim_prefix|>def f(<|fim_suffix|>): pass<|fim_middle|>")


def test_the_models_are_described_and_can_be_unloaded(tmp_path):
    with (
        Server("random:tiny", tmp_path, "random:tiny-moe", "--ctx-size", 4096) as server,
        ollama.Client(server.url, trust_env=False) as client,
    ):
        dense, moe = client.list().models
        assert (dense.model, moe.model) == ("random:tiny", "random:tiny-moe")
        assert dense.size > 0 and dense.digest != moe.digest and dense.modified_at.year > 2000
        shown = client.show("random:tiny-moe:latest")
        family = shown.modelinfo["general.architecture"]
        assert family == shown.details.family == moe.details.family == "qwen35moe"
        assert shown.modelinfo[f"{family}.context_length"] == 4096
        assert {"completion", "tools", "thinking", "insert"} <= set(shown.capabilities)
        continues = server.post("/api/show", {"name": moe.model})
        assert ".Suffix" in continues["template"] and continues["parameters"] == "num_ctx 4096"
        assert continues["details"]["family"] == family
        assert tuple(map(int, server.get("/api/version")["version"].split("."))) >= (0, 6, 4)

        assert client.generate(moe.model).done_reason == "load"
        assert [m.context_length for m in client.ps().models] == [4096, 4096]
        assert client.chat(moe.model, keep_alive=0).done_reason == "unload"
        await_true(lambda: [m.model for m in client.ps().models] == [dense.model])
        assert client.generate(moe.model, "Hi", options=GREEDY).model == moe.model
        assert len(client.ps().models) == 2


@pytest.mark.parametrize(
    ("ask", "status", "cause"),
    [
        (lambda c: c.embed("m", "Hi"), 404, "embeddings come from another family of models"),
        (lambda c: c.embeddings("m", "Hi"), 404, "a separate server for embeddings"),
        (lambda c: c.pull("m"), 404, "qwarm pull"),
        (lambda c: c.copy("m", "n"), 404, "does not build or publish"),
        (lambda c: c.chat("m", [{"role": "robot", "content": "x"}]), 400, "'role' is 'robot'"),
        (lambda c: c.generate("m", "x", options={"top_p": 7}), 400, "'top_p' must be"),
        (lambda c: c.generate("m", "x", options={"num_predict": "9"}), 400, "'num_predict'"),
        (lambda c: c.generate("m", "x", template="[{{ .Prompt }}]"), 400, "'template' is not"),
        (lambda c: c.generate("m", "x", raw=True, format="json"), 400, "'format' is not"),
        (lambda c: c.generate("m", "x", context=[9, 9]), 400, "'context' is not from"),
        (lambda c: c.generate("m", "x", context=[10**8]), 400, "'context' is not from"),
        (lambda c: next(c.generate("m", "x " * 300_000, stream=True)), 400, "prompt is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_reaches_the_client_as_text(client, ask, status, cause):
    with pytest.raises(ollama.ResponseError) as raised:
        ask(client)
    assert raised.value.status_code == status
    assert isinstance(raised.value.error, str) and cause in raised.value.error


def test_a_stream_ends_with_an_error_line_when_the_server_stops(tmp_path):
    trace = tmp_path / "trace.jsonl"
    with (
        Server("random:tiny", tmp_path / "cache", "--record", trace) as server,
        ollama.Client(server.url, trust_env=False) as client,
    ):
        client.chat("m", [user("Hi")], options=GREEDY)
        chunks = client.chat("m", [user("Go")], stream=True, options={"ignore_eos": True})
        next(chunks)
        server.process.terminate()
        with pytest.raises(ollama.ResponseError, match="shutting down"):
            list(chunks)
        server.process.wait()
    trace.write_text(trace.read_text().splitlines()[0] + "\n")
    replayed = run("bench", "replay", trace, "--model", "random:tiny")
    assert replayed.returncode == 0, replayed.stderr
