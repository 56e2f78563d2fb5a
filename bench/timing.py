"""What the benchmarks of a whole server share."""

import os
import time
from pathlib import Path

from harness.server import Json, Server


def say(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def first_token(server: Server, messages: list[Json], **settings: object) -> tuple[float, Json]:
    """Milliseconds at the client, and the server's timings."""
    start = time.monotonic()
    answer = server.chat(messages, max_tokens=1, **settings)
    return 1000 * (time.monotonic() - start), answer["timings"]


def checkpoint_files(cache: Path) -> list[Path]:
    return sorted(cache.glob("*.s*"))


def drop_file_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def drop_from_page_cache(cache: Path) -> None:
    for path in checkpoint_files(cache):
        drop_file_from_page_cache(path)
