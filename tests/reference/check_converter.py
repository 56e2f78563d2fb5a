"""Converts the seeded hybrid models with llama.cpp's convert_hf_to_gguf.py, and compares qwarm on
those files with transformers on the originals. Writes tests/data/golden/converter.json.

pip install torch transformers accelerate sentencepiece
PYTHONPATH=tests:$LLAMA_CPP:$LLAMA_CPP/gguf-py python tests/reference/check_converter.py
"""

import json
import sys
import tempfile
from pathlib import Path

import convert_hf_to_gguf
import gguf
from conversion.base import TextModel
from conversion.qwen import Qwen3_5MoeTextModel, Qwen3_5TextModel
from scorers import score

from harness import mtp
from harness.converted import CONVERSIONS, fingerprint
from harness.formats import TOKENS
from harness.models import golden_ids, make_tensors, small_tokenizer
from harness.scores import errors
from harness.server import ROOT, Server

OUTTYPES = ("f32", "f16", "bf16", "q8_0")


def write_original(folder: Path, name: str, outtype: str) -> Path:
    """Its matrices are rounded to the type already, so that the converter changes no value."""
    m, kind = mtp.MODELS[name], gguf.GGMLQuantizationType[outtype.upper()]
    tensors = make_tensors(m)
    for key, tensor in tensors.items():
        if tensor.ndim > 1 and "conv" not in key:
            tensors[key] = gguf.dequantize(gguf.quantize(tensor, kind), kind)
    architecture = f"Qwen3_5{'Moe' if m.experts else ''}ForConditionalGeneration"
    return mtp.write(folder, m, tensors, mtp.mtp_tensors(m), architectures=[architecture])


def convert(original: Path, path: Path, outtype: str, *flags: str) -> Path:
    # The converter knows tokenizers by a hash, and keeps two of its flags on the classes.
    TextModel.get_vocab_base_pre = lambda *_: "qwen35"
    for model in (Qwen3_5TextModel, Qwen3_5MoeTextModel):
        model.no_mtp = model.mtp_only = False
    sys.argv = ["convert", str(original), "--outfile", str(path), "--outtype", outtype, *flags]
    convert_hf_to_gguf.main()
    return path


def check(name: str, folder: Path) -> str:
    """Returns the fingerprint of the file in F32."""
    model, flags, _ = CONVERSIONS[name]
    usable = small_tokenizer().get_vocab_size()
    # The reference back end does not round activations.
    exactly = ("--quantize", "none", "--backend", "reference")
    for outtype in OUTTYPES:
        original = write_original(folder / outtype, model, outtype)
        path = convert(original, folder / f"{outtype}.gguf", outtype, *flags)
        with Server(path, folder / "cache", *exactly) as server:
            error = errors(server, score("transformers", original, golden_ids(TOKENS), usable))
        print(f"{name}, {outtype}: largest error {error.max():.4f}, mean {error.mean():.4f}")
        # Rounded KV can break a near tie between two experts the other way.
        outliers = (~(error < 0.01)).any(0).sum()
        print(f"    tokens that are off by 0.01 or more: {outliers}")
        assert outliers <= (2 if mtp.MODELS[model].experts else 0) and error.mean() < 0.001
    original = folder / "f32"
    mtp.check_guesses(folder / "f32.gguf", model)
    convert(original, folder / "mtp-model.gguf", "f32", "--mtp", *flags)
    mtp.check_guesses(convert(original, folder / "model.gguf", "f32", "--no-mtp", *flags), model)
    return fingerprint(folder / "f32.gguf")


def main() -> None:
    fingerprints = {}
    for name in CONVERSIONS:
        with tempfile.TemporaryDirectory() as folder:
            fingerprints[name] = check(name, Path(folder))
    path = ROOT / "tests" / "data" / "golden" / "converter.json"
    path.write_text(json.dumps(fingerprints, indent=1) + "\n")


if __name__ == "__main__":
    main()
