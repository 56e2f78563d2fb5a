"""The vision tower beside llama.cpp's, in turns, on one mmproj of random weights.

PYTHONPATH=.:tests build/venv/bin/python bench/tower.py LLAMA_CPP_BIN_FOLDER [--backend cuda]

Each side's time is the one that it logs for encoding. llama.cpp gets the better of flash attention
on and off. A round gives each side the same pictures in one process; of several, the first is not
counted, since it warms the GPU up.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from harness.gguf_files import hybrid_gguf
from harness.models import Floats
from harness.server import PATIENCE, Server
from harness.vision import (
    MODEL,
    encoded,
    image_part,
    picture,
    tower_tensors,
    vision_tokenizer,
    write_mmproj,
)

# Blocks, width, FFN and heads.
TOWERS = {"0.8B": (12, 768, 3072, 12), "4B": (24, 1024, 4096, 16), "35B": (27, 1152, 4304, 16)}
DEFAULTS = {
    "cpu": {"tower": "0.8B", "size": [1280, 704], "rounds": 3, "pictures": 1},
    "cuda": {"tower": "35B", "size": [1920, 1080], "rounds": 1, "pictures": 6},
}


def repeated_blocks(blocks: int, width: int, ffn: int) -> dict[str, Floats]:
    """Drawing every block's own weights would take longer than the timing."""
    one = tower_tensors(0, 1, width, ffn)
    return {
        name.replace("blocks.0.", f"blocks.{i}."): tensor
        for i in range(blocks)
        for name, tensor in one.items()
    }


def time_qwarm(server: Server, file: Path) -> tuple[float, int]:
    """Seconds, and the picture's tokens."""
    parts = [image_part(file.read_bytes())]
    answer = server.chat([{"role": "user", "content": parts}], max_tokens=1)
    found = re.search(r"images=1/([\d.]+)s", server.line_of(answer))
    assert found, server.log
    empty = server.chat([{"role": "user", "content": "?"}], max_tokens=1)
    others = empty["usage"]["prompt_tokens"] + 1  # Two markers stand in place of the "?".
    return float(found[1]), answer["usage"]["prompt_tokens"] - others


def time_llama(command: list[object], files: list[Path], flash: str, tokens: int) -> list[float]:
    flags = f"-p Look. -n 1 -c {(tokens + 64) * len(files)} -fa {flash} --chat-template chatml"
    words = [*map(str, command), *flags.split(), "--fit", "off", "--no-warmup", "-v"]
    words += ["--image", ",".join(map(str, files))]
    done = subprocess.run(words, capture_output=True, check=False, timeout=PATIENCE)
    log = (done.stdout + done.stderr).decode(errors="replace")
    times = [int(ms) / 1000 for ms in re.findall(r"encoding done in (\d+) ms", log)]
    assert len(times) == len(files), log[-3000:]
    grids = re.findall(r"image_tokens->nx = (\d+).*?image_tokens->ny = (\d+)", log, re.DOTALL)
    counts = {int(columns) * int(rows) for columns, rows in grids}
    assert counts == {tokens}, f"qwarm made {tokens} tokens of a picture, and llama.cpp {counts}"
    return times


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("llama", type=Path)
    parser.add_argument("--backend", choices=DEFAULTS, default="cpu")
    parser.add_argument("--tower", choices=TOWERS)
    parser.add_argument("--size", type=int, nargs=2)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--pictures", type=int, help="in each round")
    parser.set_defaults(**DEFAULTS[parser.parse_args().backend])
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    blocks, width, ffn, heads = TOWERS[args.tower]
    times: dict[str, list[float]] = {"qwarm": [], "on": [], "off": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text = hybrid_gguf(MODEL)
        text.set_tokenizer(vision_tokenizer(), "qwen35")
        model = text.write(folder / "model.gguf")
        mmproj = write_mmproj(folder / "mmproj.gguf", repeated_blocks(blocks, width, ffn), heads)
        files = [folder / f"{i}.png" for i in range(args.pictures)]
        llama = [args.llama / "llama-mtmd-cli", "-m", model, "--mmproj", mmproj]
        llama += ["--no-mmproj-offload"] * (args.backend == "cpu")

        def record(side: str, seconds: list[float]) -> None:
            print(f"{side}, ms:", *(round(1000 * each) for each in seconds), flush=True)
            times[side] += seconds[1:] or seconds

        with Server(
            model, folder / "cache", "--backend", args.backend, "--mmproj", mmproj
        ) as server:
            for turn in range(args.rounds):
                for seed, file in enumerate(files, turn * len(files)):
                    image = picture(args.size[0], args.size[1], seed)
                    file.write_bytes(encoded(image, compress_level=1))
                seconds, tokens = zip(*(time_qwarm(server, file) for file in files), strict=True)
                record("qwarm", list(seconds))
                for flash in ("on", "off"):
                    record(flash, time_llama(llama, files, flash, tokens[0]))
            print(server.await_log("loaded the vision tower.*")[0])
    ours, *theirs = map(statistics.median, times.values())
    print(
        f"seconds for {tokens[0]} tokens: qwarm {ours:.3f}; llama.cpp {theirs[0]:.3f} with flash "
        f"attention and {theirs[1]:.3f} without; {min(theirs) / ours:.2f} times as fast"
    )


if __name__ == "__main__":
    main()
