"""Qwen4 in each kind of file, and the n-gram table that stays in it."""

import json
import os

import gguf
import numpy as np
import pytest

from agent import cached, user
from harness import qwen4
from harness.converted import fingerprint
from harness.gguf_files import random_blocks
from harness.models import Packed
from harness.mtp import compare_guesses
from harness.qwen4 import SHORT, STEM, TABLE
from harness.scores import golden, prompt_logprobs
from harness.server import Server, run

EXACTLY = ("--quantize", "none", "--backend", "reference")
FIRST_SHARD = STEM + "ngram_embedding.shard_0.weight"


def check_same_model(path, values, tmp_path):
    """Against Hugging Face's layout of the same values, which test_qwen4.py checks."""
    scores = []
    for model in (path, qwen4.write(tmp_path / "plain", SHORT, qwen4.as_released(values))):
        with Server(model, tmp_path / "cache", *EXACTLY) as server:
            scores.append(prompt_logprobs(server, qwen4.prompt_ids(45)))
    np.testing.assert_allclose(*scores, atol=0.01, equal_nan=False)


@pytest.mark.parametrize("dialect", qwen4.MLX_DIALECTS)
def test_each_mlx_dialect(dialect, tmp_path):
    check_same_model(tmp_path / "mlx", qwen4.write_mlx(tmp_path / "mlx", dialect), tmp_path)


def test_an_fp8_table(tmp_path):
    check_same_model(tmp_path / "fp8", qwen4.write_fp8_table(tmp_path / "fp8"), tmp_path)


def test_a_table_in_one_tensor_without_its_constants(tmp_path):
    values = qwen4.tensors_of(SHORT)
    tensors = {k: v for k, v in qwen4.as_released(values).items() if STEM not in k}
    folder = qwen4.write(tmp_path / "model", SHORT, tensors | {TABLE: values[TABLE]})
    check_same_model(folder, values, tmp_path)


def test_the_files_constants_overrule_the_config(tmp_path):
    folder = qwen4.write(tmp_path / "model", SHORT, seed=99, ngram_vocab_size_base=50)
    check_same_model(folder, qwen4.tensors_of(SHORT), tmp_path)


@pytest.mark.parametrize("fused", [(), qwen4.GGUF_FUSED])
def test_gguf_matches_transformers(fused, tmp_path):
    file = qwen4.as_gguf(SHORT)
    file.fuse(*fused)
    if fused:  # As the converter writes them beside a recent transformers.
        file.set(attention__compress_ratios=[0] * 9)
    path = file.write(tmp_path / "model.gguf", tensors_per_part=0 if fused else 70)
    assert not fused or fingerprint(path) == golden("qwen4_converter")
    with Server(path, tmp_path / "cache", "--quantize", "none") as server:
        assert qwen4.errors_of(server, "short").max() < 0.02
    compare_guesses(path, qwen4.GUESS_LENGTHS, golden("qwen4")["guesses"])


@pytest.mark.parametrize("kind", qwen4.TABLE_TYPES, ids=lambda kind: kind.name)
def test_a_quantised_gguf_table(kind, tmp_path):
    file, values, name = qwen4.as_gguf(SHORT), qwen4.tensors_of(SHORT), qwen4.gguf_name_of(TABLE)
    if kind.name == "IQ4_NL":
        file.tensors[name] = random_blocks(values[TABLE].shape, kind, 1)
    else:
        file.tensors[name] = gguf.quantize(values[TABLE], kind)
    file.types[name] = kind
    values[TABLE] = gguf.dequantize(file.tensors[name], kind)
    check_same_model(file.write(tmp_path / "model.gguf"), values, tmp_path)


def overwrite_table(path):
    """Flips the lowest bit of one value, in place."""
    tensor = next(t for t in gguf.GGUFReader(path).tensors if t.name.startswith("per_layer"))
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, tensor.data_offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), tensor.data_offset)


def test_the_table_is_hashed_once_and_a_changed_one_shares_no_checkpoint(tmp_path):
    path = qwen4.as_gguf(SHORT).write(tmp_path / "model.gguf")
    messages = [user("one two three " * 30)]

    def start():
        with Server(path, tmp_path / "cache", env={"XDG_CACHE_HOME": str(tmp_path)}) as server:
            return cached(server.chat(messages)) > 0, "hashing the n-gram table" in server.log

    assert [start(), start()] == [(False, True), (True, False)]
    os.utime(path)
    assert start() == (True, True)
    overwrite_table(path)
    assert start() == (False, True)


def test_a_table_that_changes_under_a_server_fails_requests_and_a_deleted_one_does_not(tmp_path):
    path = qwen4.as_gguf(SHORT).write(tmp_path / "model.gguf")
    body = {"messages": [user("hello")], "max_tokens": 2}
    with Server(path, tmp_path / "cache") as server:
        os.link(path, tmp_path / "other name")
        path.unlink()
        assert server.request("POST", "/v1/chat/completions", body)[0] == 200
        overwrite_table(tmp_path / "other name")
        for _ in range(2):
            status, answer = server.request("POST", "/v1/chat/completions", body)[:2]
            assert status == 500 and "has changed; restart qwarm" in json.dumps(answer)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"indexer_n_heads": 8}, {}, "'indexer_n_heads' is 8"),
        ({"indexer_head_dim": None}, {}, "'indexer_head_dim' is missing"),
        ({"indexer_budget": 2}, {}, "the indexer's budget is 2"),
        ({"hc_count": 2}, {}, "'hc_count' is 2"),
        ({"output_gate_type": "tanh"}, {}, "'output_gate_type' 'tanh'"),
        ({"ple_layer_ids": [2, 3]}, {}, "must list one layer"),
        ({"ple_layer_ids": [0]}, {}, "counted from 1"),
        ({"ple_layer_ids": [4]}, {}, "must belong to a DeltaNet layer"),
        ({"eos_token_id": None}, {}, "'eos_token_id'"),
        ({}, {FIRST_SHARD: None}, "shard_0.weight' is missing"),
        ({}, {FIRST_SHARD.replace("_0", "_9"): None}, "in 9 shards, and its heads do not fit"),
        ({}, {FIRST_SHARD: np.ones((4, 32), "f4")}, "has shape [4,32]"),
        ({}, {STEM + "layer_multipliers": np.ones(3, "f4")}, "must be I64"),
        ({}, {STEM + "ngram_heads_vocab_sizes": Packed("I64", np.zeros(16, "<i8"))}, "do not fit"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(settings, tensors, message, tmp_path):
    changed = qwen4.as_released(qwen4.tensors_of(SHORT)) | tensors
    kept = {name: tensor for name, tensor in changed.items() if tensor is not None}
    done = run("serve", qwen4.write(tmp_path / "model", SHORT, kept, **settings), "--port", 0)
    assert done.returncode == 1 and message in done.stderr
