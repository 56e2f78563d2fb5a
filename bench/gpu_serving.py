"""Figures that need the whole server on a GPU, with random weights at full size.

PYTHONPATH=.:tests python3 bench/gpu_serving.py [follow_up|repeated|contexts]

The store goes in the system's temporary folder; set TMPDIR to time another disk.
"""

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
ROUNDS = 7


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


def follow_up(cache: Path) -> None:
    """64 more tokens on 130,000: live, and after a restart with the store on disk only."""
    with Server(LARGE, cache, *CUDA) as server:
        messages = [say("user", server.filler(130_000, 0))]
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
        for _ in range(ROUNDS):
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


def main() -> None:
    for part in (follow_up, repeated, contexts):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(Path(folder))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
