"""A build with MLX, as a user meets it: on a Mac's GPU, and elsewhere on MLX's CPU device."""

import os
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from agent import cached, logprobs, message_of, user
from harness import mtp, windows
from harness.formats import DENSE, FORMATS
from harness.gguf_files import hybrid_gguf
from harness.models import VARIANTS, make_tensors, write_hybrid
from harness.scores import errors, golden, prompt_logprobs
from harness.server import SMOLLM, Server, run

MLX = ("--backend", "mlx")
# A draft's length depends on measured times, and MLX's rounding depends on that length.
EXACT = (*MLX, "--draft", "none")


def on_gpu(server):
    assert "MLX on the" in server.log
    return "MLX on the CPU device" not in server.log


def test_auto_takes_mlx_only_on_a_gpu(tmp_path):
    with Server("random:tiny", tmp_path, *MLX) as server:
        has_gpu = on_gpu(server)
        assert has_gpu or "its CPU device is much slower" in server.log
        assert "differs" not in server.log
    assert sys.platform == "darwin" or not has_gpu
    with Server("random:tiny", tmp_path) as server:
        assert ("MLX on the" if has_gpu else "MLX sees no GPU; using the CPU") in server.log
        assert server.chat("Hi")["usage"]["completion_tokens"] > 0


def test_weights_that_would_double_are_refused_or_go_to_the_cpu(tmp_path):
    model = hybrid_gguf(DENSE).quantize([Type.Q3_K]).write(tmp_path / "model")
    done = run("serve", model, *MLX, "--port", 0)
    assert done.returncode == 1
    assert "MLX has no format for" in done.stderr
    with Server(model, tmp_path / "cache") as server:
        assert "; using the CPU" in server.log


@pytest.mark.parametrize("name", ["q4_k_m", "fp8"])
def test_weights_that_mlx_rounds_to_8_bits_match_the_reference(name, tmp_path):
    """On the FP8 file, --quantize 8 moves the reference itself by 0.14."""
    if name == "fp8":
        model = FORMATS[name][1](tmp_path / "model")
    else:
        model = hybrid_gguf(DENSE).quantize([Type.Q4_K, Type.Q6_K]).write(tmp_path / "model")
    with Server(model, tmp_path / "a", "--backend", "reference") as server:
        want = prompt_logprobs(server, list(range(40)))
    with Server(model, tmp_path / "b", *MLX) as server:
        error = abs(np.array(prompt_logprobs(server, list(range(40)))) - want).mean()
        assert error < (0.3 if on_gpu(server) else 0.14)


def test_a_model_beyond_the_memory_limit_is_refused_with_figures():
    done = run("serve", "random:35B-A3B:4", *MLX, "--memory-limit", "1G", "--port", 0)
    assert done.returncode == 1
    assert "GiB of memory, and the limit is 1.0 GiB" in done.stderr


@pytest.mark.parametrize("name", ["mlx", "mlx_moe", "gguf_moe", "tuned_yarn"])
def test_files_match_other_programs(name, tmp_path):
    """The golden files were computed in f32. A GPU rounds to the file's 16 bits."""
    program, write = FORMATS[name]
    want = golden(name)
    with Server(write(tmp_path / "model"), tmp_path / "c", "--quantize", "none", *MLX) as server:
        error = errors(server, want)
        print(f"{name}, {program}: largest {error.max():.4f}, mean {error.mean():.4f}")
        if on_gpu(server):
            assert error.mean() < 0.3
        else:
            assert error.max() < 0.01
            assert error.mean() < 0.001


def test_a_restart_changes_no_bit(tmp_path):
    """Two servers hold one conversation, and one of them is restarted before every turn."""
    settings = {"logprobs": True, "temperature": 0.8, "seed": 1, "max_tokens": 12}
    with (
        Server("random:tiny-moe", tmp_path / "a", *EXACT) as steady,
        Server("random:tiny-moe", tmp_path / "b", *EXACT) as restarted,
    ):
        messages = [user(steady.filler(900, 0))]
        for turn in range(3):
            want, got = (s.chat(messages, **settings) for s in (steady, restarted))
            assert logprobs(got) == logprobs(want)
            assert (cached(got) > 900) == (turn > 0)
            messages += [message_of(want), user(steady.filler(70, turn))]
            restarted.restart()


@pytest.mark.parametrize(("writer", "reader"), [("mlx", "cpu"), ("cpu", "mlx")])
def test_a_checkpoint_restores_on_the_other_back_end(writer, reader, tmp_path):
    flags = ("--quantize", "none", "--backend")
    settings = {"logprobs": True, "qwarm_force": {"text": "Read the file.", "finish": "length"}}
    answers, tolerance = [], 0.01
    for backend in (writer, reader):
        with Server("random:tiny", tmp_path, "--allow-forced-output", *flags, backend) as server:
            answers.append(server.chat([user(server.filler(300, 0))], **settings))
            if backend == "mlx" and on_gpu(server):
                tolerance = 0.3
    want, got = (answer["choices"][0]["logprobs"]["content"] for answer in answers)
    assert cached(answers[1]) >= 300
    assert len(got) > 2
    for ours, theirs in zip(got, want, strict=True):
        assert abs(ours["logprob"] - theirs["logprob"]) < tolerance


def test_topk_and_the_whole_row_give_one_reply(tmp_path):
    """A penalty that could raise a logit, however slightly, makes each token fetch its row."""
    settings = {"logprobs": True, "top_logprobs": 5, "temperature": 1, "seed": 3, "max_tokens": 32}
    answers = []
    for penalty in (0, -1e-12):
        with Server("random:tiny-moe", tmp_path / str(penalty), *EXACT) as server:
            answers.append(server.chat("Hi", presence_penalty=penalty, top_k=20, **settings))
    listed, whole = (answer["choices"][0]["logprobs"]["content"] for answer in answers)
    for ours, theirs in zip(listed, whole, strict=True):
        assert ours["token"] == theirs["token"]
        assert abs(ours["logprob"] - theirs["logprob"]) < 1e-4


def test_real_smollm2_answers(tmp_path):
    pulled = run("pull", SMOLLM)
    if pulled.returncode != 0:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(pulled.stderr)
    with Server(SMOLLM, tmp_path, *MLX) as server:
        messages = [
            {"role": "system", "content": "Be brief."},
            user("What is the capital of France?"),
        ]
        assert "Paris" in message_of(server.chat(messages))["content"]


@pytest.mark.parametrize("name", mtp.MODELS)
def test_mtp_logits(name, tmp_path):
    m = mtp.MODELS[name]
    folder = mtp.write(tmp_path / "model", m, make_tensors(m), mtp.mtp_tensors(m))
    mtp.check_guesses(folder, name, "mlx")


def test_drafts_of_a_fixed_length_repeat_exactly_after_a_restore(tmp_path):
    model = mtp.write_predictable(tmp_path / "model")
    settings = {
        "max_tokens": 60,
        "ignore_eos": True,
        "logprobs": True,
        "temperature": 0.8,
        "seed": 1,
    }
    flags = *MLX, "--quantize", "none", "--draft", "mtp", "--draft-tokens", 3
    with Server(model, tmp_path / "cache", *flags) as server:
        answers = [server.chat("Tell me a story", **settings) for _ in range(2)]
        server.restart()
        answers.append(server.chat("Tell me a story", **settings))
    assert cached(answers[2]) > 0 and all(logprobs(a) == logprobs(answers[0]) for a in answers)
    [(right, made)] = {(a["timings"]["draft_n_accepted"], a["timings"]["draft_n"]) for a in answers}
    assert 10 < right < made


def test_a_window_matches_transformers_with_a_mask(tmp_path):
    model = write_hybrid(tmp_path / "model", VARIANTS["released"])
    flags = *MLX, "--quantize", "none", "--attention-window", windows.WINDOW
    with Server(model, tmp_path / "cache", *flags) as server:
        error = abs(
            np.array(prompt_logprobs(server, windows.prompts()[1][0])) - golden("window")[1]
        )
        assert error.mean() < 0.3 if on_gpu(server) else error.max() < 0.02
