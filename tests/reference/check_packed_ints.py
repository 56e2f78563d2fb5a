"""Decodes the tests' GPTQ, AWQ, AutoRound and compressed-tensors files with those packages, and
checks that qwarm holds exactly the same weights.

pip install torch transformers gguf compressed-tensors auto-round && pip install --no-deps autoawq
PYTHONPATH=tests:tests/e2e python tests/reference/check_packed_ints.py
"""

import importlib.util
import runpy
import tempfile
from pathlib import Path

import numpy as np
import torch
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file

from harness.models import Hybrid
from harness.packed_ints import SCHEMES, Scheme, quantization_config, write_packed
from loading import tensors_of

# These packages need a multiple of 32 rows, which DeltaNet's gates then have.
MODEL = Hybrid(heads=1, kv_heads=1, key_heads=1, value_heads=32, ffn=256, vocab=544, text_only=True)

# Importing autoawq needs an old transformers; this file of it does not.
AWQ = runpy.run_path(
    str(Path(importlib.util.find_spec("awq").origin).with_name("utils") / "packing_utils.py")
)


def decode(parts: dict[str, torch.Tensor], s: Scheme, rows: int, cols: int) -> torch.Tensor:
    parts = {k: v.float() if v.is_floating_point() else v for k, v in parts.items()}
    if s.packing == "compressed-tensors":
        scheme = QuantizationScheme(**quantization_config(s)["config_groups"]["group_0"])
        return PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
    if s.packing == "awq":
        arrays = (parts[name] for name in ("qweight", "qzeros", "scales"))
        return AWQ["dequantize_gemm"](*arrays, s.bits, s.group).T
    module = qlinear_torch_zp if s.packing == "gptq" else qlinear_torch
    layer = module.QuantLinear(s.bits, s.group or -1, cols, rows, bias=False)
    layer.qweight, layer.qzeros, layer.scales = parts["qweight"], parts["qzeros"], parts["scales"]
    return layer(torch.eye(cols)).T


def main() -> None:
    for name, scheme in SCHEMES.items():
        with tempfile.TemporaryDirectory() as folder:
            quantized = write_packed(Path(folder), MODEL, scheme)
            stored = load_file(f"{folder}/model.safetensors")
            got = tensors_of(folder)
            worst = 0.0
            for tensor in quantized:
                stem = tensor.removesuffix("weight")
                parts = {k.split(stem)[1]: v for k, v in stored.items() if stem in k}
                want = decode(parts, scheme, *got[tensor].shape).numpy()
                error = np.abs(got[tensor] - want).max() / np.abs(want).max()
                # With F32 scales, scale * code + offset rounds twice.
                assert error <= (1e-6 if scheme.scale_type == "F32" else 0), (name, tensor, error)
                worst = max(worst, error)
            print(f"{name}: {len(quantized)} matrices, largest relative error {worst:.1g}")


if __name__ == "__main__":
    main()
