"""What quantising costs on real weights, in KL divergence: qwarm's rules beside llama.cpp's.

PYTHONPATH=.:tests build/venv/bin/python bench/quant_loss.py LLAMA_CPP_BIN_FOLDER F32_GGUF

F32_GGUF is the model as `convert_hf_to_gguf.py --outtype f32` writes it. llama.cpp's logits for it
are the reference of every row. The text is Python's language reference, from the standard library.
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from ctypes import c_int32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from harness.server import ROOT, SMOLLM, run

WINDOW = 512  # The context and the batch of llama.cpp's default parameters.

# A tied head whose width is no multiple of 256 stays at Q8_0 in llama.cpp's Q4_0. qwarm's has 6.5
# bits, between that and Q5_1's 6.
PEER_FILES = {
    "Q8_0": ("8", ["Q8_0"]),
    "Q4_0": ("4", ["Q4_0"]),
    "Q4_0 with a Q5_1 head": ("4", ["--token-embedding-type", "q5_1", "Q4_0"]),
}

Floats = NDArray[np.float32]
Ids = NDArray[np.int32]


class Parameters(ctypes.Structure):
    """Room for a structure of defaults, which is only handed back. It passes on the stack, so the
    bytes beyond its real size do no harm."""

    _fields_ = [("words", c_uint64 * 128)]


class Batch(ctypes.Structure):
    _fields_ = [
        ("count", c_int32),
        *((name, c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")),
    ]


class Llama:
    """llama.cpp's own forward pass, through its shared library."""

    def __init__(self, folder: Path):
        self.library = ctypes.CDLL(str(next(folder.glob("libllama.[sd][oy]*"))))
        self.quiet = ctypes.CFUNCTYPE(None, c_int32, c_void_p, c_void_p)(lambda *_: None)
        self.call("log_set", None, self.quiet, None)
        self.call("backend_init", None)

    def call(self, name: str, result: Any, *arguments: object) -> Any:
        function = getattr(self.library, "llama_" + name)
        function.restype = result
        value = function(*arguments)
        if result is not c_void_p:
            return value
        if not value:
            sys.exit(f"llama_{name} failed")
        return c_void_p(value)

    def logits(self, path: Path, windows: Ids) -> tuple[int, Iterator[Floats]]:
        """The bytes of the weights, and each window's logits."""
        defaults = self.call("model_default_params", Parameters)
        model = self.call("model_load_from_file", c_void_p, bytes(path), defaults)
        return self.call("model_size", c_uint64, model), self.score(model, windows)

    def score(self, model: c_void_p, windows: Ids) -> Iterator[Floats]:
        vocab = self.call("vocab_n_tokens", c_int32, self.call("model_get_vocab", c_void_p, model))
        defaults = self.call("context_default_params", Parameters)
        context = self.call("init_from_model", c_void_p, model, defaults)
        threads = os.cpu_count() or 1
        self.call("set_n_threads", None, context, threads, threads)
        wanted = np.ones(WINDOW, np.int8)
        for ids in windows:
            self.call("memory_clear", None, self.call("get_memory", c_void_p, context), True)
            batch = Batch(count=WINDOW, token=ids.ctypes.data, logits=wanted.ctypes.data)
            if self.call("decode", c_int32, context, batch) != 0:
                sys.exit("llama_decode failed")
            values = self.call("get_logits", ctypes.POINTER(ctypes.c_float), context)
            yield np.ctypeslib.as_array(values, (WINDOW, vocab))
        self.call("free", None, context)
        self.call("model_free", None, model)


def qwarm_logits(model: object, quantize: str, windows: Ids) -> tuple[int, Iterator[Floats]]:
    command = [str(ROOT / "build" / "bench_logits"), str(model), "--quantize", quantize]
    done = subprocess.run(
        [*command, "--window", str(WINDOW)], input=windows.tobytes(), capture_output=True
    )
    if done.returncode != 0:
        sys.exit(done.stderr.decode())
    logits = np.frombuffer(done.stdout, np.float32, offset=8).reshape(*windows.shape, -1)
    return int.from_bytes(done.stdout[:8], sys.byteorder), iter(logits)


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    total = np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64)
    return np.asarray(shifted - np.log(total).astype(np.float32))


@dataclass
class Loss:
    weight_bytes: int
    divergence: NDArray[np.float64]  # The mean of each window.
    same_best: float


def compare(reference: list[Floats], weight_bytes: int, logits: Iterator[Floats]) -> Loss:
    divergence, same_best = [], []
    for want, raw in zip(reference, logits, strict=True):
        got = log_softmax(raw)
        divergence.append((np.exp(want) * (want - got)).sum(dtype=np.float64) / WINDOW)
        same_best.append(np.mean(want.argmax(axis=1) == got.argmax(axis=1)))
    if not np.isfinite(divergence).all():
        sys.exit("the logits are not finite")
    return Loss(weight_bytes, np.array(divergence), float(np.mean(same_best)))


def mean_and_error(values: NDArray[np.float64], sign: str = "") -> str:
    """Tokens of one window are not independent, so the standard error is over windows."""
    return f"{values.mean():{sign}.5f} ± {values.std(ddof=1) / np.sqrt(len(values)):.5f}"


def print_row(name: str, loss: Loss, ours: Loss | None = None) -> None:
    gap = mean_and_error(ours.divergence - loss.divergence, "+") if ours else ""
    print(
        f"| {name} | {loss.weight_bytes / 1e6:.1f} | {mean_and_error(loss.divergence)} "
        f"| {loss.same_best:.1%} | {gap} |",
        flush=True,
    )


def text_windows(folder: Path, count: int) -> Ids:
    """Spread evenly over the text."""
    text = "\n".join(dict.fromkeys(topics.values()))
    ids = np.array(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids, np.int32)
    whole = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
    if not 2 <= count <= len(whole):
        sys.exit(f"--windows must be from 2 to {len(whole)}")
    return whole[np.arange(count) * len(whole) // count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="holds libllama and llama-quantize")
    parser.add_argument("f32_gguf", type=Path)
    parser.add_argument("--model", default=SMOLLM, help="the same model's name on the hub")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens")
    args = parser.parse_args()
    pulled = run("pull", args.model)
    if pulled.returncode != 0:
        sys.exit(pulled.stderr)
    folder = Path(pulled.stdout.strip())
    windows = text_windows(folder, args.windows)
    llama = Llama(args.llama)
    reference = [log_softmax(logits) for logits in llama.logits(args.f32_gguf, windows)[1]]
    print("| | weights, MB | mean KL, nats | same likeliest token | qwarm's own minus this |")
    print("|-|-|-|-|-|")
    ours = {}
    for bits in ("none", "8", "4"):
        ours[bits] = compare(reference, *qwarm_logits(folder, bits, windows))
        print_row(f"qwarm, `--quantize {bits}`", ours[bits])
    for name, (bits, (*flags, kind)) in PEER_FILES.items():
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "model.gguf")
            command = [args.llama / "llama-quantize", *flags, args.f32_gguf, path, kind]
            subprocess.run(command, capture_output=True, check=True)
            theirs = compare(reference, *llama.logits(path, windows))
            print_row(f"llama.cpp, {name}", theirs, ours[bits])
            same_file = compare(reference, *qwarm_logits(path, "auto", windows))
            print_row("qwarm on that file", same_file, ours[bits])


if __name__ == "__main__":
    main()
