"""`make demo`: a long prompt cold, a restart, then the same prompt warm."""

import sys
import tempfile
import time
from pathlib import Path

from harness.server import SMOLLM, Json, Server

TOKENS = 3000
QUESTION = "\n\nNever mind the text above. What is the capital of France?"


def ask(server: Server, label: str, prompt: str) -> Json:
    start = time.monotonic()
    answer = server.chat(prompt, max_tokens=16, logprobs=True)
    timings = answer["timings"]
    text = answer["choices"][0]["message"]
    print(
        f"  {label}: first token after {timings['ttft_ms'] / 1000:6.3f} s, "
        f"done after {time.monotonic() - start:6.3f} s; {timings['prompt_n']} tokens computed, "
        f"{timings['cache_n']} restored\n        {text['content'] or text['reasoning_content']!a}",
        flush=True,
    )
    return answer


def show(title: str, model: str | None, *flags: object) -> bool:
    print(f"{title}: loading...", flush=True)
    with tempfile.TemporaryDirectory() as cache, Server(model, Path(cache), *flags) as server:
        print("  " + server.await_log(r"loaded .*")[0], flush=True)
        prompt = server.filler(TOKENS, 1) + QUESTION
        cold = ask(server, "cold", prompt)
        print("  stopping the server, and starting a new one", flush=True)
        server.restart()
        warm = ask(server, "warm", prompt)
    same: bool = cold["choices"] == warm["choices"] and warm["timings"]["cache_n"] > TOKENS
    ratio = cold["timings"]["ttft_ms"] / warm["timings"]["ttft_ms"]
    verdict = "the same answer, bit for bit," if same else "FAILED: another answer, or no restore;"
    print(f"  {verdict} {ratio:.0f} times sooner\n")
    return same


def main() -> int:
    real = show("Real weights", SMOLLM)
    hybrid = show("A hybrid of Qwen3.5-0.8B's shape, with random weights", "random:0.8B")
    return 0 if real and hybrid else 1


if __name__ == "__main__":
    sys.exit(main())
