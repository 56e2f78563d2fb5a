"""Log-probabilities against those of transformers, in tests/data/golden."""

import json

import numpy as np
import pytest

from agent import cached, message_of, user
from harness.models import VARIANTS, write_hybrid
from harness.server import ROOT, Server, run


def golden(name):
    return json.loads((ROOT / "tests" / "data" / "golden" / f"{name}.json").read_text())


def errors(server, want, ids=None):
    """For each token, and for the likeliest one in its place."""
    body = {"prompt": ids or want["ids"], "echo": True, "logprobs": 1, "max_tokens": 0}
    got = server.post("/v1/completions", body)["choices"][0]["logprobs"]
    best = [max(top.values()) for top in got["top_logprobs"][1:]]
    return np.abs(np.array([got["token_logprobs"][1:], best]) - [want["logprobs"], want["best"]])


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
def test_real_qwen_answers_and_resumes(tmp_path):
    pulled = run("pull", "Qwen/Qwen3.5-0.8B")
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
