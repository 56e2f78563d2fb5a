"""A build with CUDA, as a user meets it: with a GPU, and without one."""

import os
import subprocess
from pathlib import Path

import pytest

from harness.gpu import HAS_GPU
from harness.server import BINARY, Server, run

HIDDEN = {"CUDA_VISIBLE_DEVICES": ""}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no NVIDIA GPU")


def say(role, text):
    return {"role": role, "content": text}


def scores(answer):
    return [(t["token"], t["logprob"]) for t in answer["choices"][0]["logprobs"]["content"]]


def test_it_needs_no_cuda_library_to_start():
    libraries = subprocess.run(["ldd", BINARY], capture_output=True, text=True, check=True).stdout
    assert "libc." in libraries
    assert "libcud" not in libraries
    assert "libcublas" not in libraries


def test_without_a_gpu_it_says_so_and_uses_the_cpu(tmp_path):
    with Server("random:tiny-moe", tmp_path, env=HIDDEN) as server:
        server.await_log(r"(no NVIDIA driver|sees no GPU).*; using the CPU")
        assert server.chat("Hi")["usage"]["completion_tokens"] > 0
    done = run("serve", "random:tiny", "--backend", "cuda", "--port", 0, env=HIDDEN)
    assert done.returncode == 1
    assert "NVIDIA driver" in done.stderr


def test_an_old_driver_is_named_with_both_versions(tmp_path):
    """A stand-in for the driver's library, which only tells its version."""
    source = Path(__file__).with_name("old_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    flags = ("--backend", "cuda", "--port", 0)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    done = run("serve", "random:tiny", *flags, env={"LD_LIBRARY_PATH": path})
    assert done.returncode == 1
    assert "the NVIDIA driver is too old: it has CUDA 11.4, and this build needs 1" in done.stderr


@needs_gpu
def test_a_model_that_is_too_large_for_the_gpu_is_refused_with_figures():
    done = run("serve", "random:35B-A3B", "--backend", "cuda", "--memory-limit", "8G", "--port", 0)
    assert done.returncode == 1
    assert "does not fit the GPU's 8.0 GiB" in done.stderr and "--gpu-memory" in done.stderr


@needs_gpu
@pytest.mark.parametrize("model", ["random:tiny-moe", "random:35B-A3B:4"])
def test_a_restart_changes_no_bit(model, tmp_path):
    """Two servers hold one conversation, and one of them is restarted before every turn."""
    settings = {"logprobs": True, "temperature": 0.8, "seed": 1, "max_tokens": 24}
    with Server(model, tmp_path / "a") as steady, Server(model, tmp_path / "b") as restarted:
        assert "CUDA on the" in steady.log
        messages = [say("user", steady.filler(9000, 0))]
        for turn in range(3):
            want, got = (s.chat(messages, **settings) for s in (steady, restarted))
            assert scores(got) == scores(want)
            assert (got["timings"]["cache_n"] > 9000) == (turn > 0)
            messages += [want["choices"][0]["message"], say("user", steady.filler(700, turn))]
            restarted.restart()


@needs_gpu
@pytest.mark.parametrize(("writer", "reader"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_restores_on_the_other_back_end(writer, reader, tmp_path):
    """The reply is forced, or rounding would decide between tokens that are nearly tied."""
    flags = ("--allow-forced-output", "--quantize", "none", "--backend")
    with Server("random:tiny", tmp_path, *flags, writer) as server:
        messages = [say("user", server.filler(3000, 0))]
        settings = {"logprobs": True, "qwarm_force": {"text": server.filler(24, 1)}}
        want = server.chat(messages, **settings)
    with Server("random:tiny", tmp_path, *flags, reader) as server:
        got = server.chat(messages, **settings)
    assert got["timings"]["cache_n"] >= 3000
    assert len({logprob for _, logprob in scores(got)}) > 16
    for (token, logprob), (same_token, near) in zip(scores(got), scores(want), strict=True):
        assert token == same_token
        assert abs(logprob - near) < 0.03


@needs_gpu
def test_a_topk_list_and_the_whole_row_give_one_reply(tmp_path):
    """A penalty that could raise a logit, however slightly, makes each token fetch its row."""
    settings = {"logprobs": True, "top_logprobs": 5, "temperature": 1, "seed": 3, "max_tokens": 64}
    with Server("random:tiny-moe", tmp_path) as server:
        listed = server.chat("Hi", **settings)
        whole = server.chat("Hi", presence_penalty=-1e-12, **settings)
    for (token, logprob), (same_token, near) in zip(scores(listed), scores(whole), strict=True):
        assert token == same_token
        assert abs(logprob - near) < 1e-4
