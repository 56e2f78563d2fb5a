"""Converts the seeded Qwen4 model with llama.cpp's and mlx-vlm's converters, and compares qwarm
with each program on its own files. Writes tests/data/golden/qwen4_converter.json.

pip install torch transformers accelerate sentencepiece mlx-vlm llama-cpp-python
PYTHONPATH=tests:$LLAMA_CPP:$LLAMA_CPP/gguf-py python tests/reference/check_qwen4_peers.py
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from check_converter import convert
from scorers import convert_to_mlx, score

from harness import qwen4
from harness.converted import fingerprint
from harness.models import small_tokenizer
from harness.scores import errors
from harness.server import ROOT, Server


def compare(program: str, path: Path, scratch: Path) -> None:
    """The peers break ties between blocks in no fixed order, so a few tokens may be off."""
    want = score(program, path, qwen4.prompt_ids(150), small_tokenizer().get_vocab_size())
    with Server(path, scratch / "cache", "--quantize", "none", "--backend", "reference") as server:
        error = errors(server, want)
    outliers = (~(error < 0.05)).any(0).sum()
    print(
        f"{program}: median {np.median(error):.4f}, largest {error.max():.4f}, {outliers} outliers"
    )
    assert np.median(error) < 0.005 and outliers <= 5


def convert_to_gguf(m: qwen4.Qwen4, original: Path, has_mtp: bool) -> Path:
    qwen4.write(original, m, mtp=has_mtp, mtp_num_hidden_layers=int(has_mtp))
    config = json.loads((original / "config.json").read_text())
    config["architectures"] = ["Qwen4ExpForConditionalGeneration"]
    (original / "config.json").write_text(json.dumps(config))
    # transformers renames the attention layers, and llama.cpp would then leave out the indexer.
    with mock.patch("conversion.base.AutoConfig.from_pretrained", side_effect=ValueError):
        return convert(original, original.with_suffix(".gguf"), "f32", *["--no-mtp"][has_mtp:])


def main(scratch: Path) -> None:
    golden = ROOT / "tests" / "data" / "golden" / "qwen4_converter.json"
    path = convert_to_gguf(qwen4.SHORT, scratch / "short", has_mtp=True)
    golden.write_text(json.dumps(fingerprint(path)) + "\n")
    # llama.cpp needs a token's rows of the table to be as wide as the model.
    square = qwen4.Qwen4(width=32, base=replace(qwen4.SHORT.base, hidden=512))
    compare("llama.cpp", convert_to_gguf(square, scratch / "square", has_mtp=False), scratch)
    compare(
        "mlx-vlm", convert_to_mlx(qwen4.write_seeing(scratch / "seeing"), scratch / "mlx"), scratch
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
