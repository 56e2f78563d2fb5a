"""Seeded models with a multi-token prediction layer."""

import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.models import (
    MOE,
    Floats,
    Hybrid,
    Packed,
    Tensors,
    fuse_experts,
    golden_ids,
    make_tensors,
    root_config,
    separate_experts,
    write_folder,
    write_safetensors,
)
from harness.scores import golden
from harness.server import BINARY, Json

MODELS = {"mtp": Hybrid(dtype="F32"), "mtp_moe": replace(MOE, dtype="F32")}
# Of the prompts that the golden files hold guesses for. Some lengths end in a tie that rounding
# may break either way.
LENGTHS = (2, 40, 305)


def mtp_tensors(m: Hybrid) -> dict[str, Floats]:
    """The layer is the attention layer of another seed."""
    other = make_tensors(replace(m, seed=m.seed + 100))
    out = {k.replace("layers.3", "mtp.layers.0"): v for k, v in other.items() if "layers.3." in k}
    out["mtp.norm.weight"] = other["norm.weight"]
    out["mtp.pre_fc_norm_embedding.weight"] = other["layers.0.input_layernorm.weight"]
    out["mtp.pre_fc_norm_hidden.weight"] = other["layers.1.input_layernorm.weight"]
    fc = np.random.RandomState(m.seed).standard_normal((m.hidden, 2 * m.hidden))
    return out | {"mtp.fc.weight": (fc / m.hidden**0.5).astype("f4")}


def write(
    folder: Path, m: Hybrid, main: dict[str, Floats], mtp: dict[str, Floats], **settings: object
) -> Path:
    """As Qwen3.5's files are: the model's experts fused, and those of the MTP layer apart."""
    prefix = "model.language_model."
    tensors: Tensors = {
        k if k == "lm_head.weight" else prefix + k: v for k, v in fuse_experts(main).items()
    }
    tensors.update(separate_experts(mtp))
    return write_folder(folder, m, tensors, root_config(m) | settings)


def write_predictable(folder: Path, with_mtp: bool = True) -> Path:
    """A model whose next token mostly follows from the last, and an MTP layer that mostly knows it.
    Both still depend on everything before."""
    m = Hybrid(dtype="F32")
    main, mtp = make_tensors(m), mtp_tensors(m)
    for tensors, share in ((main, 0.004), (mtp, 0.03)):
        for name in tensors:
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                tensors[name] *= share
    mtp["mtp.norm.weight"] = main["norm.weight"]
    mtp["mtp.pre_fc_norm_embedding.weight"] *= 0
    mtp["mtp.fc.weight"] = np.eye(m.hidden, 2 * m.hidden, dtype="f4") + 0.1 * mtp["mtp.fc.weight"]
    return write(folder, m, main, mtp if with_mtp else {})


def check_guesses(path: Path, name: str, backend: str = "cpu") -> None:
    compare_guesses(path, LENGTHS, golden(name), backend)


def guess_logits(
    path: Path, length: int, backend: str = "cpu", draft_model: Path | None = None
) -> Floats:
    """[guess][id], after the first `length` of the golden ids."""
    command = [Path(BINARY).with_name("dump_guesses"), backend, path, *golden_ids(length)]
    env = os.environ | {"QWARM_DRAFT_MODEL": str(draft_model or "")}
    output = subprocess.check_output(list(map(str, command)), env=env)
    return np.frombuffer(output, "f4").reshape(3, -1)


def write_split(folder: Path, kind: str, text: Json, layer: Mapping[str, Floats | Packed]) -> Path:
    """The layer in a folder of its own, under mlx-vlm's names."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": kind, "text_config": text}))
    named = {k.removeprefix("mtp.").replace(".experts.", ".switch_mlp."): layer[k] for k in layer}
    write_safetensors(folder / "model.safetensors", named, "F32")
    return folder


def compare_guesses(
    path: Path, lengths: tuple[int, ...], wanted: list[list[Json]], backend: str = "cpu"
) -> None:
    for length, guesses in zip(lengths, wanted, strict=True):
        for row, want in zip(guess_logits(path, length, backend), guesses, strict=True):
            assert row.argmax() == want["ids"][0]
            np.testing.assert_allclose(row[want["ids"]], want["logits"], atol=0.02, equal_nan=False)
