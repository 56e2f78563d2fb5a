"""The seeded models as GPTQ, AWQ, AutoRound and compressed-tensors files.
tests/reference/check_packed_ints.py decodes the same files with those packages."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.models import (
    Floats,
    Hybrid,
    Packed,
    Tensors,
    make_tensors,
    rounded,
    separate_experts,
    write_hybrid,
)

Ints = NDArray[np.int64]


class Scheme(NamedTuple):
    packing: str  # "gptq", "gptq_v2", "awq" or "compressed-tensors".
    bits: int = 4
    group: int = 128  # 0 for one group a row.
    symmetric: bool = False
    scale_type: str = "F16"
    auto_round_format: str = ""


SCHEMES = {
    "gptq": Scheme("gptq", symmetric=True),
    "gptq_32": Scheme("gptq", group=32, symmetric=True),
    "gptq_asymmetric": Scheme("gptq", group=64),
    "gptq_8_bits": Scheme("gptq", bits=8, group=0, symmetric=True),
    "gptq_v2": Scheme("gptq_v2"),
    "awq": Scheme("awq"),
    "awq_32": Scheme("awq", group=32, scale_type="BF16"),
    "auto_round": Scheme("gptq", symmetric=True, auto_round_format="auto_round:auto_gptq"),
    "auto_round_v2": Scheme("gptq_v2", auto_round_format="auto_round:gptqmodel"),
    "auto_round_awq": Scheme("awq", symmetric=True, auto_round_format="auto_round:auto_awq"),
    "compressed": Scheme("compressed-tensors", group=32, symmetric=True, scale_type="BF16"),
    "compressed_asymmetric": Scheme("compressed-tensors", scale_type="BF16"),
    "compressed_8_bits": Scheme("compressed-tensors", bits=8, group=0, scale_type="F32"),
}


def quantization_config(s: Scheme) -> dict[str, Any]:
    sizes = {"bits": s.bits, "group_size": s.group or -1}
    if s.auto_round_format:
        method = {"quant_method": "auto-round", "packing_format": s.auto_round_format}
        return {**method, **sizes, "sym": s.symmetric, "data_type": "int"}
    if s.packing == "awq":
        return {"quant_method": "awq", **sizes, "version": "GEMM", "zero_point": True}
    if s.packing != "compressed-tensors":
        layout = {"sym": s.symmetric, "desc_act": False, "checkpoint_format": s.packing}
        return {"quant_method": "gptq", **sizes, **layout}
    weights = {"num_bits": s.bits, "type": "int", "symmetric": s.symmetric}
    weights |= {"strategy": "group" if s.group else "channel", "group_size": s.group or None}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": s.packing, "format": "pack-quantized", "config_groups": groups}


def pack(values: Ints, s: Scheme) -> NDArray[np.uint32]:
    """Into words along the last axis."""
    per_word = 32 // s.bits
    fields = np.pad(values, ((0, 0), (0, -values.shape[1] % per_word)))
    fields = fields.reshape(len(values), -1, per_word)
    if s.packing == "awq":
        fields = fields[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    return np.asarray((fields << np.arange(0, 32, s.bits)).sum(-1), "<u4")


def quantize(tensor: Floats, s: Scheme, seed: int) -> tuple[Tensors, Floats]:
    """A matrix's tensors by the ends of their names, and the values that they stand for."""
    rng = np.random.RandomState(seed)
    rows, cols = tensor.shape
    group, middle = s.group or cols, 2 ** (s.bits - 1)
    shape = (rows, cols // group)
    zeros = np.full(shape, middle) if s.symmetric else rng.randint(1, 2 * middle, shape)
    scales = rounded((rng.uniform(2, 4, shape) * tensor.std() / middle).astype("f4"), s.scale_type)
    each_zero, each_scale = zeros.repeat(group, 1), scales.repeat(group, 1)
    codes = (np.rint(tensor / each_scale).astype("i8") + each_zero).clip(0, 2 * middle - 1)
    if s.packing == "compressed-tensors":
        words = {"weight_packed": pack(codes, s), "weight_zero_point": pack(zeros.T, s).T}
        out: Tensors = {"weight_scale": Packed(s.scale_type, scales)}
        out["weight_shape"] = Packed("I64", np.array(tensor.shape, "<i8"))
        if s.symmetric:
            del words["weight_zero_point"]
    else:
        words = {"qweight": pack(codes.T, s) if s.packing == "awq" else pack(codes, s).T}
        words["qzeros"] = pack(zeros.T - (s.packing == "gptq"), s)
        if s.packing != "awq" and not s.auto_round_format:
            words["g_idx"] = np.arange(cols, dtype="<u4") // group
        out = {"scales": Packed(s.scale_type, np.ascontiguousarray(scales.T))}
    out |= {name: Packed("I32", array) for name, array in words.items()}
    return out, (codes - each_zero).astype("f4") * each_scale


def write_packed(folder: Path, m: Hybrid, s: Scheme) -> dict[str, Floats]:
    """Quantises every projection and the head. Returns their values, by their plain names."""
    tensors: Tensors = {}
    values: dict[str, Floats] = {}
    for seed, (name, tensor) in enumerate(separate_experts(make_tensors(m)).items()):
        if "_proj" in name or name == "lm_head.weight":
            parts, values[name] = quantize(tensor, s, seed)
            tensors |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
        else:
            tensors[name] = tensor
    write_hybrid(folder, m, own=tensors, quantization_config=quantization_config(s))
    return values
