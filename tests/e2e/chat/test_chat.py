"""Chat Completions and Completions, mostly through the official SDK."""

import json
import shutil

import openai
import pytest

from agent import CHAT, assistant, cached, computed, force, logprobs, message_of, user
from harness.server import SMOLLM, Server, await_true, events


def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def test_real_weights_answer_and_resume_after_a_restart(smollm, tmp_path):
    with Server(SMOLLM, tmp_path, env={"HF_HUB_OFFLINE": "1"}) as server:
        assert [model.id for model in client(server).models.list()] == [SMOLLM]
        messages = [user("What is the capital of France?")]
        first = client(server).chat.completions.create(
            model="any", messages=messages, temperature=0
        )
        assert "Paris" in first.choices[0].message.content
        assert first.choices[0].finish_reason == "stop"
        server.restart()
        messages += [assistant(first.choices[0].message.content), user("And that of Italy?")]
        second = server.chat(messages, max_tokens=20)
        assert "Rome" in message_of(second)["content"]
        assert cached(second) == first.usage.total_tokens - 1  # All but the stop token.
        assert " HIT " in server.line_of(second)


@pytest.mark.threads
def test_a_stream_carries_the_same_answer(tiny):
    settings = {
        "model": "x",
        "messages": [user("Hi")],
        "seed": 5,
        "temperature": 1,
        "max_tokens": 200,
    }
    settings |= {
        "logprobs": True,
        "top_logprobs": 3,
        "extra_body": {"top_k": 0, "ignore_eos": True},
    }
    whole = client(tiny).chat.completions.create(**settings)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client(tiny).chat.completions.create(**settings, **options)
    deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
    for field in ("content", "reasoning_content"):
        joined = "".join(delta.get(field) or "" for delta in deltas)
        assert joined == whole.choices[0].message.model_dump().get(field, "")
    entries = [t for c in chunks if c.choices[0].logprobs for t in c.choices[0].logprobs.content]
    assert entries == whole.choices[0].logprobs.content
    assert len(entries) == 200 == last.usage.completion_tokens
    assert all(len(entry.top_logprobs) == 3 for entry in entries)
    assert deltas[0]["role"] == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert last.choices == []
    timings = last.model_extra["timings"]
    assert timings["cache_n"] + timings["prompt_n"] == last.usage.prompt_tokens
    assert timings["prompt_per_second"] == pytest.approx(
        1000 * timings["prompt_n"] / timings["prompt_ms"], 0.05
    )


def test_characters_are_never_cut(tiny):
    text = "żółć 漢字 🦉 " * 20
    chunks = tiny.stream(CHAT, {"messages": [user("x")], **force(text, reasoning="Größe 🧮")})
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content", "") for delta in deltas) == text
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Größe 🧮"


def test_stop_strings_and_limits(tiny):
    answer = tiny.chat("x", stop=["three", "two th"], **force("one two three", reasoning="three"))
    assert message_of(answer) == {**assistant("one "), "reasoning_content": "three"}
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert (
        tiny.chat("x", **force("cut", finish="length"))["choices"][0]["finish_reason"] == "length"
    )
    answer = tiny.chat("x", max_completion_tokens=3, **force("never reached"))
    assert answer["usage"]["completion_tokens"] == 3
    thinking_off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert message_of(tiny.chat("x", **thinking_off, **force(" a\n"))) == assistant(" a\n")


def sampled(server, **settings):
    body = {"messages": [user("Hi")], "max_tokens": 60, "ignore_eos": True, "logprobs": True}
    return [token for token, _ in logprobs(server.post(CHAT, body | settings))]


def test_sampling_settings_take_effect(tiny):
    greedy = sampled(tiny, temperature=0)
    assert sampled(tiny, seed=1) == sampled(tiny, seed=1) != sampled(tiny, seed=2)
    assert sampled(tiny) != sampled(tiny)
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert sampled(tiny, temperature=2, **narrow) == greedy
    for penalty in ("presence_penalty", "frequency_penalty"):
        assert len(set(sampled(tiny, temperature=0, **{penalty: -100}))) == 1
    assert len(set(sampled(tiny, temperature=0, repetition_penalty=0.01))) < 10
    assert len(set(sampled(tiny, temperature=0, repetition_penalty=100))) == 60


def test_defaults_come_from_flags_and_the_environment(tiny, tmp_path):
    flags = ("--default-temperature=1.5", "--default-top-p", 0.9, "--default-min-p", 0.01)
    flags += ("--default-repetition-penalty", 0.9, "--default-presence-penalty", -0.5)
    settings = {"temperature": 1.5, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 0.9}
    settings |= {"presence_penalty": -0.5, "frequency_penalty": -0.1, "top_k": 50}
    env = {"QWARM_DEFAULT_TOP_K": "50", "QWARM_DEFAULT_FREQUENCY_PENALTY": "-0.1"}
    with Server("random:tiny", tmp_path, *flags, env=env) as server:
        assert sampled(server, seed=3) == sampled(tiny, seed=3, **settings)
        assert sampled(server, seed=3, temperature=0) != sampled(server, seed=3)
        status, answer = server.request("POST", CHAT, {"messages": [user("x")], **force("y")})
        assert status == 400
        assert "--allow-forced-output" in answer["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.threads
def test_a_hang_up_stops_the_work(fresh, stream):
    body = json.dumps({"messages": [user("Go on.")], "ignore_eos": True, "stream": stream})
    connection = fresh.connect()
    connection.request("POST", CHAT, body)
    fresh.await_running()
    connection.close()
    fresh.await_log("finish=cancelled")
    fresh.await_idle()


@pytest.mark.parametrize(
    ("method", "path"), [("POST", "/v1/requests/%s/cancel"), ("DELETE", "/v1/requests/%s")]
)
def test_the_cancel_route_keeps_the_prefill(fresh, method, path):
    body = {"messages": [user(fresh.filler(100_000, 1))], "stream": True}
    with fresh.open("POST", CHAT, body) as response:
        await_true(lambda: fresh.get("/v1/status")["cache"]["checkpoints"])
        request_id = response.headers["X-Request-Id"]
        assert fresh.request(method, path % request_id) == (
            200,
            {"cancelled": True, "id": request_id},
        )
        last = list(events(response))[-1]
    assert last["choices"][0]["finish_reason"] == "length"
    assert fresh.request(method, path % request_id)[0] == 404
    fresh.restart()
    text = body["messages"][0]["content"]
    shorter = fresh.post("/detokenize", {"tokens": fresh.tokens(text)[: computed(last) + 50]})
    assert cached(fresh.chat(shorter["content"])) == computed(last) >= 2048


def test_completions_score_prompts_as_evaluation_harnesses_ask(tiny):
    prompts = [tiny.tokens("one two three"), tiny.tokens(tiny.filler(100, 2))]
    answer = client(tiny).completions.create(
        model="x", prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234
    )
    assert [choice.index for choice in answer.choices] == [0, 1]
    assert answer.usage.prompt_tokens == len(prompts[0]) + len(prompts[1])
    for prompt, choice in zip(prompts, answer.choices, strict=True):
        scores = choice.logprobs
        assert len(scores.tokens) == len(scores.token_logprobs) == len(prompt) + 1
        assert scores.token_logprobs[0] is None
        assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())
    assert answer.choices[0].text.startswith("one two three")
    # A token scores the same in a prompt as in a reply.
    body = {
        "prompt": "one",
        "logprobs": 0,
        "qwarm_force": {"text": " two three", "finish": "length"},
    }
    forced = tiny.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
    assert forced == answer.choices[0].logprobs.token_logprobs[-1 - len(forced) : -1]


def test_completions_stream_several_prompts(tiny):
    chunks = client(tiny).completions.create(
        model="x", prompt=["a", "b"], stream=True, echo=True, stop="!", extra_body=force("xy!z")
    )
    texts, reasons = ["", ""], []
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
        reasons += filter(None, [chunk.choices[0].finish_reason])
    assert (texts, reasons) == (["axy", "bxy"], ["stop", "stop"])


def test_the_models_defaults_are_read_as_a_requests_settings_are(hybrid, tmp_path):
    model = shutil.copytree(hybrid, tmp_path / "model")
    defaults = {"top_k": -1, "frequency_penalty": -100}  # The first token, for ever.
    (model / "generation_config.json").write_text(json.dumps(defaults))
    with Server(model, tmp_path / "cache") as server:
        rows = server.chat("Hi", logprobs=True)["choices"][0]["logprobs"]["content"]
    assert [row["id"] for row in rows] == [rows[0]["id"]] * 8
