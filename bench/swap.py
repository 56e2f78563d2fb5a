"""What a swap of models adds to a turn, beside the time to read the weights and the checkpoint.

PYTHONPATH=.:tests build/venv/bin/python bench/swap.py [--tokens N] [MODEL MODEL] [-- SERVE FLAGS]

The models are files or folders. By default they are random GGUF files at 4 bits, of the 35B's shape
with 8 layers and of the 0.8B's, which are written to build/swap. The swap and the plain read both
start with an empty page cache, and then both with a full one. Linux only.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from bench.random_gguf import SHAPES, tensors, write_file
from bench.timing import first_token, say
from gguf import GGMLQuantizationType as Type

from harness.server import ROOT, Json, Server, run

ROUNDS = 3
FLOAT_TENSORS = ("ssm_conv1d", "ffn_gate_inp", "ssm_alpha", "ssm_beta")


def random_model(shape_name: str) -> Path:
    path = ROOT / "build" / "swap" / f"{shape_name.replace(':', '-')}.gguf"
    if path.exists():
        return path
    shape = SHAPES[shape_name]
    types = {
        name: Type.F32 if len(dims) == 1 or any(f in name for f in FLOAT_TENSORS) else Type.Q4_K
        for name, dims in tensors(shape).items()
    }
    return write_file(path, shape, types)


def files_to_read(model: Path, cache: Path) -> list[Path]:
    """The weights, and what the model's deepest checkpoint needs."""
    listing = json.loads(run("cache", "list", "--json", "--cache-dir", cache).stdout)["entries"]
    entries = {entry["id"]: entry for entry in listing if entry["model"] == str(model)}
    entry = max(entries.values(), key=lambda entry: entry["tokens"])
    files = sorted(model.glob("*.safetensors")) if model.is_dir() else [model]
    files += cache.glob(f"{entry['id']}.s*")
    while entry["parent"]:
        entry = entries[entry["parent"]]
        files.append(cache / f"{entry['id']}.seg")
    return files


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_ms(files: list[Path]) -> float:
    buffer = bytearray(16 << 20)
    start = time.monotonic()
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return 1000 * (time.monotonic() - start)


class Conversation:
    def __init__(self, server: Server, model: Path, tokens: int):
        self.server, self.model = server, model
        self.messages = [say("user", server.filler(tokens, 0))]
        first_token(server, self.messages, model=str(model))
        live = [self.turn() for _ in range(ROUNDS)]
        self.live_ms = statistics.median(ms for ms, _ in live)
        self.live_tokens = live[-1][1]["prompt_n"]

    def turn(self) -> tuple[float, Json]:
        self.messages += [say("assistant", "Noted."), say("user", "And what comes after that?")]
        return first_token(self.server, self.messages, model=str(self.model))


def measure(server: Server, conversations: list[Conversation], cold: bool) -> None:
    added: list[list[float]] = [[], []]
    plain: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for i, conversation in enumerate(conversations):
            files = files_to_read(conversation.model, server.cache)
            if cold:
                evict(files)
            plain[i].append(read_ms(files))
            if cold:
                evict(files)
            ms, timings = conversation.turn()
            assert timings["prompt_n"] <= conversation.live_tokens, timings
            added[i].append(ms - conversation.live_ms)
    print("From the disk:" if cold else "From the page cache:")
    rows = [
        (f"to {c.model.name}", statistics.median(added[i]), statistics.median(plain[i]))
        for i, c in enumerate(conversations)
    ]
    rows.append(("there and back", sum(row[1] for row in rows), sum(row[2] for row in rows)))
    for name, swap_ms, plain_ms in rows:
        ratio = swap_ms / plain_ms
        print(f"  {name}: adds {swap_ms:.0f} ms; a plain read {plain_ms:.0f} ms; {ratio:.2f} times")


def main() -> None:
    words = [*sys.argv[1:], "--"]
    own, flags = words[: words.index("--")], words[words.index("--") + 1 : -1]
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--tokens", type=int, default=8000, help="in each conversation")
    parser.add_argument("models", nargs="*", type=Path)
    arguments = parser.parse_args(own)
    first, second = arguments.models or [random_model("35B-A3B:8"), random_model("0.8B")]
    with (
        tempfile.TemporaryDirectory(dir=ROOT / "build") as cache,
        Server(first, Path(cache), second, "--swap", *flags) as server,
    ):
        conversations = [Conversation(server, m, arguments.tokens) for m in (first, second)]
        for cold in (True, False):
            measure(server, conversations, cold)
        print("No turn after a swap computed more tokens than one without. The last loads:")
        print(*[line for line in server.lines if " again in " in line][-2:], sep="", end="")


if __name__ == "__main__":
    main()
