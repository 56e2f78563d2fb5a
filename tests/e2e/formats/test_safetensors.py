"""Experts, FP8, MLX and packed integers in safetensors files: their values, and damaged ones."""

import json
import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from harness.models import (
    VARIANTS,
    Hybrid,
    Packed,
    fuse_experts,
    make_tensors,
    root_config,
    rounded,
    separate_experts,
    write_folder,
    write_hybrid,
)
from harness.packed_ints import SCHEMES, quantization_config, write_packed
from harness.quantized import is_offset_norm, mlx_name, write_fp8, write_mlx
from loading import assert_same, digests, outcomes, tensors_of

# 192 and 64 are no whole blocks of FP8, or groups of 128.
SMALL = Hybrid(heads=1, kv_heads=1, key_heads=1, value_heads=2, experts=3, active=2, expert_ffn=64)


def test_fused_and_separate_experts_are_the_same_model(tmp_path):
    tensors = make_tensors(SMALL)
    fused = write_hybrid(tmp_path / "fused", SMALL)
    flat = replace(SMALL, text_only=True, shards=3)
    apart = write_hybrid(tmp_path / "apart", flat, own=separate_experts(tensors))
    for name, got in tensors_of(fused).items():
        if "mlp" in name:
            assert_same(got, rounded(tensors[name], "BF16"), name)
    assert len(set(digests(fused, apart))) == 1


def by_expert(tensors):
    return {
        name: values.reshape(SMALL.experts, -1, values.shape[1]) if ".experts." in name else values
        for name, values in tensors.items()
    }


@pytest.mark.parametrize("fused", [False, True])
def test_fp8_keeps_its_values(fused, tmp_path):
    want = write_fp8(tmp_path, replace(SMALL, expert_ffn=192, shards=2), fused)
    got = (fuse_experts if fused else separate_experts)(by_expert(tensors_of(tmp_path)))
    assert len(want) > 30
    for name, values in want.items():
        assert_same(got[name], values, name)


def mlx_quantize(tensor, group, bits):
    return tuple(np.array(part) for part in mx.quantize(mx.array(tensor), group, bits))


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32"])
def test_mlx_keeps_its_values(dtype, tmp_path):
    folder = write_mlx(tmp_path, replace(SMALL, ffn=128, expert_ffn=128, dtype=dtype), mlx_quantize)
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    stored = mx.load(str(folder / "model.safetensors"))
    seen = set()
    for name, got in tensors_of(folder).items():
        module = mlx_name(name).removesuffix(".weight")
        if f"{module}.scales" in stored:
            group, bits = (settings.get(module, settings)[key] for key in ("group_size", "bits"))
            floats = [stored[f"{module}.{x}"].astype(mx.float32) for x in ("scales", "biases")]
            want = mx.dequantize(stored[f"{module}.weight"], *floats, group, bits)
            assert_same(got, np.array(want), name)
            seen.add((group, bits))
        elif is_offset_norm(name):
            assert_same(got, np.array(stored[mlx_name(name)].astype(mx.float32)), name)
    assert len(seen) == 18


MLX_FLOATS = ("mxfp4", "mxfp8", "nvfp4")


def write_mlx_floats(folder, mode):
    """Quantises every matrix with MLX, and returns what MLX decodes. In nvfp4 each expert has a
    scale of its own, as with mlx-lm's `global_scale`."""
    tensors, values = {}, {}
    for name, tensor in make_tensors(SMALL).items():
        module = mlx_name(name).removesuffix(".weight")
        if tensor.ndim == 1 or "conv" in name:
            tensors[mlx_name(name)] = tensor
            continue
        scaled = mode == "nvfp4" and tensor.ndim == 3
        matrices = mx.array(tensor.reshape(-1, *tensor.shape[-2:]))
        tops = [mx.abs(matrix).max() if scaled else None for matrix in matrices]
        parts = []
        for matrix, top in zip(matrices, tops, strict=True):
            pair = mx.quantize(matrix, mode=mode, global_scale=top)
            parts.append(
                (*pair, mx.dequantize(*pair, mode=mode, global_scale=top, dtype=mx.float32))
            )
        codes, scales, values[name] = (np.stack(part) for part in zip(*parts, strict=True))
        tensors[f"{module}.weight"] = Packed("U32", codes.reshape(*tensor.shape[:-1], -1))
        tensors[f"{module}.scales"] = Packed("U8", scales.reshape(*tensor.shape[:-1], -1))
        if scaled:
            tensors[f"{module}.global_scale"] = Packed("F32", np.array(mx.stack(tops)))
    write_folder(folder, SMALL, tensors, root_config(SMALL) | {"quantization": {"mode": mode}})
    return values


@pytest.mark.parametrize("mode", MLX_FLOATS)
def test_mlx_floats_keep_their_values(mode, tmp_path):
    want = write_mlx_floats(tmp_path, mode)
    got = tensors_of(tmp_path)
    assert len(want) > 40
    for name, values in want.items():
        # A product of three floats depends on their order.
        tolerance = 3e-7 if mode == "nvfp4" and ".experts." in name else 0
        np.testing.assert_allclose(
            got[name], values.reshape(got[name].shape), tolerance, equal_nan=False
        )


PACKED = replace(SMALL, layers=1, ffn=128, expert_ffn=128)


@pytest.mark.parametrize("name", SCHEMES)
def test_packed_integers_keep_their_values(name, tmp_path):
    want = write_packed(tmp_path, PACKED, SCHEMES[name])
    got = separate_experts(by_expert(tensors_of(tmp_path)))
    assert len(want) == 18
    # With F32 scales, scale * code + offset rounds twice.
    tolerance = 1e-6 if SCHEMES[name].scale_type == "F32" else 0
    for tensor, values in want.items():
        assert np.abs(got[tensor] - values).max() <= tolerance, tensor


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantised")
    write_fp8(root / "fp8", SMALL)
    write_mlx(root / "mlx", SMALL)
    for mode in MLX_FLOATS:
        write_mlx_floats(root / mode, mode)
    for name in ("gptq", "awq", "compressed_asymmetric"):
        write_packed(root / name.split("_")[0], PACKED, SCHEMES[name])
    return root


def header_of(data):
    size = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + size]), data[8 + size :]


def edit(ending, last=b"", rename=None, **fields):
    """Changes the first tensor with this ending: its last bytes, its name or its description."""

    def change(folder):
        path = folder / "model.safetensors"
        header, body = header_of(path.read_bytes())
        name = next(name for name in header if name.endswith(ending))
        end = header[name]["data_offsets"][1]
        header[rename or name] = header.pop(name) | fields
        text = json.dumps(header).encode()
        body = body[: end - len(last)] + last + body[end:]
        path.write_bytes(len(text).to_bytes(8, "little") + text + body)

    return change


def config(**settings):
    def change(folder):
        root = json.loads((folder / "config.json").read_text())
        for name, value in settings.items():
            (root if "quant" in name else root["text_config"])[name] = value
        (folder / "config.json").write_text(json.dumps(root))

    return change


def scheme(name, **changes):
    return config(quantization_config=quantization_config(SCHEMES[name]) | changes)


def changed(folder, copy, change):
    change(shutil.copytree(folder, copy))
    return copy


DAMAGE = [
    ("fp8", edit("o_proj.weight", b"\xff"), "o_proj.weight' holds NaN"),
    ("fp8", edit("o_proj.weight_scale_inv", b"\x80\x7f"), "o_proj.weight' holds NaN"),
    ("fp8", edit("o_proj.weight_scale_inv", rename="x"), "o_proj.weight_scale_inv' is missing"),
    ("fp8", edit("o_proj.weight_scale_inv", shape=[1]), "weight_scale_inv': has shape [1]"),
    ("fp8", edit("o_proj.weight", dtype="F8_E5M2"), "has type F8_E5M2"),
    ("fp8", edit("experts.2.up_proj.weight", rename="x"), "experts.2.up_proj.weight' is missing"),
    ("fp8", config(quantization_config={"quant_method": "hqq"}), "'quant_method' is 'hqq'"),
    (
        "fp8",
        config(quantization_config={"quant_method": "FP8", "weight_block_size": [1, 32]}),
        "'weight_block_size' must be [128, 128]",
    ),
    ("fp8", config(num_experts=None), "'num_experts' is missing"),
    ("fp8", config(num_experts=4), "mlp.gate.weight': has shape [3,128]"),
    ("fp8", config(mlp_only_layers=[0]), "'mlp_only_layers' must be empty"),
    ("mlx", config(quantization={"bits": 4, "mode": "mxfp6"}), "'mode' is 'mxfp6'"),
    ("mlx", config(quantization={"lm_head": {"mode": "nf4"}}), "'mode' is 'nf4'"),
    ("mxfp4", edit("lm_head.scales", b"\xff"), "lm_head.weight' holds NaN"),
    ("mxfp8", edit("lm_head.scales", b"\xff"), "lm_head.weight' holds NaN"),
    ("mxfp8", edit("lm_head.weight", b"\x7f"), "lm_head.weight' holds NaN"),
    ("nvfp4", edit("lm_head.scales", b"\xff"), "lm_head.weight' holds NaN"),
    ("nvfp4", edit("up_proj.global_scale", b"\x80\x7f"), "global_scale': holds NaN"),
    ("nvfp4", edit("up_proj.global_scale", shape=[1]), "global_scale': has shape [1]"),
    ("mxfp4", edit("lm_head.scales", shape=[1040, 2]), "has a byte per 64 columns of 4 bits"),
    ("mlx", edit("lm_head.scales", b"\xc0\x7f"), "lm_head.weight' holds NaN"),
    ("mlx", edit("lm_head.biases", b"\x80\xff"), "lm_head.weight' holds NaN"),
    ("mlx", edit("lm_head.biases", rename="x"), "lm_head.biases' is missing"),
    ("mlx", edit("lm_head.biases", dtype="F16"), "has type F16, and its scales have BF16"),
    ("mlx", edit("lm_head.weight", shape=[520, 28]), "has 28 words for 128 columns"),
    ("mlx", edit("lm_head.weight", shape=[520, 16]), "offsets that do not span"),
    ("mlx", edit("lm_head.scales", shape=[520, 8]), "has 8 scales for 128 columns"),
    ("mlx", edit("lm_head.scales", shape=[]), "has 0 scales for 128 columns"),
    ("mlx", edit("lm_head.scales", data_offsets=[0, 64]), "overlap"),
    ("mlx", config(moe_intermediate_size=128), "switch_mlp.gate_proj.weight': has shape [3,64,"),
    ("mlx", lambda folder: (folder / "hadamard_packing.json").touch(), "Hadamard rotation"),
    ("gptq", scheme("gptq", desc_act=True), "activation order"),
    ("gptq", scheme("gptq", bits=3), "'bits' is 3; qwarm reads 4 and 8"),
    ("gptq", scheme("gptq", checkpoint_format="marlin"), "'checkpoint_format' is 'marlin'"),
    ("gptq", scheme("gptq", checkpoint_format="gptq_v2"), "asymmetric zero points"),
    ("gptq", scheme("auto_round", rotation_config={"block_size": 32}), "with a rotation"),
    ("gptq", scheme("awq"), "qweight': has shape"),
    ("gptq", config(quantization_config=None), "config.json does not describe"),
    ("gptq", edit("out_proj.g_idx", bytes(4)), "g_idx': groups in activation order"),
    ("gptq", edit("lm_head.scales", b"\x00\x7c"), "lm_head.weight' holds NaN or infinity"),
    ("gptq", edit("lm_head.scales", shape=[8, 65]), "a group must be a multiple of 32"),
    ("gptq", edit("lm_head.scales", shape=[520]), "has 0 scales"),
    ("gptq", edit("lm_head.qweight", shape=[8, 1040]), "has 8 words for 128 columns"),
    ("awq", scheme("awq", version="gemv"), "'version' is 'gemv'"),
    ("awq", edit("lm_head.qzeros", rename="x"), "lm_head.qzeros' is missing"),
    ("compressed", scheme("compressed", format="nvfp4-pack-quantized"), "'format' is 'nvfp4"),
    ("compressed", scheme("compressed", transform_config={"a": 1}), "'transform_config'"),
    ("compressed", edit("lm_head.weight_zero_point", rename="x"), "zero_point' is missing"),
]


def test_damage_is_named(folders, tmp_path):
    paths = [changed(folders / d[0], tmp_path / str(i), d[1]) for i, d in enumerate(DAMAGE)]
    for line, (_, _, cause) in zip(outcomes(*paths), DAMAGE, strict=True):
        assert line.startswith("error ") and cause in line


def test_the_digest_covers_codes_scales_and_offsets(folders, tmp_path):
    changes = [("mlx", f"lm_head.{part}") for part in ("weight", "scales", "biases")]
    changes += [("fp8", f"experts.2.up_proj.{part}") for part in ("weight", "weight_scale_inv")]
    paths = [changed(folders / kind, tmp_path / name, edit(name, b"\1")) for kind, name in changes]
    assert len(set(digests(folders / "mlx", folders / "fp8", *paths))) == 7


def test_an_index_left_over_from_the_original_model_is_ignored(folders, tmp_path):
    folder = write_mlx(tmp_path, replace(SMALL, shards=2))
    index = {"weight_map": {"lm_head.weight": "model.safetensors-00001-of-00014.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert len(set(digests(folder, folders / "mlx"))) == 1


def test_shards_may_be_in_subfolders_but_not_outside(folders, tmp_path):
    def with_second_shard_at(name, path):
        folder = write_mlx(tmp_path / name / "model", replace(SMALL, shards=2))
        second = "model-00002-of-00002.safetensors"
        (folder / "more").mkdir()
        (folder / second).rename(folder / path)
        index = folder / "model.safetensors.index.json"
        shards = json.loads(index.read_text().replace(second, path))["weight_map"]
        shards["vision_tower.norm.weight"] = "optiq/not-downloaded.safetensors"
        index.write_text(json.dumps({"weight_map": shards}))
        return folder

    assert len(set(digests(with_second_shard_at("in", "more/2.safetensors"), folders / "mlx"))) == 1
    outside = {"up": "../2", "down_up": "more/../../2", "absolute": str(tmp_path / "2")}
    for line in outcomes(*(with_second_shard_at(*case) for case in outside.items())):
        assert "names no file inside its folder" in line


def test_the_digests_that_released_stores_hold_stay_the_same(tmp_path):
    released = {
        VARIANTS["released"]: "b011e1cb7cfbaec8d091fab623348235",
        VARIANTS["text_only"]: "079e09976a6ea9e9fd7c84344a2bf8e7",
        Hybrid(dtype="F32"): "b4b6798967b5e56c623749357bd99878",
    }
    folders = [write_hybrid(tmp_path / model.dtype, model) for model in released]
    assert digests(*folders) == [f"digest {digest}" for digest in released.values()]
