"""Figures that need the whole server.

PYTHONPATH=.:tests build/venv/bin/python bench/serving.py [PART...]

The parts are restart, front, flood, interrupt, scrape and scale.
"""

import json
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from bench.timing import drop_from_page_cache, first_token, say

from harness.models import Hybrid, write_hybrid
from harness.server import ROOT, SMOLLM, Json, Server, events, prose, run

CHAT = "/v1/chat/completions"
MIB = 1 << 20


def restart(cache: Path) -> None:
    """A 16,000-token conversation on the 0.8B shape at 4 bits, cold and after a restart."""
    with Server("random:0.8B", cache, "--quantize", 4) as server:
        weights = float(server.await_log(r"([\d.]+) MiB of weights")[1])
        messages = [say("user", server.filler(16_000, 1))]
        cold, timings = first_token(server, messages)
        needed = weights + timings["prompt_n"] * 12 / 1024 + 19.3
        peak = server.peak_memory() / MIB
        print(f"cold: {timings['prompt_n']} tokens in {cold / 1000:.2f} s")
        print(f"peak memory: {peak:.0f} MiB, {peak / needed:.2f} times weights, KV and state")
        server.restart()
        drop_from_page_cache(cache)
        messages += [say("assistant", "Noted."), say("user", server.filler(50, 2))]
        warm, timings = first_token(server, messages)
        print(f"next turn, after a restart: {timings['prompt_n']} tokens in {warm / 1000:.2f} s")
        print(f"the restore took {timings['restore_ms']:.0f} ms; {cold / warm:.0f} times sooner")


TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}


def tool_step(number: int, text: str) -> list[Json]:
    call = {
        "id": f"c{number}",
        "function": {"name": "read", "arguments": f'{{"path": "{number}.c"}}'},
    }
    reply = {"role": "assistant", "reasoning_content": prose(40, number), "tool_calls": [call]}
    return [reply, {"role": "tool", "tool_call_id": f"c{number}", "content": text}]


def front(cache: Path) -> None:
    """Parsing, rendering, tokenizing and matching 130,000 tokens: a tool loop over qwarm's own
    sources, with SmolLM2's real tokenizer on a model so small that the back end takes no time."""
    small = Hybrid(layers=1, hidden=64, key_heads=1, value_heads=1, vocab=49152)
    model = write_hybrid(cache / "model", small)
    tokenizer = Path(run("pull", SMOLLM).stdout.strip()) / "tokenizer.json"
    (model / "tokenizer.json").write_bytes(tokenizer.read_bytes())
    sources = "".join(path.read_text() for path in sorted(ROOT.glob("src/*/*.c")))
    with Server(model, cache / "store", "--allow-forced-output") as server:
        messages, count = [say("user", "Read the sources.")], 0
        force = {
            "text": "<tool_call>\n<function=read>\n</function>\n</tool_call>",
            "reasoning": "On.",
        }
        seconds = []
        while count < 130_000:
            body = json.dumps(
                {"messages": messages, "tools": [TOOL], "qwarm_force": force}
            ).encode()
            start = time.monotonic()
            answer = server.post(CHAT, body)
            timings, count = answer["timings"], answer["usage"]["prompt_tokens"]
            seconds.append(
                time.monotonic() - start - (timings["prompt_ms"] + timings["predicted_ms"]) / 1000
            )
            at = len(seconds) * 2000
            messages += [answer["choices"][0]["message"], say("tool", sources[at : at + 2000])]
        print(
            f"{count} tokens in {len(messages)} messages: everything but the back end takes "
            f"{1000 * statistics.median(seconds[-5:]):.1f} ms a request"
        )


def flood(cache: Path) -> None:
    """Hostile sizes, with the server's address space capped at 2 GiB."""
    texts = {
        "one letter": "a",
        "spaces": " ",
        "newlines": "\n",
        "marks": "\u0301\u0323",
        "digits": "1",
    }
    bodies: dict[str, Json] = {}
    for size in (8, 15, 60):
        for name, unit in texts.items():
            text = unit * (size * 10**6 // len(unit.encode()))
            bodies[f"{size} MB of {name}"] = {"messages": [say("user", f"x{text}x")]}
    letters = os.urandom(8 * 10**6).translate(bytes(97 + i % 26 for i in range(256))).decode()
    bodies["8 MB of random letters"] = {"messages": [say("user", letters)]}
    bodies["2 million empty objects"] = {"messages": [{}] * 2_000_000}
    bodies["499,000 empty lists"] = {"x": [[]] * 499_000}
    bodies["499,000 empty objects"] = {"x": [{}] * 499_000}
    bodies["70 MB"] = {"messages": [say("user", "a" * 70 * 10**6)]}
    with Server(SMOLLM, cache) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (2 << 30, 2 << 30))
        for name, body in bodies.items():
            data = json.dumps(body, ensure_ascii=False).encode()
            start = time.monotonic()
            status, answer = server.request("POST", CHAT, data)
            seconds = time.monotonic() - start
            print(f"{name}: {status} after {seconds:.2f} s, {answer['error']['message'][:50]}")
        print(f"peak memory: {server.peak_memory() / MIB:.0f} MiB")


def interrupt(cache: Path) -> None:
    """Hanging up in a 40,000-token tool loop, and speaking again at once."""
    with Server("random:tiny", cache) as server:
        messages = [say("user", "Read the files.")]
        for number in range(40):
            messages += tool_step(number, server.filler(900, number))
        body = {"messages": messages, "tools": [TOOL], "stream": True, "ignore_eos": True}
        with server.open("POST", CHAT, body) as response:
            next(c for c in events(response) if c["choices"][0]["delta"].get("reasoning_content"))
        timings = server.chat([*messages, say("user", "Stop.")], tools=[TOOL])["timings"]
        print(f"after an interrupt: {timings['cache_n']} reused, {timings['prompt_n']} computed")


def scrape(cache: Path) -> None:
    """/metrics on new connections, while the 0.8B shape prefills on every core."""
    with Server("random:0.8B", cache, "--quantize", 4) as server:
        body = {"messages": [say("user", server.filler(16_000, 1))], "stream": True}
        times = []
        with server.open("POST", CHAT, body):
            for _ in range(500):
                time.sleep(0.02)
                start = time.monotonic()
                with server.open("GET", "/metrics") as response:
                    assert b"qwarm_requests_running 1" in response.read()
                times.append(1000 * (time.monotonic() - start))
        times.sort()
        print(f"median {times[250]:.1f} ms, 99th percentile {times[494]:.1f}, most {times[-1]:.1f}")


def scale(cache: Path) -> None:
    """Counting new text at the usual sizes, and at ten and a hundred times those."""

    def turn(seed: float, result: str) -> list[Json]:
        call = {"type": "tool_use", "id": f"c{seed}", "name": "t0", "input": {"path": f"{seed}"}}
        answer = {"type": "tool_result", "tool_use_id": f"c{seed}", "content": result}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]

    def body(what: str, n: int, seed: int) -> Json:
        messages = [say("user", f"Task {seed}")]
        for i in range(n // 2 if what == "messages" else 0):
            messages += turn(i, prose(40, seed * n + i))
        if what == "bytes of a result":
            messages += turn(0, prose(n // 4, seed)[:n])
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        tools = [
            {"name": f"t{i}", "description": prose(200, seed * n + i), "input_schema": schema}
            for i in range(n if what == "tools" else 1)
        ]
        return {"messages": messages, "tools": tools}

    sizes = {"messages": 200, "tools": 20, "bytes of a result": 50_000}
    for what, usual in sizes.items():
        for n in (usual, 10 * usual, 100 * usual):
            with Server(SMOLLM, cache) as server:
                Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
                before, times = server.peak_memory(), []
                for seed in range(5):
                    data = json.dumps(body(what, n, seed)).encode()
                    start = time.monotonic()
                    server.post("/v1/messages/count_tokens", data)
                    times.append(1000 * (time.monotonic() - start))
                grown = (server.peak_memory() - before) / MIB
            print(f"{n} {what}: {statistics.median(times):.1f} ms, {grown:.1f} MiB")


def main() -> None:
    for part in (restart, front, flood, interrupt, scrape, scale):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))


if __name__ == "__main__":
    main()
