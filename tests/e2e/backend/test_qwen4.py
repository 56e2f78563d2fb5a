"""Qwen4's maths against transformers, and its state across restores and drafts."""

import numpy as np
import pytest

from agent import cached, logprobs, user
from harness import qwen4
from harness.formats import YARN
from harness.mtp import compare_guesses
from harness.qwen4 import SHORT
from harness.scores import golden
from harness.server import Server
from harness.vision import case_errors

EXACTLY = ("--quantize", "none")


@pytest.mark.parametrize(
    ("name", "backend"),
    [("short", "cpu"), ("short", "reference"), ("moe", "cpu"), ("dense", "cpu")],
)
def test_each_model_type_matches_transformers(name, backend, tmp_path):
    folder = qwen4.write(tmp_path / "model", qwen4.MODELS[name])
    with Server(folder, tmp_path / "cache", *EXACTLY, "--backend", backend) as server:
        assert qwen4.errors_of(server, name).max() < 0.02


@pytest.mark.heavy
def test_prefill_and_decode_match_transformers_past_4000_tokens(tmp_path):
    folder = qwen4.write(tmp_path / "model", qwen4.MODELS["long"])
    with Server(folder, tmp_path / "cache", *EXACTLY) as server:
        qwen4.check_long(server)


def test_yarn_reaches_the_indexer(tmp_path):
    rope = qwen4.config_of(SHORT)["text_config"]["rope_parameters"] | YARN
    folder = qwen4.write(tmp_path / "model", SHORT, rope_parameters=rope)
    with Server(folder, tmp_path / "cache", *EXACTLY) as server:
        assert qwen4.errors_of(server, "yarn").max() < 0.02


def zeroed(part):
    tensors = qwen4.tensors_of(SHORT)
    return qwen4.as_released({k: v * np.float32(part not in k) for k, v in tensors.items()})


@pytest.mark.parametrize(
    "change",
    [
        {"indexer_budget": 2048},
        {"output_gate_type": "silu"},
        {"ple_layer_ids": []},
        {"eos_token_id": 519},
        *("ple.conv1d", "ple.key_proj", "block_inject", "input_mix_weight_up", "index_qk_proj"),
    ],
    ids=str,
)
def test_the_comparison_fails_without_any_one_part(change, tmp_path):
    if isinstance(change, str):
        folder = qwen4.write(tmp_path / "model", SHORT, zeroed(change))
    else:
        folder = qwen4.write(tmp_path / "model", SHORT, **change)
    with Server(folder, tmp_path / "cache", *EXACTLY) as server:
        assert qwen4.errors_of(server, "short").max() > 0.2


def test_guesses_match_a_layer_made_of_transformers_parts(tmp_path):
    folder = qwen4.write(tmp_path / "model", SHORT, mtp=True)
    compare_guesses(folder, qwen4.GUESS_LENGTHS, golden("qwen4")["guesses"])


def test_a_reply_after_images_matches_transformers(tmp_path):
    folder = qwen4.write_seeing(tmp_path / "model")
    with Server(folder, tmp_path / "cache", *EXACTLY, "--allow-forced-output") as server:
        assert case_errors(server, "as it is", golden("qwen4")["images"]).max() < 0.05


@pytest.mark.parametrize("extra", range(4))
def test_a_restart_is_exact_wherever_it_cuts_a_block(extra, tmp_path):
    with Server("random:tiny-qwen4", tmp_path) as server:
        messages = [user(server.filler(200, 1) + "\x01" * extra)]
        first = server.chat(messages, logprobs=True)
        server.restart()
        again = server.chat(messages, logprobs=True)
        assert cached(again) >= 200
        assert logprobs(again) == logprobs(first)


def test_drafts_change_no_bit(tmp_path):
    replies = []
    for flags in (("--draft", "none"), ("--draft", "mtp", "--draft-tokens", 3)):
        with Server("random:tiny-qwen4", tmp_path / flags[1], *flags) as server:
            answer = server.chat([user(server.filler(90, 1))], logprobs=True, max_tokens=40)
            assert (answer["timings"].get("draft_n", 0) > 0) == (flags[1] == "mtp")
            replies.append(logprobs(answer))
    assert replies[0] == replies[1]
