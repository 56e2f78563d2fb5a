"""Figures that need the whole server on a GPU, with random weights at full size.

PYTHONPATH=.:tests python3 bench/gpu_serving.py [follow_up|million|repeated|contexts|limits]

The store goes in the system's temporary folder; set TMPDIR to time another disk.
"""

import math
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.timing import checkpoint_files, drop_from_page_cache, first_token, say

from harness.server import Json, Server

LARGE, SMALL = "random:122B-A10B", "random:35B-A3B"
CUDA = ("--backend", "cuda")


def plain_read_ms(cache: Path) -> tuple[float, int]:
    """Of the files that the newest checkpoint needs: the faster of direct and buffered reads."""
    files = checkpoint_files(cache)
    newest = max((f for f in files if f.suffix != ".seg"), key=lambda f: f.stat().st_mtime_ns)
    files = [f for f in files if f.suffix == ".seg"] + [newest]
    buffer = mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    times = []
    for flag in (os.O_DIRECT, 0):
        drop_from_page_cache(cache)
        start = time.monotonic()
        for path in files:
            descriptor = os.open(path, os.O_RDONLY | flag)
            while os.readv(descriptor, [buffer]) == len(buffer):
                pass
            os.close(descriptor)
        times.append(1000 * (time.monotonic() - start))
    return min(times), sum(f.stat().st_size for f in files)


def follow_up(cache: Path, model: str = LARGE, depth: int = 130_000, rounds: int = 7) -> None:
    """64 more tokens: live, and after a restart with the store on disk only."""
    with Server(model, cache, *CUDA) as server:
        messages = [say("user", server.filler(depth, 0))]
        ms, timings = first_token(server, messages)
        print(f"cold: {timings['prompt_n']} tokens in {ms / 1000:.1f} s")

        def turn() -> tuple[float, Json]:
            messages.extend(
                [say("assistant", "Noted."), say("user", server.filler(45, len(messages)))]
            )
            return first_token(server, messages)

        turns = [turn() for _ in range(7)]
        live = statistics.median(ms for ms, _ in turns)
        print(
            f"live: {turns[-1][1]['prompt_n']} more tokens in {live:.0f} ms "
            f"(median; {min(ms for ms, _ in turns):.0f} to {max(ms for ms, _ in turns):.0f}), "
            f"{statistics.median(t['prompt_ms'] for _, t in turns):.0f} of them in prefill"
        )
        for _ in range(rounds):
            server.restart()
            plain, size = plain_read_ms(cache)
            drop_from_page_cache(cache)
            ms, timings = turn()
            print(
                f"after a restart: {timings['prompt_n']} tokens in {ms:.0f} ms, "
                f"{timings['restore_ms']:.0f} of them restoring; plain reads of "
                f"{size / 1e9:.2f} GB take {plain:.0f} ms; "
                f"the restart adds {(ms - live) / plain:.2f} times that"
            )


def million(cache: Path) -> None:
    follow_up(cache, "random:Qwen4-35B-A3B", 1_000_000, rounds=1)


def repeated(cache: Path) -> None:
    """The same prompt of 32,000 tokens, four ways; then how fast replies stream."""
    with Server(LARGE, cache, *CUDA) as server:
        messages = [say("user", server.filler(32_000, 1))]
        for way in ("cold", "live", "from the page cache", "from disk"):
            if way.startswith("from"):
                server.restart()
            if way == "from disk":
                drop_from_page_cache(cache)
            ms, timings = first_token(server, messages)
            print(f"32,000 tokens, {way}: {ms:.0f} ms, {timings['prompt_n']} computed")
        for prompt in ([say("user", "Hi")], messages):
            timings = server.chat(prompt, temperature=1, max_tokens=512, ignore_eos=True)["timings"]
            depth = timings["cache_n"] + timings["prompt_n"]
            print(f"sampling at depth {depth}: {timings['predicted_per_second']:.0f} tokens/s")


def used_mib() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(
        subprocess.run(
            query, capture_output=True, text=True, check=True, timeout=10
        ).stdout.split()[0]
    )


def contexts(cache: Path) -> None:
    """Each model runs to the last token of the context that it announces."""
    for model, flags in ((LARGE, ()), (SMALL, ("--memory-limit", "24G"))):
        with Server(model, cache / model, *CUDA, *flags) as server:
            context = int(server.await_log(r"a context of (\d+) tokens")[1])
            prompt = [i * i % 1000 for i in range(context - 64)]
            body = {"prompt": prompt, "max_tokens": 1000, "ignore_eos": True}
            answer = server.post("/v1/completions", body)
            timings, total = answer["timings"], answer["usage"]["total_tokens"]
            print(
                f"{' '.join((model, *flags))}: {total} tokens of a context of {context}, in "
                f"{used_mib()} MiB; prefill {timings['prompt_per_second']:.0f} tokens/s, decode "
                f"at the end {timings['predicted_per_second']:.0f}"
            )
            assert total >= context - 1


def limits(cache: Path) -> None:
    """With the experts on the host, no bit depends on the limit or on what is cached."""

    def reply(server: Server, messages: list[Json]) -> tuple[list[float], int]:
        settings = {"max_tokens": 100, "ignore_eos": True, "temperature": 1, "seed": 1}
        answer = server.chat(messages, logprobs=True, **settings)
        entries = answer["choices"][0]["logprobs"]["content"]
        return [entry["logprob"] for entry in entries], answer["timings"]["cache_n"]

    def same(what: str, got: tuple[list[float], int], want: list[float]) -> None:
        assert len(want) == 100 and all(map(math.isfinite, want)) and got[0] == want, what
        print(f"{what}: the same 100 log-probabilities, with {got[1]} tokens restored")

    with Server(SMALL, cache, *CUDA, "--gpu-memory", "8G", "--ctx-size", 131_072) as server:
        messages = [say("user", server.filler(3000, 0))]
        want, _ = reply(server, messages)
        same("8 GiB, with a warm expert cache", reply(server, messages), want)
        prompt = [i * i % 1000 for i in range(131_072 - 100)]
        body = {"prompt": prompt, "max_tokens": 1000, "ignore_eos": True}
        answer = server.post("/v1/completions", body)
        timings = answer["timings"]
        print(
            f"8 GiB: {answer['usage']['total_tokens']} tokens in {used_mib()} MiB; prefill "
            f"{timings['prompt_per_second']:.0f} tokens/s, decode at the end "
            f"{timings['predicted_per_second']:.0f}"
        )
    with Server(SMALL, cache, *CUDA, "--gpu-memory", "12G") as server:
        same("12 GiB, from that checkpoint", reply(server, messages), want)
        server.post("/v1/cache/clear")
        same("12 GiB, computed again", reply(server, messages), want)


def main() -> None:
    for part in (follow_up, million, repeated, contexts, limits):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
