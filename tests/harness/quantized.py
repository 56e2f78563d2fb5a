"""The seeded models as Hugging Face's FP8 files and as MLX's affine ones."""

from collections.abc import Callable
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.models import (
    Floats,
    Hybrid,
    Packed,
    Tensors,
    fuse_experts,
    make_tensors,
    root_config,
    rounded,
    separate_experts,
    write_folder,
    write_hybrid,
)

# The values of E4M3's codes from 0 to 126, by the format's definition.
FP8_LEVELS = np.array(
    [(i % 8 / 8 + (i >= 8)) * 2.0 ** (max(i // 8, 1) - 7) for i in range(127)], "f4"
)


def is_offset_norm(name: str) -> bool:
    return name.endswith("norm.weight") and "linear_attn" not in name


def to_fp8(tensor: Floats, dtype: str, seed: int) -> tuple[Packed, Packed, Floats]:
    """The codes, their scales, and the values that they stand for."""
    rows, cols = tensor.shape[-2:]
    blocks = (*tensor.shape[:-2], -(-rows // 128), -(-cols // 128))
    spread = np.random.RandomState(seed).uniform(1, 2, blocks).astype("f4")
    scales = rounded(spread * np.abs(tensor).max() / 440, dtype)
    each = scales.repeat(128, -2).repeat(128, -1)[..., :rows, :cols]
    codes = np.searchsorted((FP8_LEVELS[1:] + FP8_LEVELS[:-1]) / 2, np.abs(tensor) / each)
    values = np.copysign(FP8_LEVELS[codes] * each, tensor)
    signed = (codes + 128 * (tensor < 0)).astype("u1")
    return Packed("F8_E4M3", signed), Packed(dtype, scales), values


def write_fp8(folder: Path, m: Hybrid, fused: bool = False) -> dict[str, Floats]:
    """Returns the values of the FP8 tensors, by their names in the files."""
    tensors: Tensors = {}
    values: dict[str, Floats] = {}
    plain = (fuse_experts if fused else separate_experts)(make_tensors(m))
    for i, (name, tensor) in enumerate(plain.items()):
        if "_proj" in name and not name.endswith(("_a.weight", "_b.weight")):
            dtype = ("BF16", "F32")[i % 2]
            tensors[name], tensors[name + "_scale_inv"], values[name] = to_fp8(tensor, dtype, i)
        else:
            tensors[name] = tensor
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    kept = ["lm_head", "in_proj_a", "in_proj_b", "conv1d", "mlp.gate", "shared_expert_gate"]
    lists = {"weight_block_size": [128, 128], "modules_to_not_convert": kept}
    write_hybrid(folder, m, own=tensors, quantization_config={**settings, **lists})
    return values


Affine = tuple[NDArray[np.uint32], Floats, Floats]


def to_affine(tensor: Floats, group: int, bits: int) -> Affine:
    """Words of codes, scales and offsets. Every other scale is negative, as in real files."""
    groups = tensor.reshape(*tensor.shape[:-1], -1, group)
    low, high = groups.min(-1), groups.max(-1)
    flipped = np.arange(low.size).reshape(low.shape) % 2 == 1
    offsets = np.where(flipped, high, low)
    scales = np.where(flipped, low - high, high - low) / np.float32(2**bits - 1)
    codes = np.rint((groups - offsets[..., None]) / scales[..., None]).astype("u1")
    stream = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little")
    words = np.packbits(stream.reshape(*tensor.shape[:-1], -1), axis=-1, bitorder="little")
    return words.view("<u4"), scales, offsets


def mlx_name(name: str) -> str:
    prefix = "language_model." if name.startswith("lm_head") else "language_model.model."
    return prefix + name.replace(".experts.", ".switch_mlp.")


def write_mlx(
    folder: Path, m: Hybrid, quantize: Callable[[Floats, int, int], Affine] = to_affine
) -> Path:
    """The modules take each pair of bits and group size in turn. One stays unquantised."""
    settings: dict[str, Any] = {"group_size": 64, "bits": 4, "mode": "affine"}
    turns = cycle(product((64, 32, 128), (8, 6, 5, 4, 3, 2)))
    tensors: Tensors = {"vision_tower.patch_embed.proj.weight": np.ones((4, 2, 3, 3, 3), "f4")}
    for name, tensor in make_tensors(m).items():
        module = mlx_name(name).removesuffix(".weight")
        if "conv1d" in name:
            tensors[mlx_name(name)] = np.ascontiguousarray(tensor.swapaxes(1, 2))
        elif tensor.ndim == 1 or name == "layers.1.linear_attn.in_proj_z.weight":
            tensors[mlx_name(name)] = tensor + 1 if is_offset_norm(name) else tensor
        else:
            group, bits = next(turns)
            group = group if tensor.shape[-1] % group == 0 else 64
            words, scales, offsets = quantize(tensor, group, bits)
            tensors[f"{module}.weight"] = Packed("U32", words)
            tensors[f"{module}.scales"], tensors[f"{module}.biases"] = scales, offsets
            if (group, bits) != (64, 4):
                settings[module] = {"group_size": group, "bits": bits}
    config = root_config(m) | {"quantization": settings, "quantization_config": settings}
    return write_folder(folder, m, tensors, config)
