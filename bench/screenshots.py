"""Times screenshots through an OpenAI-compatible server, as its client sees them.

python3 bench/screenshots.py URL [--count 20] [--size 1920 1080]

It needs only the standard library. The pictures are made up: lines of glyphs on a plain ground,
which compress about as a screenshot of an editor does.
"""

import argparse
import base64
import json
import random
import statistics
import struct
import time
import urllib.request
import zlib
from typing import Any

GLYPH_WIDTH, GLYPH_HEIGHT = 8, 20
Message = dict[str, Any]


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def screenshot(rng: random.Random, width: int, height: int) -> bytes:
    def glyph_row(y: int) -> bytes:
        shades = (30, 30, 30, 120, 220) if 4 <= y < 16 else (30,)
        return b"".join(bytes([rng.choice(shades)]) * 3 for _ in range(GLYPH_WIDTH))

    glyphs = [[glyph_row(y) for y in range(GLYPH_HEIGHT)] for _ in range(64)]
    rows: list[bytes] = []
    while len(rows) < height:
        line = rng.choices(glyphs, k=rng.randrange(width // GLYPH_WIDTH))
        for y in range(GLYPH_HEIGHT):
            rows.append(b"\0" + b"".join(glyph[y] for glyph in line).ljust(3 * width, b"\x1e"))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(b"".join(rows[:height]))), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks)


def showing(file: bytes) -> Message:
    url = "data:image/png;base64," + base64.b64encode(file).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Look."}]
    return {"role": "user", "content": parts}


def first_token(url: str, messages: list[Message]) -> tuple[float, int]:
    """Milliseconds from sending the finished body, and the prompt's tokens."""
    body = json.dumps({"model": "m", "messages": messages, "max_tokens": 1}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url + "/v1/chat/completions", body, headers)
    start = time.perf_counter()
    with urllib.request.urlopen(request, timeout=3600) as response:
        tokens = json.load(response)["usage"]["prompt_tokens"]
    return 1000 * (time.perf_counter() - start), tokens


def follow_up(url: str, questions: list[Message]) -> tuple[float, int]:
    noted = {"role": "assistant", "content": "Noted."}
    chat = [message for question in questions for message in (question, noted)][:-1]
    tokens = first_token(url, chat)[1]
    times = []
    for _ in range(9):
        chat += [noted, {"role": "user", "content": "And what else?"}]
        times.append(first_token(url, chat)[0])
    return statistics.median(times), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--count", type=int, default=20, help="screenshots before the follow-up")
    parser.add_argument("--size", type=int, nargs=2, default=[1920, 1080])
    options = parser.parse_args()
    url = options.url.rstrip("/")
    rng = random.Random()  # A second run must not find the first one's prompts cached.

    def prose(words: int) -> Message:
        text = " ".join(rng.choices(("the", "and", "that", "with", "for", "this"), k=words))
        return {"role": "user", "content": text}

    files = [screenshot(rng, *options.size) for _ in range(4 + options.count)]
    times, tokens = zip(*(first_token(url, [showing(file)]) for file in files[:4]), strict=True)
    print(
        f"a screenshot of {len(files[0]) >> 10} KiB, {tokens[0]} tokens: first token after "
        f"{statistics.median(times[1:]):.0f} ms; {times[0]:.0f} ms for the very first"
    )
    if options.count == 0:
        return
    words = round(tokens[0] * 1000 / first_token(url, [prose(1000)])[1])
    for name, questions in (
        ("screenshots", [showing(file) for file in files[4:]]),
        ("texts", [prose(words) for _ in range(options.count)]),
    ):
        ms, total = follow_up(url, questions)
        print(f"a follow-up after {options.count} {name}, {total} tokens: {ms:.1f} ms")


if __name__ == "__main__":
    main()
