"""qwarm's MLX back end against mlx-lm, in turns, on the same files and the same device.

Run it in an environment with mlx-lm and the MLX version that qwarm was built with:
PYTHONPATH=tests QWARM_BINARY=build/mlx/qwarm python bench/against_mlx_lm.py [FOLDER...]

Without folders it writes a dense and an MoE model with random weights. qwarm's times are a
server's, sampling included. On the CPU device both sides compute in f32.
"""

import argparse
import importlib
import random
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.models import Hybrid
from harness.quantized import write_mlx
from harness.server import Server

DENSE = Hybrid(layers=8, hidden=256, heads=2, kv_heads=1, ffn=512, dtype="F16")
MODELS = {"dense": DENSE, "moe": replace(DENSE, ffn=128, experts=16, active=4, expert_ffn=128)}
FIRST_IDS = 256  # Every vocabulary has a token for each of these.

Speeds = tuple[float, float]


class Peer:
    def __init__(self, folder: Path):
        self.mx: Any = importlib.import_module("mlx.core")
        self.generate = importlib.import_module("mlx_lm.generate").generate_step
        self.model = importlib.import_module("mlx_lm.utils").load_model(folder)[0]
        if self.mx.default_device() == self.mx.cpu:
            self.model.set_dtype(self.mx.float32)
        self.mx.eval(self.model.parameters())

    def time(self, prompt: list[int], steps: int) -> Speeds:
        """Prefill is the time to the first token, from a call that starts no further step."""
        start = time.perf_counter()
        list(self.generate(self.mx.array(prompt), self.model, max_tokens=0))
        self.mx.synchronize()
        prefill = len(prompt) / (time.perf_counter() - start)
        tokens = self.generate(self.mx.array(prompt), self.model, max_tokens=steps + 2)
        times = [time.perf_counter() for _ in tokens]
        self.mx.synchronize()
        return prefill, steps / (times[-1] - times[1])


def time_server(server: Server, prompt: list[int], steps: int) -> Speeds:
    body = {"prompt": prompt, "max_tokens": steps + 1, "temperature": 0, "ignore_eos": True}
    timings = server.post("/v1/completions", body)["timings"]
    assert timings["prompt_n"] == len(prompt)
    return timings["prompt_per_second"], timings["predicted_per_second"]


def compare(folder: Path, cache: Path, args: argparse.Namespace) -> None:
    peer = Peer(folder)
    runs: dict[str, list[Speeds]] = {"qwarm": [], "mlx-lm": []}
    with Server(
        folder, cache, "--backend", "mlx", "--disable-prefix-cache", "--draft", "none"
    ) as server:
        for turn in range(args.rounds + 1):
            length = args.prefill if turn else 16  # The first turn warms up.
            prompt = random.Random(turn).choices(range(FIRST_IDS), k=length)
            runs["qwarm"].append(time_server(server, prompt, args.decode))
            runs["mlx-lm"].append(peer.time(prompt, args.decode))
    for name, speeds in runs.items():
        prefill, decode = map(statistics.median, zip(*speeds[1:], strict=True))
        print(f"{folder.name:12} {name:7} prefill {prefill:8.1f}  decode {decode:7.1f} tokens/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--prefill", type=int, default=128)
    parser.add_argument("--decode", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        made = (write_mlx(Path(scratch, name), model) for name, model in MODELS.items())
        for folder in args.folders or made:
            compare(folder, Path(scratch, "cache"), args)


if __name__ == "__main__":
    main()
