"""Qwen4's speed through the server with its n-gram table out of the page cache, and in it. Linux.

PYTHONPATH=.:tests build/venv/bin/python bench/cold_table.py MODEL.gguf [FLAGS]
"""

import random
import statistics
import sys
import tempfile
from pathlib import Path

from bench.timing import drop_file_from_page_cache

from harness.server import Server

ROUNDS, PROMPT_TOKENS, REPLY_TOKENS = 7, 512, 96


def speeds(server: Server, seed: int) -> tuple[float, float]:
    """A seed repeats the prompt and the reply, and so the rows that they read."""
    prompt = random.Random(seed).choices(range(100_000), k=PROMPT_TOKENS)
    settings = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "temperature": 1, "seed": seed}
    timings = server.post("/v1/completions", {"prompt": prompt, **settings})["timings"]
    return timings["prompt_per_second"], timings["predicted_per_second"]


def main() -> None:
    model = Path(sys.argv[1])
    flags = "--disable-prefix-cache", "--draft", "none", *sys.argv[2:]
    rounds = []
    with tempfile.TemporaryDirectory() as cache, Server(model, Path(cache), *flags) as server:
        for seed in range(ROUNDS):
            drop_file_from_page_cache(model)
            rounds.append((speeds(server, seed), speeds(server, seed)))
    for index, phase in enumerate(("prefill", "decode")):
        cold, warm = (statistics.median(r[state][index] for r in rounds) for state in (0, 1))
        print(f"{phase}: {cold:.1f} tokens/s cold and {warm:.1f} warm, or {cold / warm:.0%}")


if __name__ == "__main__":
    main()
