"""What test_gguf.py leaves open of GGUF's low-bit types: those that are newer than the gguf
package, scales for whole matrices, and extreme scales."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from harness.gguf_files import hybrid_gguf, random_blocks
from harness.models import MOE
from harness.quantized import FP8_LEVELS
from loading import assert_same, digests, outcomes, tensors_of

MODEL = replace(MOE, layers=1, key_heads=1, value_heads=2, experts=3, tied=True)
UP, OUR_UP = "blk.0.ffn_up_exps.weight", "layers.0.mlp.experts.up_proj.weight"
SHAPE = (MODEL.experts, MODEL.expert_ffn, MODEL.hidden)
Q1_0, Q2_0, F8_E4M3 = 41, 42, 43
SIZES = {Q1_0: (128, 18), Q2_0: (64, 18), F8_E4M3: (1, 1)}


def write(path, blocks, kind, **more):
    file = hybrid_gguf(MODEL)
    file.tensors[UP], file.types[UP] = blocks.reshape(*SHAPE[:2], -1), kind
    for ending, values in more.items():
        file.tensors[UP.replace("weight", ending)] = np.array(values, "f4")
    return file.write(path)


def newer_blocks(kind):
    """Random blocks, and their values by the type's definition."""
    cols, size = SIZES[kind]
    rng = np.random.RandomState(kind)
    blocks = rng.randint(0, 256, (np.prod(SHAPE) // cols, size), "u1")
    if kind == F8_E4M3:
        blocks[blocks % 128 == 127] = 0
        return blocks, FP8_LEVELS[blocks % 128] * np.where(blocks < 128, 1, -1).astype("f4")
    scales = rng.normal(0, 0.01, (len(blocks), 1)).astype("<f2")
    blocks[:, :2] = scales.view("u1")
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype("f4")
    return blocks, scales * (2 * bits - 1 if kind == Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2] - 1)


@pytest.mark.parametrize("kind", SIZES)
def test_the_newest_types_keep_their_values(kind, tmp_path, monkeypatch):
    blocks, want = newer_blocks(kind)
    if hasattr(Type, "F8_E4M3"):  # llama.cpp's own copy of the package decodes all three.
        assert_same(gguf.dequantize(blocks, Type(kind)), want, kind)
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, kind, SIZES[kind])
    assert_same(tensors_of(write(tmp_path / "plain", blocks, kind))[OUR_UP], want, kind)
    if kind == F8_E4M3:
        got = tensors_of(write(tmp_path / "scaled", blocks, kind, scale=[0.3, 1, 7]))[OUR_UP]
        assert_same(got, want.reshape(3, -1) * np.array([[0.3], [1], [7]], "f4"), kind)


def test_nvfp4_takes_a_scale_per_expert_and_ignores_those_of_activations(tmp_path):
    blocks = random_blocks(SHAPE, Type.NVFP4, 1)
    scales = np.array([0.3, 1, 7], "f4")
    path = write(tmp_path / "scaled", blocks, Type.NVFP4, scale=scales, input_scale=[2, 2, 2])
    want = gguf.dequantize(blocks, Type.NVFP4) * scales[:, None, None]
    # A product of three floats depends on their order.
    np.testing.assert_allclose(tensors_of(path)[OUR_UP].reshape(SHAPE), want, 2e-7, equal_nan=False)
    assert len(set(digests(path, write(tmp_path / "plain", blocks, Type.NVFP4)))) == 2
    (line,) = outcomes(write(tmp_path / "short", blocks, Type.NVFP4, scale=[1]))
    assert "ffn_up_exps.scale': has shape [1]" in line


@pytest.mark.parametrize(("kind", "usable"), [(Type.MXFP4, 253), (Type.NVFP4, 255)])
def test_every_finite_scale_of_fp4_is_exact_and_others_are_refused(kind, usable, tmp_path):
    blocks = random_blocks(SHAPE, kind, 1).reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    blocks[:, 0] = np.arange(len(blocks)) % usable
    got = tensors_of(write(tmp_path / "good", blocks, kind))[OUR_UP]
    assert_same(got, gguf.dequantize(blocks, kind), kind)
    blocks[-1, 0] = usable
    assert "up_proj.weight' holds NaN" in outcomes(write(tmp_path / "bad", blocks, kind))[0]
