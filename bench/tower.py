"""The vision tower on the CPU beside llama.cpp's, in turns, on one mmproj of random weights.

PYTHONPATH=.:tests build/venv/bin/python bench/tower.py LLAMA_CPP_BIN_FOLDER [--tower 0.8B]

Each side's time is the one that it logs for encoding. llama.cpp gets the better of flash attention
on and off.
"""

import argparse
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from harness.gguf_files import hybrid_gguf
from harness.server import Server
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


def time_qwarm(server: Server, file: Path) -> float:
    answer = server.chat(
        [{"role": "user", "content": [image_part(file.read_bytes())]}], max_tokens=1
    )
    found = re.search(r"images=1/([\d.]+)s", server.line_of(answer))
    assert found, server.log
    return float(found[1])


def time_llama(llama: Path, model: Path, mmproj: Path, file: Path, flash: str) -> float:
    command = [llama / "llama-mtmd-cli", "-m", model, "--mmproj", mmproj, "--image", file]
    flags = f"-p Look. -n 1 -c 8192 -fa {flash} --chat-template chatml --no-warmup -v".split()
    done = subprocess.run([*map(str, command), *flags], capture_output=True, check=False)
    log = (done.stdout + done.stderr).decode(errors="replace")
    found = re.search(r"encoding done in (\d+) ms", log)
    assert found, log[-3000:]
    return int(found[1]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("llama", type=Path)
    parser.add_argument("--tower", choices=TOWERS, default="0.8B")
    parser.add_argument("--size", type=int, nargs=2, default=[1280, 704])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    blocks, width, ffn, heads = TOWERS[args.tower]
    times: dict[str, list[float]] = {"qwarm": [], "on": [], "off": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text = hybrid_gguf(MODEL)
        text.set_tokenizer(vision_tokenizer(), "qwen35")
        model, file = text.write(folder / "model.gguf"), folder / "picture.png"
        mmproj = write_mmproj(folder / "mmproj.gguf", tower_tensors(0, blocks, width, ffn), heads)
        with Server(model, folder / "cache", "--backend", "cpu", "--mmproj", mmproj) as server:
            for seed in range(args.rounds):
                file.write_bytes(encoded(picture(args.size[0], args.size[1], seed)))
                times["qwarm"].append(time_qwarm(server, file))
                for flash in ("on", "off"):
                    times[flash].append(time_llama(args.llama, model, mmproj, file, flash))
            print(server.await_log("loaded the vision tower.*")[0])
    ours, *theirs = map(statistics.median, times.values())
    print(
        f"seconds: qwarm {ours:.2f}; llama.cpp {theirs[0]:.2f} with flash attention and "
        f"{theirs[1]:.2f} without; {min(theirs) / ours:.2f} times as fast"
    )


if __name__ == "__main__":
    main()
