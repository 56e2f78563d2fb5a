"""YaRN from a file's settings and from --rope-scaling, against transformers."""

import pytest

from agent import cached, logprobs, user
from harness.formats import DENSE, FORMATS, YARN, rope_folder
from harness.gguf_files import hybrid_gguf, llama_gguf
from harness.scores import errors, golden
from harness.server import Server, run


def assert_matches(name, model, cache, *flags):
    with Server(model, cache, "--quantize", "none", *flags) as server:
        assert "a context of 256 tokens" in server.log
        assert errors(server, golden(name)).max() < 0.02


@pytest.mark.parametrize(("name", "backend"), [("yarn", "cpu"), ("tuned_yarn", "reference")])
def test_a_folders_own_setting(name, backend, tmp_path):
    assert_matches(name, FORMATS[name][1](tmp_path / "model"), tmp_path, "--backend", backend)


def test_a_gguf_files_own_setting(tmp_path):
    file = hybrid_gguf(DENSE)
    settings = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    settings |= {"yarn_beta_fast": 4.0, "yarn_beta_slow": 0.5, "yarn_attn_factor": 1.3}
    settings |= {"yarn_truncate": False}
    file.set(**{f"rope__scaling__{key}": value for key, value in settings.items()})
    assert_matches("tuned_yarn", file.write(tmp_path / "model.gguf"), tmp_path)


@pytest.mark.parametrize("own", [{}, YARN | {"factor": 2.0}], ids=["plain", "scaled"])
def test_the_flag_replaces_a_files_setting(own, tmp_path):
    model = rope_folder(tmp_path / "model", own)
    assert_matches("yarn", model, tmp_path, "--rope-scaling", "yarn:4")


def test_checkpoints_are_shared_only_under_the_same_scaling(tmp_path):
    def answer(model, *flags):
        with Server(model, tmp_path / "cache", *flags) as server:
            reply = server.chat([user(server.filler(20, 1))], logprobs=True, max_tokens=4)
            return cached(reply) > 0, logprobs(reply)

    plain, scaled = rope_folder(tmp_path / "plain", {}), rope_folder(tmp_path / "scaled", YARN)
    warm, without = answer(plain)
    assert not warm
    warm, with_yarn = answer(scaled)
    assert not warm and with_yarn != without
    assert answer(scaled, "--rope-scaling", "none") == (True, without)
    assert answer(plain, "--rope-scaling", "YaRN:4.0") == (True, with_yarn)
    assert not answer(plain, "--rope-scaling", "yarn:2")[0]


def test_the_flag_outlasts_an_idle_unload(tmp_path):
    model = rope_folder(tmp_path / "model", {})
    flags = "--quantize", "none", "--rope-scaling", "yarn:4", "--idle-unload", 0.05
    with Server(model, tmp_path, *flags) as server:
        server.await_log("unloaded")
        assert errors(server, golden("yarn")).max() < 0.02


def test_wrong_values_are_named(tmp_path):
    for value in ("yarn", "yarn:", "yarn:0.5", "yarn:nan", "yarn:4x", "linear:2"):
        done = run("serve", "random:tiny", "--port", 0, "--rope-scaling", value)
        assert done.returncode != 0 and f"such as yarn:4; not '{value}'" in done.stderr
    llama = llama_gguf().write(tmp_path / "llama.gguf")
    assert (
        "needs a Qwen model" in run("serve", llama, "--port", 0, "--rope-scaling", "yarn:2").stderr
    )
