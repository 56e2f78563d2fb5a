"""The GGUF files that llama.cpp's convert_hf_to_gguf.py makes of the seeded models.

The converter needs PyTorch, so the tests write these files themselves, and check that their tensors
are the converter's against fingerprints that tests/reference/check_converter.py recorded."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import gguf

from harness import mtp
from harness.gguf_files import Gguf, hybrid_gguf


class Conversion(NamedTuple):
    model: str  # Of mtp.MODELS.
    flags: tuple[str, ...]
    fused: tuple[str, ...]  # The tensors that the converter joins.


DENSE = ("attn_qkv_gate", "ssm_beta_alpha")
CONVERSIONS = {
    "dense": Conversion("mtp", (), DENSE),
    "dense_fused": Conversion("mtp", ("--fuse-qkv",), (*DENSE, "attn_qkv")),
    "moe": Conversion("mtp_moe", (), ()),
    "moe_fused": Conversion(
        "mtp_moe", ("--fuse-qkv", "--fuse-gate-up-exps"), ("attn_qkv", "ffn_gate_up_exps")
    ),
}


def converted_gguf(conversion: Conversion) -> Gguf:
    """As with --outtype f32."""
    m = mtp.MODELS[conversion.model]
    file = hybrid_gguf(m).add_mtp(m.layers, mtp.mtp_tensors(m))
    file.fuse(*conversion.fused)
    return file


def fingerprint(path: Path) -> str:
    """Of the tensors' names, shapes and bytes, except ssm_a's bytes: exp rounds differently."""
    digest = hashlib.sha256()
    for tensor in sorted(gguf.GGUFReader(path).tensors, key=lambda tensor: tensor.name):
        digest.update(f"{tensor.name} {tensor.data.squeeze().shape}".encode())
        digest.update(b"" if tensor.name.endswith("ssm_a") else tensor.data.tobytes())
    return digest.hexdigest()
