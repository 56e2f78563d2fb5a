"""Has mlx-vlm move the seeded models' n-gram table and MTP layer into other files, and compares
qwarm on those with qwarm on the same weights in one folder, and with mlx-vlm.

pip install torch transformers mlx-vlm
HF_HUB_OFFLINE=1 PYTHONPATH=tests python tests/reference/check_mlx_vlm_splits.py
"""

import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_vlm.models.qwen4_exp import ple_storage
from mlx_vlm.speculative.drafters.mtp_split import detect_mtp_splitter
from scorers import convert_to_mlx, score

from harness import mtp, qwen4
from harness.models import make_tensors, small_tokenizer
from harness.scores import errors, prompt_logprobs
from harness.server import Server

IDS = qwen4.prompt_ids(32)  # Within the indexer's budget, so that no tie between blocks matters.
EXACTLY = ("--quantize", "none", "--backend", "reference", "--disable-prefix-cache")
# mlx-vlm decodes the table's rows in BF16, and that rounding would hide our errors.
IN_F32 = SimpleNamespace(**vars(mx) | {"bfloat16": mx.float32})


def same_bits(got, want) -> bool:
    return bool(np.isfinite(want).all() and np.array_equal(got, want))


def check_tables(scratch: Path) -> None:
    # A manifest takes only scales in BF16.
    source = convert_to_mlx(qwen4.write_seeing(scratch / "seeing"), scratch / "mlx", "bfloat16")
    with Server(source, scratch / "cache", *EXACTLY) as server:
        want = prompt_logprobs(server, IDS)
    view = scratch / "view"
    ple_storage.prepare_external_ple_model(source, view)
    for layout in ("safetensors_ranges", "interleaved_q4"):
        if layout == "interleaved_q4":
            ple_storage.materialize_interleaved_ple_store(source, view / qwen4.MANIFEST)
        assert json.loads((view / qwen4.MANIFEST).read_text())["layout"] == layout
        with mock.patch.object(ple_storage, "mx", IN_F32):
            theirs = score("mlx-vlm", view, IDS, small_tokenizer().get_vocab_size())
        with Server(view, scratch / "cache", *EXACTLY) as server:
            assert same_bits(prompt_logprobs(server, IDS), want)
            error = errors(server, theirs)
        print(f"{layout}: the same bits, and at most {error.max():.4f} from mlx-vlm")
        assert error.max() < 0.005


def put_back(layer: Path, model: Path, shifted: bool) -> Path:
    """Writes the layer's tensors into the model's folder, with Hugging Face's prefix and norms."""
    stored = mx.load(str(layer / "model.safetensors"))
    named = {f"mtp.{k}": v - 1 if shifted and "norm" in k else v for k, v in stored.items()}
    mx.save_safetensors(str(model / "mtp.safetensors"), named)
    return model


def check_mtp(whole: Path, bare: Path, scratch: Path) -> None:
    splitter = detect_mtp_splitter(whole)
    kind = splitter.output_model_type
    layer = splitter.split(str(whole), str(scratch / kind))
    assert same_bits(mtp.guess_logits(bare, 25, "cpu", layer), mtp.guess_logits(whole, 25))
    layer = splitter.split(str(whole), str(scratch / f"{kind} 4"), q_bits=4, q_group_size=64)
    whole = put_back(layer, shutil.copytree(bare, scratch / f"{kind} back"), "qwen3" in kind)
    assert same_bits(mtp.guess_logits(bare, 25, "cpu", layer), mtp.guess_logits(whole, 25))
    print(f"{kind}: the same bits, unquantised and at 4 bits")


def main(scratch: Path) -> None:
    check_tables(scratch)
    whole = qwen4.write(scratch / "whole", qwen4.SHORT, mtp=True)
    check_mtp(whole, qwen4.write(scratch / "bare", qwen4.SHORT), scratch)
    m = mtp.MODELS["mtp_moe"]
    whole = mtp.write(scratch / "whole 3.5", m, make_tensors(m), mtp.mtp_tensors(m))
    check_mtp(whole, mtp.write(scratch / "bare 3.5", m, make_tensors(m), {}), scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
