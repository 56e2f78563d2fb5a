"""What drafts gain, and what an attention window loses.

PYTHONPATH=tests build/venv/bin/python bench/drafts.py real|window
PYTHONPATH=tests build/venv/bin/python bench/drafts.py forced MODEL [FLAGS OF SERVE]
"""

import argparse
import inspect
import math
import statistics
import sys
import tempfile
import textwrap
from pathlib import Path

from harness.server import SMOLLM, Json, Server

ROUNDS = 9
CODE = inspect.getsource(textwrap.TextWrapper._wrap_chunks)[1200:3000]
TOPICS = "a lighthouse keeper", "the history of bread", "why the sky is blue"


def in_turns(servers: list[Server], bodies: list[Json], path: str) -> list[list[Json]]:
    """Each server's timings. All must write the same."""
    timings: list[list[Json]] = [[] for _ in servers]
    for body in bodies:
        answers = [server.post(path, body) for server in servers]
        assert all(answer["choices"] == answers[0]["choices"] for answer in answers)
        for own, answer in zip(timings, answers, strict=True):
            own.append(answer["timings"])
    return timings


def report(label: str, plain: list[Json], drafted: list[Json]) -> None:
    speeds = [[t["predicted_per_second"] for t in own] for own in (plain, drafted)]
    gains = [b / a for a, b in zip(*speeds, strict=True)]
    right, made = (sum(t.get(k, 0) for t in drafted) for k in ("draft_n_accepted", "draft_n"))
    print(
        f"{label}: {statistics.median(speeds[0]):.1f} and {statistics.median(speeds[1]):.1f} "
        f"tokens/s, {statistics.median(gains):.2f} times ({min(gains):.2f}-{max(gains):.2f}); "
        f"{right} of {made} guesses right, in {sum(t['predicted_n'] for t in drafted)} tokens"
    )


def real(cache: Path) -> None:
    """SmolLM2 with and without drafts: copying code greedily, and writing with its own sampling."""
    prompt = f"```python\n{CODE}\n```\nThe same code again:\n```python\n{CODE[:150]}"
    copies = [{"prompt": prompt, "max_tokens": 256, "temperature": 0}] * ROUNDS
    asks = [{"role": "user", "content": f"Write about {topic}."} for topic in TOPICS]
    essays = [{"messages": [asks[i % 3]], "max_tokens": 200, "seed": i} for i in range(2 * ROUNDS)]
    with Server(SMOLLM, cache / "a", "--draft", "none") as off, Server(SMOLLM, cache / "b") as on:
        report("copying code", *in_turns([off, on], copies, "/v1/completions"))
        report("free prose", *in_turns([off, on], essays, "/v1/chat/completions"))


def forced(cache: Path, model: str, flags: list[str]) -> None:
    """Forced output that copies its prompt, one server at a time."""

    def run(*drafting: object) -> list[Json]:
        with Server(model, cache, "--allow-forced-output", *flags, *drafting) as server:
            text = server.filler(400, 1)
            body = {"prompt": text, "max_tokens": 256, "qwarm_force": {"text": text}}
            return [server.post("/v1/completions", body)["timings"] for _ in range(3)]

    def pass_ms(timings: list[Json]) -> float:
        passes = [t["predicted_n"] - 1 - t.get("draft_n_accepted", 0) for t in timings]
        return float(
            statistics.median(t["predicted_ms"] / n for t, n in zip(timings, passes, strict=True))
        )

    plain = run("--draft", "none")
    for tokens in (2, 4, 8):
        cost = pass_ms(run("--draft", "lookup", "--draft-tokens", tokens - 1))
        print(f"verifying {tokens} tokens: {cost:.2f} ms, {cost / pass_ms(plain):.2f} steps")
    report("with lengths that adapt", plain, run("--draft", "lookup"))


def window(cache: Path) -> None:
    """SmolLM2's perplexity on the tokens from 4,096 to 7,168 of Python's own modules."""
    texts = [inspect.getsource(module) for module in (argparse, inspect)]
    for size in (0, 2048, 512):
        logprobs: list[float] = []
        with Server(SMOLLM, cache, "--attention-window", size, "--disable-prefix-cache") as server:
            for text in texts:
                body = {
                    "prompt": server.tokens(text)[:7168],
                    "echo": True,
                    "logprobs": 0,
                    "max_tokens": 0,
                }
                choice = server.post("/v1/completions", body)["choices"][0]
                logprobs += choice["logprobs"]["token_logprobs"][4096:]
        print(f"window {size or 'off'}: perplexity {math.exp(-statistics.mean(logprobs)):.2f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        match sys.argv[1:]:
            case ["real"]:
                real(Path(folder))
            case ["window"]:
                window(Path(folder))
            case ["forced", model, *flags]:
                forced(Path(folder), model, flags)
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main()
