"""Runs qwarm on a free port and talks to it. Needs only the standard library."""

import http.client
import json
import os
import random
import re
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("QWARM_BINARY", str(ROOT / "build" / "qwarm"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = int(os.environ.get("QWARM_TEST_PATIENCE", "300"))

Json = dict[str, Any]
T = TypeVar("T")

WORDS = (
    "the of and to in is that it for on with as at by from this be are or not have one all we can "
    "file test build cache model token state value error line read write check time first next"
)


def prose(words: int, seed: int) -> str:
    """Seeded filler, with a line break every twelve words."""
    chosen = random.Random(seed).choices(WORDS.split(), k=words)
    return "\n".join(" ".join(chosen[i : i + 12]) for i in range(0, words, 12))


def run(*arguments: object, env: Mapping[str, str] = {}) -> subprocess.CompletedProcess[str]:
    """Runs a qwarm command and waits for it."""
    return subprocess.run(
        [BINARY, *map(str, arguments)],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def await_true(look: Callable[[], T]) -> T:
    until = time.monotonic() + PATIENCE
    while not (found := look()):
        assert time.monotonic() < until
        time.sleep(0.005)
    return found


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that a server may listen on, and that the system gives to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))  # BSD shares a port only between different addresses.
        yield holder.getsockname()[1]


def events(response: http.client.HTTPResponse) -> Iterator[Json]:
    """The JSON of each server-sent event, as it arrives."""
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line[6:].decode())


class Server:
    """A running `qwarm serve`. Leaving its context stops it and asserts a clean exit."""

    def __init__(
        self,
        model: object,
        cache: Path,
        *flags: object,
        env: Mapping[str, str] = {},
        ulimit: str = "",
    ):
        """`ulimit` has arguments for the shell's ulimit, such as "-n 256"."""
        self.cache = cache
        self.command = [BINARY, "serve", *([str(model)] if model else []), "--port", "0"]
        self.command += ["--cache-dir", str(cache), *map(str, flags)]
        if ulimit:
            self.command = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh", *self.command]
        self.env = {**os.environ, **env}
        self.start()

    def start(self) -> None:
        self.lines: list[str] = []
        self.process = subprocess.Popen(
            self.command, env=self.env, stderr=subprocess.PIPE, text=True, errors="replace"
        )
        self.reader = threading.Thread(target=self._collect, daemon=True)
        self.reader.start()
        self.port = int(self.await_log(r"listening on http://\S+:(\d+)")[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def _collect(self) -> None:
        assert self.process.stderr
        with self.process.stderr as stream:
            for line in stream:
                self.lines.append(line)

    @property
    def log(self) -> str:
        return "".join(self.lines)

    def await_log(self, pattern: str) -> re.Match[str]:
        until = time.monotonic() + PATIENCE
        while True:
            ended = not self.reader.is_alive()
            if match := re.search(pattern, self.log):
                return match
            assert not ended and time.monotonic() < until, f"no {pattern!r} in:\n{self.log}"
            time.sleep(0.005)

    def line_of(self, answer: Json) -> str:
        """The log's line for an answer."""
        return self.await_log(rf".* id={answer['id']}.*")[0]

    def stop(self, how: int = signal.SIGTERM) -> None:
        if self.process.poll() is None:
            self.process.send_signal(how)
        try:
            status = self.process.wait(PATIENCE)
        finally:
            self.process.kill()  # If it hangs, or the test's deadline cuts the wait short.
        self.reader.join()
        assert status == (-how if how == signal.SIGKILL else 0), self.log

    def restart(self, how: int = signal.SIGTERM) -> None:
        self.stop(how)
        self.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Suspends the process, so that no reply can end before the test has acted."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            assert os.WIFSTOPPED(os.waitpid(self.process.pid, os.WUNTRACED)[1]), self.log
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.returncode is None:
            self.stop()

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def open(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}
    ) -> http.client.HTTPResponse:
        """Closing the response hangs up."""
        connection = self.connect()
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, {"Connection": "close", **headers})
        return connection.getresponse()

    def request(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] = {}
    ) -> tuple[int, Json]:
        with self.open(method, path, body, headers) as response:
            return response.status, json.loads(response.read().decode() or "{}")

    def get(self, path: str) -> Json:
        status, answer = self.request("GET", path)
        assert status == 200, answer
        return answer

    def post(self, path: str, body: object = None) -> Json:
        status, answer = self.request("POST", path, body)
        assert status == 200, answer
        return answer

    def stream(self, path: str, body: Json) -> list[Json]:
        with self.open("POST", path, {**body, "stream": True}) as response:
            assert response.status == 200, response.read()
            return list(events(response))

    def chat(self, messages: str | list[Json], **settings: object) -> Json:
        """Greedy and short, unless the settings say otherwise."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        limit = {} if "qwarm_force" in settings else {"max_tokens": 8}
        return self.post(
            "/v1/chat/completions", {"messages": messages, "temperature": 0, **limit, **settings}
        )

    def tokens(self, text: str, **settings: object) -> list[int]:
        ids: list[int] = self.post("/tokenize", {"content": text, **settings})["tokens"]
        return ids

    def filler(self, tokens: int, seed: int) -> str:
        """Text of about this many tokens."""
        ids = self.tokens(prose(tokens, seed))[:tokens]
        return str(self.post("/detokenize", {"tokens": ids})["content"]).strip()

    def await_idle(self) -> None:
        await_true(lambda: self.get("/v1/status")["status"] == "idle")

    def await_running(self) -> None:
        await_true(lambda: self.get("/v1/status")["num_running"])

    def process_status(self, field: str) -> int:
        """Linux only."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0])

    def peak_memory(self) -> int:
        """In bytes."""
        return self.process_status("VmHWM") * 1024
