"""Times an OpenAI-compatible server as its clients see it: one alone, then several agents at once.

python3 bench/agents.py URL [prefill] [alone] [crowd] [gap] [typing] [--agents 1 4 8]

It needs only the standard library, and a server that honours ignore_eos. `typing` also needs
llama.cpp's /infill.
"""

import argparse
import json
import random
import statistics
import string
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any

Message = dict[str, str]
SHARED_TOKENS, OWN_TOKENS = 4_000, 12_000
TURNS, REPLY_TOKENS, RESULT_TOKENS = 4, 300, 600


@dataclass
class Answer:
    seconds: float
    prompt_tokens: int


class Client:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self.rng = random.Random()  # A second run must not find the first one's prompts cached.
        self.words = ["".join(self.rng.choices(string.ascii_lowercase, k=4)) for _ in range(500)]
        self.tokens_per_word = 1.0
        self.tokens_per_word = self.ask([self.say("user", 2000)], 8).prompt_tokens / 2000

    def say(self, role: str, tokens: int) -> Message:
        words = self.rng.choices(self.words, k=round(tokens / self.tokens_per_word))
        return {"role": role, "content": " ".join(words)}

    def send(self, messages: list[Message], tokens: int, stream: bool) -> HTTPResponse:
        body: dict[str, Any] = {
            "model": "m",
            "messages": messages,
            "max_tokens": tokens,
            "stream": stream,
            "ignore_eos": True,
            "temperature": 1,
            "top_k": 20,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        return self.post("/v1/chat/completions", body)

    def post(self, path: str, body: dict[str, Any]) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        response: HTTPResponse = urllib.request.urlopen(request, timeout=600)
        return response

    def ask(self, messages: list[Message], tokens: int) -> Answer:
        start = time.perf_counter()
        with self.send(messages, tokens, stream=False) as response:
            usage = json.load(response)["usage"]
        if usage["completion_tokens"] != tokens:
            raise RuntimeError(f"asked for {tokens} tokens, and got {usage}")
        return Answer(time.perf_counter() - start, usage["prompt_tokens"])


def prefill(client: Client, options: argparse.Namespace) -> None:
    answers = [client.ask([client.say("user", options.prompt)], 1) for _ in range(6)][1:]
    rate = statistics.median(a.prompt_tokens / a.seconds for a in answers)
    print(f"prefill of {answers[0].prompt_tokens} tokens: {rate:.0f} tokens/s")


def alone(client: Client, options: argparse.Namespace) -> None:
    """Decode is the time of a long reply less that of a reply of one token."""
    for depth in (100, options.depth):
        chat = [client.say("user", depth)]
        cold = client.ask(chat, 1)
        rates = [511 / (client.ask(chat, 512).seconds - client.ask(chat, 1).seconds) for _ in "123"]
        follow_ups = []
        for _ in range(7):
            chat += [client.say("assistant", 10), client.say("user", 40)]
            follow_ups.append(client.ask(chat, 1).seconds)
        print(
            f"depth {cold.prompt_tokens}: cold {cold.seconds:.2f} s, "
            f"decode {statistics.median(rates):.0f} tokens/s, "
            f"follow-up {1000 * statistics.median(follow_ups):.1f} ms"
        )


def crowd(client: Client, options: argparse.Namespace) -> None:
    """Agents share a system prompt. Their openings are not timed; their tools take no time."""

    def take_turns(chat: list[Message]) -> None:
        for end in range(4, len(chat) + 1, 2):
            client.ask(chat[:end], REPLY_TOKENS)

    for count in options.agents:
        system = client.say("system", SHARED_TOKENS)
        chats = [[system, client.say("user", OWN_TOKENS)] for _ in range(count)]
        for chat in chats:
            client.ask(chat, 1)
            for _ in range(TURNS):
                chat += [client.say("assistant", REPLY_TOKENS), client.say("user", RESULT_TOKENS)]
        start = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(take_turns, chats))
        rate = count * TURNS * REPLY_TOKENS / (time.perf_counter() - start)
        print(f"{count} agents: {rate:.0f} tokens/s in all")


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
    agent = [client.say("user", SHARED_TOKENS + OWN_TOKENS)]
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
