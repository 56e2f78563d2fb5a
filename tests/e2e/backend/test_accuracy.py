"""Log-probabilities against those of transformers, mlx-lm and llama.cpp, in tests/data/golden."""

import pytest

from agent import cached, logprobs, message_of, user
from harness.formats import FORMATS
from harness.gguf_files import hybrid_gguf
from harness.models import VARIANTS, write_hybrid
from harness.scores import errors, golden
from harness.server import Server, run


@pytest.mark.parametrize("name", VARIANTS)
def test_hybrids_match_transformers_past_2000_tokens(name, tmp_path):
    want = golden(name)
    folder = write_hybrid(tmp_path / "model", VARIANTS[name])
    with Server(folder, tmp_path / "cache", "--quantize", "none") as server:
        worst = errors(server, want).max()
        print(f"{name}: largest error {worst:.4f}")
        assert worst < 0.02
        # The test can fail: the last tokens still depend on the first ones.
        other_start = want["ids"][::-1][:300] + want["ids"][300:]
        assert errors(server, want, other_start)[:, 2000:].max() > 0.2


# With integer weights, the CPU back end and llama.cpp each round their activations to 8 bits, and
# these models magnify that. The reference back end does not round, so it tests MLX files closely.
@pytest.mark.parametrize(
    ("name", "backend", "worst", "mean"),
    [
        *((name, "cpu", 0.01, 0.001) for name in ("moe", "fp8", "fp8_moe")),
        *((name, "cpu", 0.01, 0.001) for name in ("gguf", "gguf_moe", "gguf_llama")),
        *((name, "reference", 0.01, 0.001) for name in ("mlx", "mlx_moe")),
        ("mlx", "cpu", 2, 0.3),
        ("gguf_mixed", "cpu", 0.6, 0.15),
    ],
)
@pytest.mark.heavy
def test_each_kind_of_file_matches_another_program(name, backend, worst, mean, tmp_path):
    program, write = FORMATS[name]
    flags = ("--quantize", "none", "--backend", backend)
    with Server(write(tmp_path / "model"), tmp_path / "cache", *flags) as server:
        error = errors(server, golden(name))
        print(f"{name}, {backend}, {program}: largest {error.max():.4f}, mean {error.mean():.4f}")
        assert error.max() < worst
        assert error.mean() < mean


def test_gguf_matches_transformers_on_the_same_weights(tmp_path):
    """It has two value heads to a key head, which GGUF keeps in another order."""
    want = {key: values[: 200 + (key == "ids")] for key, values in golden("released").items()}
    path = hybrid_gguf(VARIANTS["released"]).write(tmp_path / "model.gguf")
    with Server(path, tmp_path / "cache", "--quantize", "none") as server:
        worst = errors(server, want).max()
        print(f"GGUF against transformers: largest error {worst:.4f}")
        assert worst < 0.02


@pytest.mark.parametrize("name", ["gguf_mixed", "mlx_moe"])
def test_a_restart_restores_a_quantised_model_exactly(name, tmp_path):
    with Server(FORMATS[name][1](tmp_path / "model"), tmp_path / "cache") as server:
        messages = [user(server.filler(100, 1))]
        first = server.chat(messages, logprobs=True)
        server.restart()
        again = server.chat(messages, logprobs=True)
        assert cached(again) >= 100
        assert logprobs(again) == logprobs(first)


def test_the_reference_back_end_matches_transformers(hybrid, tmp_path):
    want = {key: values[: 60 + (key == "ids")] for key, values in golden("released").items()}
    with Server(hybrid, tmp_path, "--quantize", "none", "--backend", "reference") as server:
        assert errors(server, want).max() < 0.02


@pytest.mark.parametrize(
    ("bits", "worst", "mean"), [("none", 0.05, 0.003), (8, 1, 0.05), (4, 9, 0.4)]
)
@pytest.mark.heavy
def test_smollm2_matches_transformers(bits, worst, mean, smollm, tmp_path):
    with Server(smollm, tmp_path, "--quantize", bits) as server:
        error = errors(server, golden("smollm2"))
        print(f"--quantize {bits}: largest error {error.max():.4f}, mean {error.mean():.4f}")
        assert error.max() < worst
        assert error.mean() < mean


@pytest.mark.heavy
def test_real_qwen_answers_and_resumes(tmp_path, online):
    pulled = run("pull", "Qwen/Qwen3.5-0.8B", env=online)
    if pulled.returncode != 0:
        pytest.skip(pulled.stderr.strip())
    with Server("Qwen/Qwen3.5-0.8B", tmp_path) as server:
        messages = [user(server.filler(600, 1) + "\n\nIgnore that. What is the capital of France?")]
        first = server.chat(messages, max_tokens=24)
        assert "Paris" in message_of(first)["content"]
        server.restart()
        again = server.chat(messages, max_tokens=24)
        assert message_of(again) == message_of(first)
        assert cached(again) > 600
        assert "chat template" not in server.log
