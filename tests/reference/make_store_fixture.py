"""Writes the fixture for the current format version: a model, a store, and requests that hit it.

    PYTHONPATH=tests python tests/reference/make_store_fixture.py tests/data/store-v1.tar.xz

Run it once per released version. Later releases must still open what it wrote.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from harness import models
from harness.server import Server

SMALL = models.Hybrid(hidden=64, heads=1, kv_heads=1, key_heads=1, value_heads=1, ffn=64, tied=True)


def write_model(folder: Path) -> None:
    """Every matrix repeats its first 7 rows, so that the archive is small."""
    tensors = models.make_tensors(SMALL)
    for name, tensor in tensors.items():
        if tensor.ndim > 1:
            tensors[name] = np.resize(tensor[:7], tensor.shape)
    with mock.patch.object(models, "make_tensors", return_value=tensors):
        models.write_hybrid(folder, SMALL)


def add_case(root: Path, bits: int) -> dict[str, object]:
    flags = ["--allow-forced-output", "--preserve-thinking", "on", "--cache-bits", bits]
    messages = [{"role": "user", "content": f"Remember the number {bits}."}]
    with Server("model", root / "cache", *flags) as server:
        server.chat(messages, qwarm_force={"reasoning": "Easy.", "text": "I will."})
    # The reasoning is left out, so that only the reply cache makes the checkpoint match.
    messages += [{"role": "assistant", "content": "I will."}, {"role": "user", "content": "Which?"}]
    request = {"messages": messages, "logprobs": True, "qwarm_force": {"text": "That one."}}
    with Server("model", root / "cache", *flags) as server:
        answer = server.post("/v1/chat/completions", request)
        server.stop(9)
    return {
        "flags": flags,
        "request": request,
        "cached": answer["timings"]["cache_n"],
        "logprobs": [t["logprob"] for t in answer["choices"][0]["logprobs"]["content"]],
    }


def main() -> None:
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        os.chdir(root)  # Checkpoints record the name that the model was served under.
        write_model(root / "model")
        (root / "expected.json").write_text(json.dumps([add_case(root, 16), add_case(root, 4)]))
        with tarfile.open(target, "w:xz") as archive:
            for path in sorted(root.iterdir()):
                archive.add(path, path.name)


if __name__ == "__main__":
    main()
