"""qwarm's server beside llama-server on a GPU, on the same GGUF files of random weights.

PYTHONPATH=.:tests python3 bench/gpu_peers.py LLAMA_BIN_FOLDER WORK_FOLDER CASE...

A case is MODEL[:LAYERS][@GIB][,skewed][,desktop], such as 35B, 35B@12,skewed or 122B:16@24.

  MODEL    35B, 122B, Qwen4-35B, Flash-Next, 27B or 27B-IQ3
  LAYERS   cuts the model for both servers; 122B and Flash-Next have 12 unless this says otherwise
  GIB      caps the GPU's memory. A cut model gets less, so that it keeps the same share resident
  skewed   routes with the published hit rates of an LRU cache, and not evenly
  desktop  6 threads and AVX2, with the llama.cpp of --desktop

The work folder holds one model at a time, so put a model's cases together; /dev/shm is the fastest.
qwarm's store goes in the system's temporary folder. A ratio above 1 means that qwarm is faster.
"""

import argparse
import math
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
import urllib.error
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from bench.agents import Client, Workload, crowd_rate, decode_rate, follow_up_ms, prefill_rate
from bench.gpu_serving import used_mib
from bench.random_gguf import SHAPES, Shape, stock_types, stored_bytes, tensors, write_file
from bench.skewed_router import calibrate, write_routers
from gguf import GGMLQuantizationType as Type

from harness.server import BINARY

MIB = 1 << 20
CONTEXT = 20_480
DRIVER_MIB = 768  # What qwarm allows for it; llama.cpp's estimate of its own memory leaves it out.
BUFFERS_MIB = 2048  # Roughly a prefill's, in either server. Cutting layers does not shrink them.
FOLLOW_UP = "follow-up, ms"
LLAMA_SETTINGS = ("layers", "cache", "cache+cpu")
# The lines of a log that say where the weights went.
NOTES = re.compile(
    r"\S+ \S+ of [\w ]+ in host memory.*|MoE cache size.*|(?<=llama_moe_cache: ).*hit rate.*"
)

Figures = dict[str, float]


@dataclass(frozen=True)
class Model:
    shape: str
    mix: str = "Q4_0"
    layers: int = 0  # 0 is all of them.
    published: tuple[float, float] | None = None  # A share of the experts, and its LRU hit rate.
    parts: tuple[str, ...] = ("decode", "prefill")  # When it is wholly on the GPU.


MODELS = {
    "35B": Model(
        "35B-A3B", published=(0.37, 0.84), parts=("decode", "follow-up", "prefill", "agents")
    ),
    "122B": Model("122B-A10B", layers=12, published=(0.16, 0.54)),
    "Qwen4-35B": Model("Qwen4-35B-A3B"),
    "Flash-Next": Model("Flash-Next", layers=12, published=(0.25, 0.81)),
    "27B": Model("27B", "Q4_K_M"),
    "27B-IQ3": Model("27B", "IQ3_XXS"),
}


@dataclass(frozen=True)
class Case:
    model: Model
    layers: int
    cap_gib: float  # 0 is no cap.
    skewed: bool
    desktop: bool

    @property
    def title(self) -> str:
        words = [f"{self.model.shape} {self.model.mix}"]
        if self.layers != SHAPES[self.model.shape].layers:
            words.append(f"cut to {self.layers} of {SHAPES[self.model.shape].layers} layers")
        words += [f"as in {self.cap_gib:g} GiB"] * (self.cap_gib > 0)
        return ", ".join(words + ["skewed"] * self.skewed + ["desktop"] * self.desktop)


def parse_case(text: str) -> Case:
    found = re.fullmatch(r"([\w-]+)(?::(\d+))?(?:@([\d.]+))?((?:,skewed|,desktop)*)", text)
    if not found or found[1] not in MODELS:
        raise argparse.ArgumentTypeError(f"there is no case '{text}'")
    model = MODELS[found[1]]
    layers = int(found[2] or model.layers or SHAPES[model.shape].layers)
    case = Case(model, layers, float(found[3] or 0), "skewed" in found[4], "desktop" in found[4])
    if layers % 4 or not layers:
        raise argparse.ArgumentTypeError(f"'{text}': layers come in fours")
    if case.skewed and not model.published:
        raise argparse.ArgumentTypeError(f"'{text}': that model has no published hit rates")
    return case


@dataclass(frozen=True)
class File:
    path: Path
    shape: Shape
    types: dict[str, Type]

    def mib(self, pattern: str) -> float:
        """Of the tensors whose names match."""
        matches = (
            (name, dims) for name, dims in tensors(self.shape).items() if re.search(pattern, name)
        )
        return sum(stored_bytes(dims, self.types[name]) for name, dims in matches) / MIB

    @property
    def movable(self) -> str:
        """Matches the tensors that may stay in the host's memory."""
        return r"_exps\." if self.shape.experts else r"\.ffn_"


def prepare_file(case: Case, args: argparse.Namespace) -> File:
    start = time.monotonic()
    shape = replace(SHAPES[case.model.shape], layers=case.layers)
    if args.table_head_rows:
        shape = replace(shape, table_head_rows=args.table_head_rows)
    if args.tiny:
        shape = replace(
            shape, hidden=512, heads=shape.kv_heads, value_heads=16, ffn=256, vocab=4096
        )
    sizes = f"{case.layers}-{shape.table_head_rows}{'-tiny' * args.tiny}"
    name = f"peers-{case.model.shape}-{sizes}-{case.model.mix}.gguf"
    file = File(args.work / name, shape, stock_types(args.llama, shape, case.model.mix))
    if not file.path.exists():
        for other in args.work.glob("peers-*"):
            other.unlink()
        write_file(file.path, shape, file.types)
    exponent = 0.0
    if case.skewed and case.model.published:
        exponent, rate = calibrate(shape, *case.model.published)
        share = case.model.published[0]
        print(f"In simulation, an LRU cache of {share:.0%} of the experts hits {rate:.0%}.")
    write_routers(file.path, shape, file.types, exponent)
    print(f"{file.path.stat().st_size / 1e9:.1f} GB, ready in {time.monotonic() - start:.1f} s.")
    return file


def scaled_cap_mib(case: Case, file: File) -> int:
    """The cap under which the cut model has the resident share that the whole one has."""
    kept = case.layers / SHAPES[case.model.shape].layers
    fixed = DRIVER_MIB + BUFFERS_MIB + file.mib("^output")
    return round(fixed + kept * (1024 * case.cap_gib - fixed))


@dataclass(frozen=True)
class Launch:
    name: str
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    stop_signal: int = signal.SIGKILL


class Process:
    def __init__(self, launch: Launch, log_path: Path) -> None:
        self.log_path = log_path
        with log_path.open("wb") as log:
            self.child = subprocess.Popen(
                launch.command,
                env=os.environ | launch.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def await_log(self, pattern: str) -> re.Match[str]:
        while True:
            status = self.child.poll()
            if found := re.search(pattern, self.log):
                return found
            if status is not None:
                raise RuntimeError(f"it ended with status {status} before logging '{pattern}'")
            time.sleep(0.02)


@contextmanager
def running(launch: Launch, log_path: Path, seconds: float) -> Iterator[Process]:
    """Kills the process after `seconds`, which ends every wait for it."""
    process = Process(launch, log_path)
    watchdog = threading.Timer(seconds, process.child.kill)
    watchdog.start()
    try:
        yield process
    finally:
        watchdog.cancel()
        for how in (launch.stop_signal, signal.SIGKILL):
            process.child.send_signal(how)
            with suppress(subprocess.TimeoutExpired):
                process.child.wait(10)


class Comparison:
    """One case: its servers' commands, and their figures."""

    def __init__(self, case: Case, file: File, args: argparse.Namespace, scratch: Path) -> None:
        self.case, self.file, self.args, self.scratch = case, file, args, scratch
        self.cap_mib = scaled_cap_mib(case, file) if case.cap_gib else 0
        self.parts = args.parts or (
            ("decode", "follow-up", "prefill") if case.cap_gib else case.model.parts
        )
        self.notes: list[str] = []
        self.llama_fixed_mib: float | None = None

    def tokens(self, count: int) -> int:
        return max(count // 40, 8) if self.args.tiny else count

    def measures(self) -> dict[str, Callable[[Client], float]]:
        """By column. Decode comes first, before long prompts' KV takes memory from the experts."""
        seconds, capped = self.args.part_seconds, bool(self.cap_mib)
        reply = (128 if self.file.shape.experts else 32) * (1 if capped else 4)

        def opened(client: Client) -> list[dict[str, str]]:
            chat = [client.say("user", 100)]
            client.ask(chat, 1)
            return chat

        found: dict[str, Callable[[Client], float]] = {}
        if "decode" in self.parts:
            found["decode"] = lambda client: decode_rate(client, opened(client), reply, seconds)
        if "follow-up" in self.parts:
            found[FOLLOW_UP] = lambda client: follow_up_ms(client, opened(client), seconds / 2)
        for size in ((4000, 8100, 16_000) if capped else (8100,)) * ("prefill" in self.parts):
            found[f"prefill {size // 1000}k"] = partial(
                prefill_rate, tokens=self.tokens(size), seconds=seconds
            )
        sizes = Workload.shared, Workload.own, Workload.reply, Workload.result
        shared, own, answer, result = map(self.tokens, sizes)
        load = Workload(shared, own, answer, result, self.args.turns)
        for count in self.args.agents * ("agents" in self.parts):
            found[f"agents: {count}"] = partial(crowd_rate, count=count, load=load)
        return found

    def qwarm(self) -> Launch:
        command = [BINARY, "serve", str(self.file.path), "--port", "0", "--draft", "none"]
        command += ["--cache-dir", str(self.scratch / "store")]
        command += ["--backend", "cpu" if self.args.no_gpu else "cuda"]
        if self.cap_mib:
            command += ["--gpu-memory", f"{self.cap_mib}M", "--ctx-size", str(CONTEXT)]
        if self.case.desktop:
            command += ["--threads", "6", "--cpu-kernels", "avx2"]
        return Launch("qwarm", command + shlex.split(self.args.qwarm_flags))

    def llama_command(self, *flags: object) -> list[str]:
        """Each agent has a slot with KV of its own, so no prompt needs to be copied to the host."""
        folder = self.args.desktop if self.case.desktop else self.args.llama
        slots = max(self.args.agents) if "agents" in self.parts else 1
        common = f"--host 127.0.0.1 --port 0 -ngl 99 -fa on -np {slots} -no-kvu -lv 4 --no-warmup "
        common += (
            f"-c {slots * self.tokens(CONTEXT) + slots * 1024 * self.args.tiny} --cache-ram 0 "
        )
        common += f"-b {self.args.ubatch} -ub {self.args.ubatch} --skip-chat-parsing "
        common += "-t 6 -tb 6 " * self.case.desktop
        common += "--load-mode none " * bool(self.cap_mib)  # This pins the host's weights.
        words = [folder / "llama-server", "-m", self.file.path, *common.split(), *flags]
        return [*map(str, words), *shlex.split(self.args.llama_flags)]

    def llama_room_mib(self) -> float:
        """What the cap leaves when all movable weights are on the host, by llama.cpp's dry run."""
        if self.llama_fixed_mib is None:
            flag = "--n-cpu-moe" if self.file.shape.experts else "--n-cpu-ffn"
            probe = Launch("dry run", self.llama_command("--fit", "on", flag, self.case.layers))
            try:
                with running(probe, self.scratch / "probe.log", 20) as process:
                    self.llama_fixed_mib = int(process.await_log(r"projected to use (\d+) MiB")[1])
            except RuntimeError as error:
                self.notes.append(f"llama.cpp's dry run failed, so its memory is a guess: {error}")
                weights = self.file.mib("^(blk|output)") - self.file.mib(self.file.movable)
                self.llama_fixed_mib = weights + BUFFERS_MIB
        return self.cap_mib - DRIVER_MIB - self.llama_fixed_mib

    def llama(self, setting: str) -> Launch:
        flags, env = "", {}
        if setting == "layers":
            room = self.llama_room_mib()
            movable, on_host = self.file.movable, self.case.layers
            while (
                on_host
                and (room := room - self.file.mib(rf"^blk\.{on_host - 1}\b.*{movable}")) >= 0
            ):
                on_host -= 1
            flags = f"--n-cpu-{'moe' if self.file.shape.experts else 'ffn'} {on_host}"
            if self.file.shape.experts:
                # A follow-up's experts then run on the CPU; other settings send them to the GPU.
                env["GGML_OP_OFFLOAD_MIN_BATCH"] = "128"
        elif setting.startswith("cache"):
            flags = f"--cpu-moe --moe-cache-mib {max(math.floor(self.llama_room_mib()), 0)}"
            flags += " --moe-cache-cpu-share 0.5" * (setting == "cache+cpu")
        name = f"llama.cpp `{flags}`" if flags else "llama.cpp"
        if self.args.no_gpu:
            flags = re.sub(r"--moe-cache-mib \d+", "--moe-cache-mib 0", flags)
        # It logs its cache's hit rate when it is asked to stop.
        how = signal.SIGTERM if setting.startswith("cache") else signal.SIGKILL
        return Launch(name, self.llama_command("--fit", "off", *flags.split()), env, how)

    def llama_settings(self) -> list[str]:
        if not self.cap_mib:
            return ["whole"]
        return list(self.args.settings) if self.file.shape.experts else ["layers"]

    def time_server(self, launch: Launch, ours: Figures) -> Figures:
        """Prints the server's row, with whatever figures it gave before any failure."""
        start, log_path = time.monotonic(), self.scratch / "server.log"
        figures: Figures = {}
        peak_mib, load_seconds, failure = 0, 0.0, ""
        log_path.write_text("")
        try:
            with running(launch, log_path, self.args.server_seconds) as process:
                url = process.await_log(r"listening on (http://[\d.]+:\d+)\s")[1]
                load_seconds = time.monotonic() - start
                client = Client(url, seed=0, warm_up_words=self.tokens(1400))
                for column, measure in self.measures().items():
                    figures[column] = measure(client)
                    peak_mib = max(peak_mib, self.gpu_mib())
        except Exception as error:
            failure = repr(error)
            if isinstance(error, urllib.error.HTTPError):
                with suppress(OSError):
                    failure += error.read(500).decode(errors="replace")
        times = f"{load_seconds:.0f} + {time.monotonic() - start - load_seconds:.0f}"
        cells = [cell(column, figures, ours) for column in self.measures()]
        print_row(self.case.title, launch.name, f"{peak_mib / 1024:.1f}", *cells, times)
        log = log_path.read_text(errors="replace")
        self.notes += [f"{launch.name}: {note}" for note in NOTES.findall(log)]
        if failure:
            seconds, command = time.monotonic() - start, shlex.join(launch.command)
            tail = "\n".join(line[:200] for line in log.splitlines()[-12:])
            print(
                f"\n```\n{command}\nfailed after {seconds:.0f} s: {failure}\n{tail}\n```",
                flush=True,
            )
        return figures

    def gpu_mib(self) -> int:
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            return 0 if self.args.no_gpu else used_mib()
        return 0

    def run(self) -> None:
        columns = list(self.measures())
        if self.cap_mib:
            print(f"The cap is {self.cap_mib / 1024:.1f} GiB.")
        print()
        print_row("case", "server", "GPU, GiB", *columns, "load + rest, s")
        print("|" + "-|" * (len(columns) + 4), flush=True)
        ours = self.time_server(self.qwarm(), {})
        theirs = [self.time_server(self.llama(setting), ours) for setting in self.llama_settings()]
        if len(theirs) > 1:
            best = {
                column: (min if column == FOLLOW_UP else max)(values)
                for column in columns
                if (values := [figures[column] for figures in theirs if column in figures])
            }
            cells = [cell(column, best, ours) for column in columns]
            print_row(self.case.title, "llama.cpp's best", "", *cells, "")
        print("".join(f"\n- {note}" for note in self.notes), flush=True)


def cell(column: str, figures: Figures, ours: Figures) -> str:
    if column not in figures:
        return "failed"
    value = figures[column]
    text = f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
    if column not in ours:
        return text
    return f"{text} ({value / ours[column] if column == FOLLOW_UP else ours[column] / value:.2f}x)"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    add = parser.add_argument
    add("llama", type=Path, help="holds llama-server and llama-quantize")
    add("work", type=Path)
    add("cases", type=parse_case, nargs="+")
    add("--desktop", type=Path, help="holds a llama-server built for AVX2")
    add("--parts", nargs="+", choices=("decode", "follow-up", "prefill", "agents"))
    add("--agents", type=int, nargs="+", default=[1, 4, 8])
    add("--turns", type=int, default=2, help="of each agent")
    add(
        "--settings",
        nargs="*",
        choices=LLAMA_SETTINGS,
        default=LLAMA_SETTINGS[:2],
        help="how llama.cpp meets a cap: some layers' experts on the CPU, an expert cache, or "
        "that with half of its misses computed on the CPU",
    )
    add("--table-head-rows", type=int, help="of the n-gram table; Qwen4-35B has 10000019")
    add("--ubatch", type=int, default=4096, help="llama.cpp's -ub and -b")
    add("--llama-flags", default="", help="more of them, as --llama-flags='-bs'")
    add("--qwarm-flags", default="")
    add("--part-seconds", type=float, default=1.5, help="no repetition starts later")
    add("--server-seconds", type=float, default=120, help="a server is killed after this long")
    add("--total-seconds", type=float, default=math.inf, help="no case starts later")
    add("--no-gpu", action="store_true", help="to try this script with CPU builds")
    add("--tiny", action="store_true", help="likewise: narrow models and short prompts")
    args = parser.parse_args()
    if not args.desktop and any(case.desktop for case in args.cases):
        parser.error("a desktop case needs --desktop")
    return args


def main() -> None:
    args = parse_arguments()
    start = time.monotonic()
    for case in args.cases:
        elapsed = time.monotonic() - start
        print(f"\n### {case.title} (at {elapsed:.0f} s)", flush=True)
        if elapsed > args.total_seconds:
            print("Skipped: the time is spent.")
            continue
        try:
            with tempfile.TemporaryDirectory() as scratch:
                Comparison(case, prepare_file(case, args), args, Path(scratch)).run()
        except Exception as error:
            print(f"The case failed: {error!r}"[-2000:], flush=True)


if __name__ == "__main__":
    main()
