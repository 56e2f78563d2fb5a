"""Prefill, decode and peak memory beside llama.cpp, on the same GGUF files of random weights.

PYTHONPATH=.:tests build/venv/bin/python bench/against_llama.py LLAMA_CPP_BIN_FOLDER GGUF_FOLDER

For each row, llama-bench runs at each of its settings and qwarm runs after each. The table has
llama.cpp's best figure and qwarm's median. Every single figure goes to standard error.
"""

import argparse
import itertools
import json
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bench.random_gguf import SHAPES, ensure_file

from harness.server import ROOT, Json, Server

MIXES = ("Q4_0", "Q4_K_M", "IQ3_XXS")
PHASES = ("prefill", "decode")
DENSE_PREFILL_TARGET, MOE_PREFILL_TARGET, DECODE_TARGET = 1.7, 2.0, 1.4
CODEBOOK_TARGET = 1.2  # For both phases in IQ3_XXS.
BANDWIDTH_TARGET = 0.85  # Meets the decode target as well.
MEMORY_TARGET = 1.1  # Times the file, besides KV and state.


@dataclass(frozen=True)
class Setting:
    repack: int
    flash: str

    def __str__(self) -> str:
        return f"repack {self.repack}, fa {self.flash}"


@dataclass
class Row:
    shape: str
    mix: str
    path: Path
    depth: int
    ours: list[Json] = field(default_factory=list)
    theirs: dict[Setting, dict[str, float]] = field(default_factory=dict)

    def best(self, phase: str) -> Setting:
        return max(self.theirs, key=lambda setting: self.theirs[setting][phase])

    def median(self, key: str) -> float:
        return float(statistics.median(run[key] for run in self.ours))


def commas(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def run_qwarm(args: argparse.Namespace, row: Row) -> Json:
    flags = f"--depth {row.depth} --prefill {args.prefill} --decode {args.decode}".split()
    command = [str(ROOT / "build" / "bench_speed"), str(row.path), *flags, *qwarm_flags(args)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return dict(json.loads(done.stdout))


def qwarm_flags(args: argparse.Namespace) -> list[str]:
    threads = ["--threads", str(args.threads)] if args.threads else []
    return ["--backend", "cpu", *threads] + (
        ["--cpu-kernels", args.cpu_kernels] if args.cpu_kernels else []
    )


def run_llama(
    args: argparse.Namespace, row: Row, flash: str, repacks: list[int]
) -> Iterator[tuple[Setting, dict[str, float]]]:
    """The speeds at each repack setting. llama-bench is suspended while the caller times qwarm.

    It keeps the KV and state of a depth from one test to the next, even across models. So a thin
    model goes first, and reaches the depth in a fraction of the time."""
    models = [row.path]
    if row.depth:
        thin = SHAPES[row.shape].thin()
        models.insert(0, ensure_file(args.llama, args.folder, f"{row.shape}-thin", thin, "Q4_0"))
    # The delay comes before each test, so the signal never arrives while a clock runs.
    flags = f"-p {args.prefill} -n {args.decode} -d {row.depth} -t {row.ours[0]['threads']} "
    flags += f"-fa {flash} --repack {commas(repacks)} -r {args.repetitions} -o jsonl --delay 1"
    command = [str(args.llama / "llama-bench"), "-m", commas(models), *flags.split()]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        assert process.stdout
        tests = (t for t in map(json.loads, process.stdout) if t["model_filename"] == str(row.path))
        try:
            for prefill, decode in zip(tests, tests, strict=False):
                process.send_signal(signal.SIGSTOP)
                assert prefill["n_prompt"] and decode["n_gen"]
                speeds = {"prefill": prefill["avg_ts"], "decode": decode["avg_ts"]}
                yield Setting(int(decode["repack"]), flash), speeds
                process.send_signal(signal.SIGCONT)
            process.wait()
        finally:
            process.kill()
        if process.returncode != 0:
            log.seek(0)
            sys.exit(f"llama-bench failed:\n{log.read()}")


def report(row: Row, who: object, speeds: Json) -> None:
    figures = ", ".join(f"{phase} {speeds[phase]:.1f}" for phase in PHASES)
    print(f"{row.shape} {row.mix} at {row.depth}: {who}: {figures}", file=sys.stderr, flush=True)


def measure(args: argparse.Namespace, row: Row, repacks: list[int]) -> None:
    def our_turn() -> None:
        row.ours.append(run_qwarm(args, row))
        report(row, "qwarm", row.ours[-1])

    our_turn()
    for flash in args.flash:
        for setting, speeds in run_llama(args, row, flash, repacks):
            row.theirs[setting] = speeds
            report(row, f"llama.cpp, {setting}", speeds)
            our_turn()


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def speed_line(row: Row) -> str:
    cells = [row.shape, row.mix, f"{row.depth:,}"]
    ratios = {}
    for phase in PHASES:
        best = row.best(phase)
        ours, theirs = row.median(phase), row.theirs[best][phase]
        ratios[phase] = ours / theirs
        cells += [f"{ours:.1f}", f"{theirs:.1f} ({best})", f"{ratios[phase]:.2f}"]
    bandwidth = max(run["read_bytes_per_second"] for run in row.ours)
    share = row.median("decode") * row.median("decode_bytes") / bandwidth
    target = MOE_PREFILL_TARGET if SHAPES[row.shape].experts else DENSE_PREFILL_TARGET
    decode_target = DECODE_TARGET
    if row.mix.startswith("IQ"):
        target = decode_target = CODEBOOK_TARGET
    cells += [f"{share:.0%} of {bandwidth / 1e9:.1f} GB/s", verdict(ratios["prefill"] >= target)]
    cells += [verdict(ratios["decode"] >= decode_target or share >= BANDWIDTH_TARGET)]
    return f"| {' | '.join(cells)} |"


def peak_memory(args: argparse.Namespace, row: Row, *flags: str) -> tuple[int, int]:
    """Bytes and tokens, from loading to the end of one request."""
    prompt = random.Random(0).choices(range(SHAPES[row.shape].vocab), k=args.memory_tokens)
    with (
        tempfile.TemporaryDirectory() as cache,
        Server(row.path, Path(cache), *qwarm_flags(args), *flags) as server,
    ):
        answer = server.post("/v1/completions", {"prompt": prompt, "max_tokens": 8})
        server.await_idle()
        return server.peak_memory(), answer["usage"]["total_tokens"]


def memory_line(args: argparse.Namespace, row: Row) -> str:
    bare, tokens = peak_memory(args, row, "--disable-prefix-cache")
    stored, _ = peak_memory(args, row)
    sizes, file = row.ours[0], row.path.stat().st_size
    sequence = tokens * sizes["kv_row_bytes"] + sizes["state_bytes"]
    limit = MEMORY_TARGET * file + sequence
    cells = [f"{size / 2**20:,.0f}" for size in (file, sequence, limit)]
    cells += [f"{peak / 2**20:,.0f}, {verdict(peak <= limit)}" for peak in (bare, stored)]
    return f"| {row.shape} | {row.mix} | {tokens:,} | {' | '.join(cells)} |"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="holds llama-bench and llama-quantize")
    parser.add_argument("folder", type=Path, help="keeps the GGUF files, 10 GB, between runs")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["0.8B", "35B-A3B:8"])
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=MIXES[:2])
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 8000])
    parser.add_argument("--flash", nargs="+", choices=("on", "off"), default=["on", "off"])
    parser.add_argument("--prefill", type=int, default=512, help="tokens")
    parser.add_argument("--decode", type=int, default=48, help="tokens")
    parser.add_argument("--repetitions", type=int, default=1, help="of each test of llama-bench")
    parser.add_argument("--memory-tokens", type=int, default=2048, help="0 leaves memory out")
    parser.add_argument("--threads", type=int, help="for both sides (qwarm's default)")
    parser.add_argument("--cpu-kernels", help="for qwarm")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    files = {
        (shape, mix): ensure_file(args.llama, args.folder, shape, SHAPES[shape], mix)
        for shape, mix in itertools.product(args.shapes, args.mixes)
    }
    print(
        "| shape | types | depth | prefill: qwarm | llama.cpp | ratio | decode: qwarm | llama.cpp "
        "| ratio | qwarm's share of bandwidth | prefill target | decode target |\n|" + "-|" * 12
    )
    memory = []
    for (shape, mix), path in files.items():
        repacks = [1, 0]
        for depth in sorted(args.depths):
            row = Row(shape, mix, path, depth)
            measure(args, row, repacks)
            print(speed_line(row), flush=True)
            # Repacking does not touch attention, so a setting that lost will lose deeper too.
            repacks = sorted({row.best(phase).repack for phase in PHASES}, reverse=True)
        if args.memory_tokens:
            memory.append(memory_line(args, row))
    print(f"\nTokens a second on {row.ours[0]['threads']} threads, with {row.ours[0]['kernels']}.")
    if memory:
        print(
            "\n| shape | types | tokens | file, MiB | KV and state | limit | no store | with it |"
        )
        print("|" + "-|" * 8, *memory, sep="\n")


if __name__ == "__main__":
    main()
