"""An MTP layer that mlx-vlm has split off into a folder of its own."""

import json
from dataclasses import replace

import numpy as np
import pytest

from harness import mtp, qwen4
from harness.models import Packed, make_tensors, root_config, write_safetensors
from harness.quantized import to_affine
from harness.qwen4 import SMALL
from harness.server import Server, await_true, run


def assert_same_guesses(model, layer, whole):
    want = mtp.guess_logits(whole, 9)
    assert np.isfinite(want).all() and (mtp.guess_logits(model, 9, "cpu", layer) == want).all()


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return qwen4.write(tmp_path_factory.mktemp("bare"), SMALL)


def test_a_split_layer_gives_the_bits_of_one_among_the_weights(bare, tmp_path):
    whole = qwen4.write(tmp_path / "whole", SMALL, mtp=True)
    layer = qwen4.write_split_mtp(tmp_path / "layer", SMALL)
    assert_same_guesses(bare, layer, whole)
    prefixed = {f"language_model.{k}": v for k, v in qwen4.mtp_tensors(SMALL).items()}
    assert_same_guesses(bare, qwen4.write_split_mtp(layer, SMALL, prefixed), whole)


def test_a_quantised_layer_replaces_the_models_own(tmp_path):
    tensors = {}
    for name, tensor in qwen4.mtp_tensors(SMALL).items():
        if tensor.ndim == 1 or name.endswith("mlp.gate.weight"):
            tensors[name] = tensor
            continue
        module = name.removesuffix(".weight").replace(".experts.", ".switch_mlp.")
        words, tensors[f"{module}.scales"], tensors[f"{module}.biases"] = to_affine(tensor, 64, 4)
        tensors[f"{module}.weight"] = Packed("U32", words)
    whole = qwen4.write(tmp_path / "whole", SMALL)
    write_safetensors(whole / "mtp.safetensors", tensors, "F32")
    unquantised = qwen4.write(tmp_path / "model", SMALL, mtp=True)
    layer = qwen4.write_split_mtp(tmp_path / "layer", SMALL, tensors)
    assert_same_guesses(unquantised, layer, whole)


def test_qwen4s_norms_are_unshifted_beside_a_model_with_shifted_ones(tmp_path):
    """Even with values that look shifted."""
    tensors = qwen4.mtp_tensors(qwen4.SHORT)
    tensors["mtp.pre_fc_norm_embedding.weight"] = np.full(qwen4.SHORT.base.hidden, 0.5, "f4")
    layer = qwen4.write_split_mtp(tmp_path / "layer", qwen4.SHORT, tensors)
    logits = []
    for dialect in ("mlx-vlm", "shifted"):
        qwen4.write_mlx(tmp_path / dialect, dialect)
        logits.append(mtp.guess_logits(tmp_path / dialect, 9, "cpu", layer))
    np.testing.assert_allclose(*logits, atol=0.02, equal_nan=False)


def test_qwen3_5s_norms_are_shifted(tmp_path):
    m = SMALL.base
    main, tensors = make_tensors(m), mtp.mtp_tensors(m)
    shifted = {k: v + np.float32("norm" in k) for k, v in tensors.items()}
    layer = mtp.write_split(tmp_path / "layer", "qwen3_5_mtp", root_config(m), shifted)
    whole, model = mtp.write(tmp_path / "a", m, main, tensors), mtp.write(tmp_path, m, main, {})
    assert_same_guesses(model, layer, whole)


def test_it_drafts_for_the_first_model_and_comes_back_after_an_unload(bare, tmp_path):
    layer = qwen4.write_split_mtp(tmp_path / "layer", SMALL)
    flags = "random:tiny", "--draft-model", layer, "--draft-tokens", 2, "--idle-unload", 0.05
    with Server(bare, tmp_path / "cache", *flags) as server:
        await_true(lambda: f"unloaded {bare}" in server.log)
        body = {"prompt": [1, 2, 3], "max_tokens": 4, "ignore_eos": True, "temperature": 0}
        assert server.post("/v1/completions", body)["timings"]["draft_n"] > 0


def test_what_does_not_fit_is_refused_by_name(bare, tmp_path):
    layer = qwen4.write_split_mtp(tmp_path / "layer", SMALL)
    wider = replace(SMALL, base=replace(SMALL.base, hidden=128))
    older = mtp.write_split(tmp_path / "older", "qwen3_5_mtp", {}, mtp.mtp_tensors(SMALL.base))
    cut = qwen4.write_split_mtp(tmp_path / "cut", SMALL)
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-1])
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "eagle3"}))
    for model, draft_model, message in [
        (bare, qwen4.write_split_mtp(tmp_path / "wider", wider), "does not fit the model"),
        (bare, older, "'mtp.fc_embedding.weight' is missing"),
        (bare, cut, "the file is cut short"),
        (bare, tmp_path, "'model_type' is 'eagle3'"),
        (bare, layer / "model.safetensors", "is not a folder"),
        (bare, tmp_path / "absent", "--draft-model: '"),
        ("random:tiny", layer, "needs a model in safetensors"),
        (layer, layer, "this is only an MTP layer"),
    ]:
        done = run("serve", model, "--draft-model", draft_model, "--port", 0)
        assert done.returncode == 1 and message in done.stderr
    done = run("serve", bare, "--draft-model", layer, "--draft", "none", "--port", 0)
    assert done.returncode == 1 and "needs --draft auto or mtp" in done.stderr
