"""The MLX back end's speeds beside mlx-lm's, and a server's beside those that qMLX published.
`make mac-check` runs it."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

from harness.server import BINARY, ROOT, Json, Server

PUBLISHED_FOR = "mlx-community/Qwen3.5-122B-A10B-4bit"
PEER_PYTHON = ROOT / "build/mlx/venv/bin/python"
REPLY_TOKENS = 128
LONG_WAIT_SECONDS = 4 * 3600


def ask(server: Server, messages: list[Json], tokens: int = 1) -> tuple[float, Json]:
    """The seconds until the whole answer, and its timings."""
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    connection = server.connect()
    connection.timeout = LONG_WAIT_SECONDS
    start = time.monotonic()
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    answer = json.load(connection.getresponse())
    connection.close()
    if "timings" not in answer:
        raise SystemExit(f"the server answered {answer}")
    return time.monotonic() - start, answer["timings"]


def prompt(server: Server, tokens: int, seed: int) -> list[Json]:
    return [{"role": "user", "content": server.filler(tokens, seed)}]


def show(what: str, ours: str, theirs: str) -> None:
    print(f"{what:52} {ours:>14} {theirs:>14}", flush=True)


def speeds(server: Server, depth: int, prefill: int, decode: int) -> None:
    timings = ask(server, prompt(server, depth, depth), REPLY_TOKENS)[1]
    for phase, key, theirs in (("prefill", "prompt", prefill), ("decode", "predicted", decode)):
        ours = timings[f"{key}_per_second"]
        show(f"{phase}, a prompt of {depth:,} tokens", f"{ours:.0f} tokens/s", f"{theirs} tokens/s")


def repeat(server: Server, depth: int) -> None:
    messages = prompt(server, depth, depth)
    show(f"a prompt of {depth:,} tokens, cold", f"{ask(server, messages)[0]:.2f} s", "88 s")
    server.restart()
    ask(server, prompt(server, 50, 0))
    show("the same again, after a restart", f"{ask(server, messages)[0]:.2f} s", "0.64 s")


def next_turn(server: Server, depth: int) -> None:
    messages = prompt(server, depth, depth)
    ask(server, messages)
    server.restart()
    ask(server, prompt(server, 50, 0))
    messages += [{"role": "assistant", "content": "Noted."}, *prompt(server, 50, 1)]
    seconds, timings = ask(server, messages)
    what = f"{timings['prompt_n']} tokens on {timings['cache_n']:,}, after a restart"
    show(what, f"{seconds:.2f} s", "2.6 s for 67")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3.5-0.8B")
    parser.add_argument("--shrink", type=int, default=1, help="divides every prompt's length")
    args = parser.parse_args()
    # In the foreground, where a download shows its progress and has all the time it needs.
    if "/" in args.model and not Path(args.model).exists():
        subprocess.run([BINARY, "pull", args.model], check=True, stdout=subprocess.DEVNULL)
    sizes = f"--depth={65536 // args.shrink}", f"--prefill={2048 // args.shrink}"
    comparison = [PEER_PYTHON, ROOT / "bench/against_mlx_lm.py", args.model, *sizes]
    subprocess.run(comparison, check=True)
    with (
        tempfile.TemporaryDirectory(dir=ROOT / "build") as cache,
        Server(args.model, Path(cache), "--backend", "mlx", "--draft", "none") as server,
    ):
        print(server.log)
        print(f"qMLX's figures are for {PUBLISHED_FOR} on an M3 Ultra.\n")
        show("", "qwarm, here", "qMLX")
        ask(server, prompt(server, 200, 0), 8)  # Compiles the kernels.
        speeds(server, 2000 // args.shrink, 700, 55)
        speeds(server, 64000 // args.shrink, 386, 28)
        repeat(server, 32000 // args.shrink)
        next_turn(server, 168000 // args.shrink)


if __name__ == "__main__":
    main()
