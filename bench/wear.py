"""What the store writes, and what it saves, where a snapshot is as large as on Qwen3.5-122B.

PYTHONPATH=.:tests build/venv/bin/python bench/wear.py [TRACE...]

Without traces it paces three conversations, which takes eight minutes of mostly sleep. With traces
from `qwarm serve --record` it replays them (on Linux). It counts bytes and tokens, and no time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.timing import say

from harness.models import Hybrid, write_hybrid
from harness.server import BINARY, SMOLLM, Server, run

ROW_BYTES = 1024
TURNS, TURN_TOKENS = 30, 1800
PAUSE_SECONDS = 16  # A conversation counts as idle after 15.
FLAGS = ["--attention-window", "64", "--threads", "1"]  # The window only makes it quicker.
TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}
CALL = "<tool_call>\n<function=read>\n</function>\n</tool_call>"


def write_model(folder: Path) -> Path:
    """Its snapshot takes the bytes of 6,300 tokens."""
    shape = Hybrid(hidden=64, heads=1, kv_heads=1, key_heads=1, value_heads=32, vocab=49152)
    write_hybrid(folder, shape)
    tokenizer = Path(run("pull", SMOLLM).stdout.strip()) / "tokenizer.json"
    (folder / "tokenizer.json").write_bytes(tokenizer.read_bytes())
    return folder


def converse(model: Path, cache: Path, role: str, pause: float) -> str:
    with Server(model, cache, "--allow-forced-output", *FLAGS) as server:
        messages, computed = [say("system", server.filler(2000, 0)), say("user", "Begin.")], 0
        force = {"text": CALL if role == "tool" else "Noted.", "reasoning": "On."}
        for turn in range(TURNS):
            answer = server.chat(messages, tools=[TOOL], qwarm_force=force)
            computed += answer["timings"]["prompt_n"]
            text = server.filler(TURN_TOKENS, turn + 1)
            messages += [answer["choices"][0]["message"], say(role, text)]
            time.sleep(pause)
    tokens = answer["usage"]["total_tokens"]
    wear = sum(file.stat().st_size for file in cache.glob("*.s*")) / (tokens * ROW_BYTES)
    return (
        f"{role} turns {pause} s apart, then a stop: wrote {wear:.2f} times the KV of {tokens} "
        f"tokens, computed {computed}"
    )


def replay(model: Path, traces: list[str]) -> None:
    command = [BINARY, "bench", "replay", *traces, "--model", str(model), "--json", *FLAGS]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        report = json.load(process.stdout)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        written = int(Path(f"/proc/{process.pid}/io").read_text().split("wchar:")[1].split()[0])
    print(report["total"], f"{written / 2**20:.0f} MiB written", sep="\n")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(3) as pool:
        folder = Path(name)
        model = write_model(folder / "model")
        if sys.argv[1:]:
            replay(model, sys.argv[1:])
            return
        paces = ("user", 0), ("user", PAUSE_SECONDS), ("tool", PAUSE_SECONDS)
        runs = [pool.submit(converse, model, folder / str(i), *p) for i, p in enumerate(paces)]
        for each in runs:
            print(each.result())


if __name__ == "__main__":
    main()
