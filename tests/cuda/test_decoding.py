"""Drafts, batches, the window and a failing GPU through the server, on a real or emulated GPU."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from agent import assistant, cached, logprobs, message_of, user
from harness import mtp, qwen4
from harness.formats import FORMATS
from harness.gpu import HAS_GPU
from harness.models import VARIANTS, make_tensors, write_hybrid
from harness.scores import errors, golden, prompt_logprobs
from harness.server import BINARY, Server, run
from harness.windows import WINDOW, prompts

EMULATED = Path(BINARY).parent.name in ("sm90", "sm86")
pytestmark = pytest.mark.skipif(not (HAS_GPU or EMULATED), reason="there is no NVIDIA GPU")
CUDA = "--backend", "cuda"


def converse(server):
    """A greedy turn, a restart, and a sampled turn."""
    settings = {"max_tokens": 12, "ignore_eos": True, "logprobs": True, "enable_thinking": False}
    messages = [user(server.filler(260, 1))]
    first = server.chat(messages, **settings)
    server.restart()
    messages += [assistant(message_of(first)["content"]), user("Go on.")]
    second = server.chat(messages, temperature=0.8, seed=5, presence_penalty=1, **settings)
    assert cached(second) > 260
    return [first, second]


@pytest.mark.heavy
def test_drafts_change_no_bit_across_a_restore(tmp_path):
    model, answers = mtp.write_predictable(tmp_path / "model"), {}
    for kind in ("none", "auto"):
        flags = "--draft", kind, "--draft-tokens", 4
        with Server(model, tmp_path / kind, *CUDA, *flags) as server:
            answers[kind] = converse(server)
    for plain, drafted in zip(answers["none"], answers["auto"], strict=True):
        assert logprobs(drafted) == logprobs(plain)
        assert "draft_n" not in plain["timings"] and drafted["timings"]["draft_n_accepted"] > 0


@pytest.mark.heavy
@pytest.mark.parametrize(("bits", "first"), [("none", []), (4, ["--gpu-memory", "900M"])])
def test_a_conversation_has_the_same_bits_when_its_experts_move(tmp_path, bits, first):
    """Under a limit, a longer context fits without the experts than with them. The CPU computes
    none that are not quantised, so those have the bits of a model that is wholly on the GPU."""
    settings = {"max_tokens": 6, "ignore_eos": True, "logprobs": True, "enable_thinking": False}
    model = "random:tiny-moe", *CUDA, "--quantize", bits, "--ctx-size", 262144
    answers = []
    for name, limits in {
        "kept": (first, first),
        "moved": (first, ["--gpu-memory", "800M"]),
    }.items():
        messages = []
        for limit in limits:
            with Server(model[0], tmp_path / name, *model[1:], *limit) as server:
                messages.append(user(server.filler(90, len(messages))))
                answer = server.chat(messages, **settings)
                messages.append(assistant(message_of(answer)["content"]))
                assert ("of experts are in host memory" in server.log) == bool(limit)
        assert cached(answer) > 90
        answers.append(logprobs(answer))
    assert answers[0] == answers[1]


@pytest.mark.heavy
def test_a_dense_model_puts_just_enough_layers_on_the_host(tmp_path):
    def layers_on_host(mib):
        flags = "--quantize", "none", "--ctx-size", 1024, "--gpu-memory", f"{mib}M"
        with Server("random:4B:8@Q1_0", tmp_path, *CUDA, *flags) as server:
            assert "a context of 1024 tokens" in server.log
            found = re.search(r"of FFNs, from (\d) of 8 layers, are in host memory", server.log)
        return int(found[1]) if found else 0

    assert 0 == layers_on_host(1200) < layers_on_host(1090) < layers_on_host(1060) < 8


def test_too_little_host_memory_for_the_experts_is_refused_with_figures():
    limits = "--gpu-memory", "1200M", "--memory-limit", "500M"
    done = run("serve", "random:35B-A3B:4@Q1_0", *CUDA, *limits, "--quantize", "none", "--port", 0)
    assert done.returncode == 1
    assert "keeping its experts on the host needs" in done.stderr and "500.0 MiB" in done.stderr


def test_a_copy_is_drafted_by_lookup(tmp_path):
    answers = []
    for kind in ("none", "lookup"):
        flags = "--draft", kind, "--draft-tokens", 15, "--allow-forced-output"
        with Server("random:tiny-moe", tmp_path / kind, *CUDA, *flags) as server:
            text = server.filler(40, 1)
            body = {"prompt": text, "max_tokens": 32, "logprobs": 2, "qwarm_force": {"text": text}}
            answers.append(server.post("/v1/completions", body))
    assert answers[0]["choices"] == answers[1]["choices"]
    assert answers[1]["timings"]["draft_n_accepted"] > 20


def test_a_reply_is_the_same_alone_and_in_a_crowd(tmp_path):
    settings = {"max_tokens": 6, "ignore_eos": True, "logprobs": True, "temperature": 1, "seed": 2}
    answers = []
    for at_once in (1, 3):
        with (
            Server("random:tiny-moe", tmp_path / str(at_once), *CUDA) as server,
            ThreadPoolExecutor(at_once) as pool,
        ):
            chats = [[user(server.filler(5 + 9 * seed, seed))] for seed in range(3)]
            answers.append(list(pool.map(lambda c: logprobs(server.chat(c, **settings)), chats)))
    assert answers[0] == answers[1]


@pytest.mark.skipif(not EMULATED, reason="only the emulated GPU can be made to fail")
def test_a_failed_gpu_stops_the_server_and_keeps_what_was_saved(tmp_path):
    flags = *CUDA, "--draft", "none"
    with Server("random:tiny", tmp_path, *flags, env={"QWARM_EMULATED_FAULT": "8"}) as server:
        system = {"role": "system", "content": server.filler(530, 1)}
        server.chat([system, user("Hi")], max_tokens=1)
        body = {"messages": [system, user("More")], "max_tokens": 30, "ignore_eos": True}
        status, answer = server.request("POST", "/v1/chat/completions", body)[:2]
        assert status >= 500 and "the GPU failed" in str(answer)
        assert server.process.wait() == 1
        server.await_log("stopped because the GPU failed")
    with Server("random:tiny", tmp_path, "--backend", "cpu") as server:
        assert cached(server.chat([system, user("Again")], max_tokens=1)) >= 530


@pytest.mark.heavy
def test_mtp_logits(tmp_path):
    """Of the dense model only: rounding flips a choice of experts in the other's prompt."""
    m = mtp.MODELS["mtp"]
    folder = mtp.write(tmp_path / "model", m, make_tensors(m), mtp.mtp_tensors(m))
    mtp.check_guesses(folder, "mtp", "cuda")


@pytest.mark.heavy
def test_windowed_logprobs_equal_a_masked_reference(tmp_path):
    model = write_hybrid(tmp_path / "model", VARIANTS["released"])
    flags = "--quantize", "none", "--attention-window", WINDOW
    with Server(model, tmp_path / "cache", *CUDA, *flags) as server:
        for (ids, _), want in zip(prompts(), golden("window"), strict=True):
            got = prompt_logprobs(server, ids)
            np.testing.assert_allclose(got, want, atol=0.05, equal_nan=False)


@pytest.mark.heavy
def test_yarn_matches_transformers(tmp_path):
    model = FORMATS["tuned_yarn"][1](tmp_path / "model")
    with Server(model, tmp_path / "cache", *CUDA, "--quantize", "none") as server:
        assert errors(server, golden("tuned_yarn")).max() < 0.05


@pytest.mark.heavy
def test_qwen4_matches_transformers_past_4000_tokens(tmp_path):
    folder = qwen4.write(tmp_path / "model", qwen4.MODELS["long"])
    with Server(folder, tmp_path / "cache", *CUDA, "--quantize", "none") as server:
        qwen4.check_long(server, tolerance=0.05, outlier_share=0.01)


@pytest.mark.heavy
@pytest.mark.parametrize("flags", [(), ("--kv-bits", 8)], ids=["16", "8"])
def test_qwen4_keeps_its_bits_across_a_restore_and_the_cpu_can_go_on(flags, tmp_path):
    settings = {"max_tokens": 5, "ignore_eos": True, "logprobs": True}
    with Server("random:tiny-qwen4", tmp_path, *CUDA, *flags) as server:
        messages = [user(server.filler(100, 1))]
        first = server.chat(messages, **settings)
        server.restart()
        again = server.chat(messages, **settings)
        assert cached(again) >= 100 and logprobs(again) == logprobs(first)
    with Server("random:tiny-qwen4", tmp_path, "--backend", "cpu", *flags) as server:
        assert cached(server.chat(messages, **settings)) == cached(again)
