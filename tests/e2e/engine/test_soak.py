"""Sixteen clients on three APIs, with hang-ups, slow readers, a small cap and restarts.

Replies that stay in a history are forced, so they have the canonical tokens. Others are greedy,
and must equal those of a server that reuses and drafts nothing. QWARM_SOAK_SECONDS sets the length.
"""

import http.client
import json
import os
import random
import signal
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from agent import CHAT, MESSAGES, RESPONSES, assistant, system, user
from harness.server import Server, await_true, events, prose

SECONDS = float(os.environ.get("QWARM_SOAK_SECONDS", "60"))
CLIENTS, MAX_HISTORY_BYTES = 16, 5000
FLAGS = "--allow-forced-output", "--preserve-thinking", "on", "--threads", 1


def body_of(route, messages):
    common = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
    if route == MESSAGES:
        return common | {"system": messages[0]["content"], "messages": messages[1:]}
    return common | {"input" if route == RESPONSES else "messages": messages}


def piece_of(event):
    delta = event["choices"][0]["delta"] if event.get("choices") else event.get("delta", {})
    if isinstance(delta, str):
        return delta
    return delta.get("content") or delta.get("text") or ""


def ends(event):
    kinds = "message_stop", "response.completed", "response.incomplete"
    return event.get("type") in kinds or "timings" in event


def read_reply(server, route, body, pause=0):
    """The text, and any log-probabilities."""
    with server.open("POST", route, body | {"stream": True}) as response:
        if response.status != 200:
            raise ConnectionError(response.status, response.read())
        seen = []
        for event in events(response):
            seen.append(event)
            time.sleep(pause)
    if not any(map(ends, seen)) or "error" in json.dumps([list(event) for event in seen]):
        raise ConnectionError(seen[-1:])
    scores = [
        (c.get("logprobs") or {}).get("content", []) for e in seen for c in e.get("choices", [])
    ]
    return "".join(map(piece_of, seen)), [entry["logprob"] for part in scores for entry in part]


class Soak:
    def __init__(self, server, oracle):
        self.server, self.oracle = server, oracle
        self.counts, self.lock = Counter(), threading.Lock()
        self.restarts = 0  # Odd during one.
        self.going = threading.Event()
        self.stopping = False

    def count(self, what):
        with self.lock:
            self.counts[what] += 1

    def act(self, rng, route, messages):
        body = body_of(route, messages)
        pause = rng.choice([0, 0, 0, 0.01])
        action = rng.choices(["hang-up", "compared", "forced"], [2, 1, 5])[0]
        if action == "hang-up":
            endless = body | {"stream": True, "ignore_eos": True, "max_tokens": 3000}
            with self.server.open("POST", route, endless):
                time.sleep(rng.random() / 5)
        elif action == "compared":
            body |= {"max_tokens": rng.randrange(1, 40), "logprobs": route == CHAT}
            got = read_reply(self.server, route, body, pause)
            assert got == read_reply(self.oracle, route, body)
        else:
            text = prose(rng.randrange(1, 30), rng.random())
            body |= {"max_tokens": 1000, "qwarm_force": {"text": text}}
            assert read_reply(self.server, route, body, pause)[0] == text
            messages += [assistant(text), user(prose(rng.randrange(1, 150), rng.random()))]
        self.count(action)

    def client(self, seed):
        rng, messages = random.Random(seed), []
        route = [CHAT, MESSAGES, RESPONSES][seed % 3]
        while self.going.wait() and not self.stopping:
            if not messages or len(str(messages)) > MAX_HISTORY_BYTES:
                messages = [system(prose(300, seed % 4)), user(prose(50, rng.random()))]
            before = self.restarts
            try:
                self.act(rng, route, messages)
            except (OSError, http.client.HTTPException, json.JSONDecodeError, UnicodeError):
                if before % 2 == 0 and self.restarts == before:
                    raise
                self.count("lost to a restart")

    def has_done_enough(self):
        often = min(self.counts[action] for action in ("hang-up", "compared", "forced")) > 10
        status = self.server.get("/v1/status")
        return often and status["cache"]["evicted_bytes"] > 0 and status["totals"]["hits"] > 0

    def restart(self, how):
        self.going.clear()
        self.restarts += 1
        try:
            self.server.restart(how)
        finally:
            self.restarts += 1
            self.going.set()


def resources(server):
    descriptors = len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))
    return server.process_status("VmRSS") / 1024, server.process_status("Threads"), descriptors


@pytest.mark.heavy
@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it reads Linux's /proc")
def test_soak(tmp_path):
    cold = *FLAGS, "--disable-prefix-cache", "--draft", "none"
    with (
        Server("random:tiny", tmp_path / "cache", *FLAGS, "--cache-max-bytes", "40M") as server,
        Server("random:tiny", tmp_path / "none", *cold) as oracle,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        soak, samples, (_, threads, descriptors) = Soak(server, oracle), [], resources(server)
        clients = [pool.submit(soak.client, seed) for seed in range(CLIENTS)]
        soak.going.set()
        try:
            restarts = max(4, int(SECONDS / 90))
            for i in range(restarts):  # In the first third; one process then lives to the end.
                time.sleep(SECONDS / 3 / restarts)
                soak.restart([signal.SIGTERM, signal.SIGKILL][i % 2])
            while len(samples) < 90 and not any(client.done() for client in clients):
                time.sleep(SECONDS * 2 / 3 / 90)
                samples.append(resources(server))
            await_true(lambda: soak.has_done_enough() or any(client.done() for client in clients))
        finally:
            soak.stopping = True
        for client in clients:
            client.result()
        status = server.get("/v1/status")
        server.await_idle()
        await_true(lambda: resources(server)[1] <= threads and resources(server)[2] <= descriptors)
    middle, last = (
        [statistics.median(x) for x in zip(*samples[i : i + 30], strict=True)] for i in (30, 60)
    )
    print(dict(soak.counts), status["totals"], status["cache"], sep="\n")
    print(f"MiB, threads and descriptors: {middle} and then {last}")
    assert last[0] < 1.25 * middle[0] + 8
    assert status["cache"]["held_bytes"] <= 40 << 20 and "quarantined" not in server.log
