"""GGUF files as llama.cpp's converter writes them, and MTP layers wherever they are kept."""

from dataclasses import replace

import numpy as np
import pytest

from harness import mtp
from harness.converted import CONVERSIONS, converted_gguf, fingerprint
from harness.gguf_files import gguf_name, hybrid_gguf
from harness.models import (
    make_tensors,
    root_config,
    separate_experts,
    write_folder,
    write_safetensors,
)
from harness.quantized import is_offset_norm, mlx_name
from harness.scores import golden
from loading import digests


@pytest.mark.parametrize("name", CONVERSIONS)
def test_the_converters_files_load_like_unfused_ones(name, tmp_path):
    conversion = CONVERSIONS[name]
    path = converted_gguf(conversion).write(tmp_path / "model.gguf")
    assert fingerprint(path) == golden("converter")[name]
    plain = hybrid_gguf(mtp.MODELS[conversion.model]).write(tmp_path / "plain.gguf")
    assert len(set(digests(path, plain))) == 1
    if name.endswith("fused"):
        mtp.check_guesses(path, conversion.model)


def test_an_mtp_layer_in_a_gguf_file_beside_the_model(tmp_path):
    m = mtp.MODELS["mtp"]
    other = replace(m, ffn=64)
    for name, model in (("mtp-a-smaller-model.gguf", other), ("mtp-b.gguf", m)):
        file = hybrid_gguf(model).add_mtp(m.layers, mtp.mtp_tensors(model))
        kept = ("blk.4.", "token_embd", "output")
        file.tensors = {k: v for k, v in file.tensors.items() if k.startswith(kept)}
        file.write(tmp_path / name)
    (tmp_path / "mtp-a-damaged.gguf").write_text("GGUF")
    mtp.check_guesses(hybrid_gguf(m).write(tmp_path / "model.gguf"), "mtp")


def test_an_mtp_layer_under_ollamas_names(tmp_path):
    m = mtp.MODELS["mtp_moe"]
    file = hybrid_gguf(m)
    for name, tensor in separate_experts(mtp.mtp_tensors(m)).items():
        if name.startswith("mtp.layers") and ".experts." not in name:
            name = gguf_name(name.removeprefix("mtp.")).replace("blk", "mtp.layers")
        file.tensors[name] = tensor
    mtp.check_guesses(file.write(tmp_path / "sha256-0"), "mtp_moe")


@pytest.mark.parametrize(
    ("name", "shift"), [("optiq/mtp.safetensors", 0), ("model-mtp.safetensors", 1)]
)
def test_an_mtp_file_beside_an_mlx_model_with_either_kind_of_norms(name, shift, tmp_path):
    m = mtp.MODELS["mtp"]
    tensors = {
        mlx_name(k): np.ascontiguousarray(v.swapaxes(1, 2))
        if "conv" in k
        else v + is_offset_norm(k)
        for k, v in make_tensors(m).items()
    }
    write_folder(tmp_path, m, tensors, root_config(m))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    layer = {k: v + shift * ("norm" in k) for k, v in mtp.mtp_tensors(m).items()}
    write_safetensors(tmp_path / name, layer, "F32")
    mtp.check_guesses(tmp_path, "mtp")
    whole = digests(tmp_path)
    (tmp_path / name).write_text("damaged")
    assert digests(tmp_path) == whole
