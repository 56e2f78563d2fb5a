"""Times an OpenAI-compatible server as its clients see it: one alone, then several agents at once.

python3 bench/agents.py URL [prefill] [alone] [crowd] [gap] [typing] [--agents 1 4 8]

It needs only the standard library, and a server that honours ignore_eos. `typing` also needs
llama.cpp's /infill.
"""

import argparse
import json
import math
import random
import statistics
import string
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any

Message = dict[str, str]


@dataclass(frozen=True)
class Workload:
    """The agents' conversations, in tokens."""

    shared: int = 4_000
    own: int = 12_000
    reply: int = 300
    result: int = 600
    turns: int = 4


@dataclass
class Answer:
    seconds: float
    prompt_tokens: int


class Client:
    def __init__(self, url: str, seed: int | None = None, warm_up_words: int = 2000) -> None:
        """Without a seed, a second run does not find the first one's prompts cached."""
        self.url = url.rstrip("/")
        self.rng = random.Random(seed)
        self.words = ["".join(self.rng.choices(string.ascii_lowercase, k=4)) for _ in range(500)]
        self.tokens_per_word = 1.0
        answer = self.ask([self.say("user", warm_up_words)], 8)
        self.tokens_per_word = answer.prompt_tokens / warm_up_words

    def say(self, role: str, tokens: int) -> Message:
        words = self.rng.choices(self.words, k=round(tokens / self.tokens_per_word))
        return {"role": role, "content": " ".join(words)}

    def send(
        self, messages: list[Message], tokens: int, stream: bool, slot: int = -1
    ) -> HTTPResponse:
        body: dict[str, Any] = {
            "model": "m",
            "messages": messages,
            "max_tokens": tokens,
            "stream": stream,
            "ignore_eos": True,
            "temperature": 1,
            "top_k": 20,
            "id_slot": slot,  # For llama.cpp, which otherwise lets agents take each other's slots.
            "chat_template_kwargs": {"enable_thinking": False},
        }
        return self.post("/v1/chat/completions", body)

    def post(self, path: str, body: dict[str, Any]) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        response: HTTPResponse = urllib.request.urlopen(request, timeout=600)
        return response

    def ask(self, messages: list[Message], tokens: int, slot: int = -1) -> Answer:
        start = time.perf_counter()
        with self.send(messages, tokens, stream=False, slot=slot) as response:
            usage = json.load(response)["usage"]
        if usage["completion_tokens"] != tokens:
            raise RuntimeError(f"asked for {tokens} tokens, and got {usage}")
        return Answer(time.perf_counter() - start, usage["prompt_tokens"])


def warm_median(measure: Callable[[], float], most: int, seconds: float, least: int = 1) -> float:
    """Repeats until either limit is reached. The first result counts only if it is the only one."""
    until = time.perf_counter() + seconds
    results: list[float] = []
    while len(results) < least or (len(results) < most and time.perf_counter() < until):
        results.append(measure())
    return statistics.median(results[1:] or results)


def prefill_rate(client: Client, tokens: int, seconds: float = math.inf) -> float:
    def measure() -> float:
        answer = client.ask([client.say("user", tokens)], 1)
        return answer.prompt_tokens / answer.seconds

    return warm_median(measure, 6, seconds)


def decode_rate(
    client: Client, chat: list[Message], reply: int, seconds: float = math.inf
) -> float:
    """From the time of a long reply less that of one token. The server has seen `chat`."""

    def measure() -> float:
        return (reply - 1) / (client.ask(chat, reply).seconds - client.ask(chat, 1).seconds)

    return warm_median(measure, 4, seconds, least=2)


def follow_up_ms(client: Client, chat: list[Message], seconds: float = math.inf) -> float:
    """Adds turns of 50 tokens to `chat`, which the server has seen."""

    def measure() -> float:
        chat.extend([client.say("assistant", 10), client.say("user", 40)])
        return 1000 * client.ask(chat, 1).seconds

    return warm_median(measure, 8, seconds, least=2)


def crowd_rate(client: Client, count: int, load: Workload) -> float:
    """Agents share a system prompt. Their openings are not timed; their tools take no time."""
    system = client.say("system", load.shared)
    chats = [[system, client.say("user", load.own)] for _ in range(count)]
    for slot, chat in enumerate(chats):
        client.ask(chat, 1, slot)
        for _ in range(load.turns):
            chat += [client.say("assistant", load.reply), client.say("user", load.result)]

    def take_turns(slot: int) -> None:
        for end in range(4, len(chats[slot]) + 1, 2):
            client.ask(chats[slot][:end], load.reply, slot)

    start = time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(take_turns, range(count)))
    return count * load.turns * load.reply / (time.perf_counter() - start)


def prefill(client: Client, options: argparse.Namespace) -> None:
    rate = prefill_rate(client, options.prompt)
    print(f"prefill of {options.prompt} tokens: {rate:.0f} tokens/s")


def alone(client: Client, options: argparse.Namespace) -> None:
    for depth in (100, options.depth):
        chat = [client.say("user", depth)]
        cold = client.ask(chat, 1)
        print(
            f"depth {cold.prompt_tokens}: cold {cold.seconds:.2f} s, "
            f"decode {decode_rate(client, chat, 512):.0f} tokens/s, "
            f"follow-up {follow_up_ms(client, chat):.1f} ms"
        )


def crowd(client: Client, options: argparse.Namespace) -> None:
    for count in options.agents:
        print(f"{count} agents: {crowd_rate(client, count, Workload()):.0f} tokens/s in all")


def gap(client: Client, options: argparse.Namespace) -> None:
    """The longest wait for a streamed event, while another agent's long prompt is read."""
    prompt = [client.say("user", options.long_prompt)]
    longest = 0.0
    with (
        ThreadPoolExecutor(1) as pool,
        client.send([client.say("user", 100)], 50_000, stream=True) as events,
    ):
        for _ in range(20):
            events.readline()
        reading = pool.submit(client.ask, prompt, 1)
        last = time.perf_counter()
        while not reading.done() and events.readline():
            now = time.perf_counter()
            longest, last = max(longest, now - last), now
    read = reading.result()
    print(
        f"longest gap: {1000 * longest:.0f} ms, while {read.prompt_tokens} tokens were read in "
        f"{read.seconds:.1f} s"
    )


def typing(client: Client, options: argparse.Namespace) -> None:
    """An editor's completion after each typed character, alone and while an agent decodes."""
    above = client.say("user", options.file - options.suffix)["content"] + "\n"
    below = "\n" + client.say("user", options.suffix)["content"]
    keys = client.say("user", 200)["content"]

    def complete(typed: int) -> tuple[float, int]:
        body = {"input_prefix": above, "prompt": keys[:typed], "input_suffix": below}
        start = time.perf_counter()
        with client.post("/infill", {**body, "n_predict": 1}) as response:
            computed = json.load(response)["timings"]["prompt_n"]
        return 1000 * (time.perf_counter() - start), computed

    def report(label: str, typed: range) -> None:
        times, computed = zip(*map(complete, typed), strict=True)
        print(
            f"first token of a completion, {label}: median {statistics.median(times):.1f} ms, "
            f"longest {max(times):.1f} ms; at most {max(computed)} tokens computed"
        )

    def read_until(events: HTTPResponse, done: threading.Event) -> None:
        while not done.is_set():
            if not events.readline():
                raise RuntimeError("the agent's reply ended too soon")

    complete(0)
    report("alone", range(1, 41))
    done = threading.Event()
    agent = [client.say("user", Workload.shared + Workload.own)]
    with client.send(agent, 50_000, stream=True) as events, ThreadPoolExecutor(1) as pool:
        while b'"content":"' not in (line := events.readline()) or b'"content":""' in line:
            if not line:
                raise RuntimeError("the agent got no reply")
        reading = pool.submit(read_until, events, done)
        try:
            report("while an agent decodes", range(41, 81))
        finally:
            done.set()
        reading.result()


def main() -> None:
    parts = {part.__name__: part for part in (prefill, alone, crowd, gap, typing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("parts", nargs="*", default=["prefill", "alone", "crowd", "gap"])
    parser.add_argument("--agents", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--prompt", type=int, default=8100)
    parser.add_argument("--depth", type=int, default=64_000)
    parser.add_argument("--long-prompt", type=int, default=100_000)
    parser.add_argument("--file", type=int, default=4000, help="tokens in the edited file")
    parser.add_argument("--suffix", type=int, default=500, help="of those, after the cursor")
    options = parser.parse_args()
    client = Client(options.url)
    for name in options.parts:
        parts[name](client, options)


if __name__ == "__main__":
    main()
