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

ROUNDS, REPLY_TOKENS = 5, 96
# On a GPU the long one takes four passes, and each fetches the rows of the next.
SHORT_PROMPT, LONG_PROMPT = 512, 32_768


def speeds(server: Server, tokens: int, seed: int) -> tuple[float, float]:
    """A seed repeats the prompt and the reply, and so the rows that they read."""
    prompt = random.Random(seed).choices(range(100_000), k=tokens)
    settings = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "temperature": 1, "seed": seed}
    timings = server.post("/v1/completions", {"prompt": prompt, **settings})["timings"]
    return timings["prompt_per_second"], timings["predicted_per_second"]


def compare(server: Server, model: Path, tokens: int) -> None:
    rounds = []
    for seed in range(tokens, tokens + ROUNDS):
        drop_file_from_page_cache(model)
        rounds.append((speeds(server, tokens, seed), speeds(server, tokens, seed)))
    for index, phase in enumerate(("prefill of", "decode after")):
        cold, warm = (statistics.median(r[state][index] for r in rounds) for state in (0, 1))
        print(f"{phase} {tokens}: {cold:.1f} tokens/s cold, {warm:.1f} warm, {cold / warm:.0%}")


def main() -> None:
    model = Path(sys.argv[1])
    flags = "--disable-prefix-cache", "--draft", "none", *sys.argv[2:]
    with tempfile.TemporaryDirectory() as cache, Server(model, Path(cache), *flags) as server:
        compare(server, model, SHORT_PROMPT)
        if "cuda" in flags:
            compare(server, model, LONG_PROMPT)


if __name__ == "__main__":
    main()
