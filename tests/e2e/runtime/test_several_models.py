import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent import CHAT, cached, computed, logprobs, message_of, user
from harness.models import Hybrid, write_hybrid
from harness.server import Server, await_true, events, run

BIG, SMALL = "random:tiny-moe", "random:tiny"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def checkpoints(cache):
    return json.loads(run("cache", "list", "--cache-dir", cache, "--json").stdout)["entries"]


def test_a_name_chooses_the_model(tmp_path):
    folder = write_hybrid(tmp_path / "Little-2B", Hybrid())
    with Server(folder, tmp_path / "alone") as alone:
        expected = logprobs(alone.chat("Hi", logprobs=True))
    with Server(BIG, tmp_path / "cache", folder, "--served-model-name", "main") as server:
        assert [m["id"] for m in server.get("/v1/models")["data"]] == ["main", str(folder)]
        assert server.get("/v1/models/little-2b")["id"] == str(folder)
        for name in [str(folder), "Little-2B", "little-2b:latest"]:
            answer = server.chat("Hi", model=name, logprobs=True)
            assert answer["model"] == str(folder) and logprobs(answer) == expected
            assert f"model={folder}" in server.line_of(answer)
        for name in ["main", BIG, "gpt-5\n", "gpt-5\n", ""]:
            answer = server.chat("Hi", model=name, logprobs=True)
            assert answer["model"] == "main" and logprobs(answer) != expected
        body = {"model": "Little-2B", "max_tokens": 1, "messages": [user("Hi")]}
        assert server.post("/v1/messages", body)["model"] == str(folder)
    assert re.findall(r"'(.*)' is not served; main answers", server.log) == [r"gpt-5\n"]
    assert "unloaded" not in server.log and "read-only" not in server.log


def test_mistakes_in_the_list_are_refused(tmp_path):
    flags = ["--port", 0, "--cache-dir", tmp_path]
    assert f"two models are named {SMALL}" in run("serve", SMALL, BIG, SMALL, *flags).stderr
    nine = [f"{SMALL}:{layers}" for layers in range(1, 10)]
    assert "at most 8 models" in run("serve", *nine, *flags).stderr
    done = run("serve", "random:122B-A10B", SMALL, "--memory-limit", "1G", *flags)
    assert done.returncode == 1 and "random:122B-A10B does not fit" in done.stderr


def two_turns(server, openings):
    """Every conversation's first turn, and then every second one."""
    settings = {"logprobs": True, "ignore_eos": True, **NO_THINKING}
    first = [server.chat(text, model=model, **settings) for model, text in openings]
    return [
        server.chat([user(text), message_of(answer), user("Go on.")], model=model, **settings)
        for (model, text), answer in zip(openings, first, strict=True)
    ]


@pytest.mark.threads
def test_a_swap_there_and_back_computes_only_the_new_turn(tmp_path):
    with Server(BIG, tmp_path / "together", SMALL) as server:
        openings = [(m, server.filler(200, seed)) for m in (BIG, SMALL) for seed in (1, 2)]
        expected = two_turns(server, openings)
    with Server(BIG, tmp_path / "swapped", SMALL, "--swap") as server:
        for answer, unswapped in zip(two_turns(server, openings), expected, strict=True):
            assert "from=disk" in server.line_of(answer)
            assert cached(answer) >= 200 and computed(answer) <= computed(unswapped)
            assert logprobs(answer) == logprobs(unswapped)
    assert server.log.count("to make room for another model") == 3


def test_models_swap_when_the_memory_is_short(tmp_path):
    flags = ["--ctx-size", 4096, "--port", 0, "--cache-dir", tmp_path, "--backend", "cpu"]
    refusal = run("serve", BIG, "--memory-limit", "1M", *flags).stderr
    limit = float(re.search(r"needs ([\d.]+) MiB", refusal)[1]) * 1.8
    with Server(BIG, tmp_path, SMALL, "--memory-limit", f"{limit:.0f}MiB", *flags) as server:
        assert "because they do not fit together" in server.log
        assert [m["context_length"] for m in server.get("/v1/models")["data"]] == [4096, 4096]
        assert server.chat("Hi", model=SMALL)["model"] == SMALL
        server.await_log(f"unloaded {BIG} to make room")


def endless(server, model):
    body = {"model": model, "messages": [user("Hi")], "temperature": 0, "logprobs": True}
    return server.open("POST", CHAT, {**body, "stream": True, "ignore_eos": True})


def scores_of(stream):
    for event in events(stream):
        for choice in event["choices"]:
            for token in (choice.get("logprobs") or {}).get("content") or []:
                yield token["id"], token["logprob"]


@pytest.mark.threads
def test_a_long_reply_makes_way_and_goes_on_exactly(tmp_path):
    with Server(BIG, tmp_path, SMALL, "--swap") as server, ThreadPoolExecutor() as pool:
        with endless(server, BIG) as stream:
            scores = scores_of(stream)
            seen = [next(scores)]
            other = pool.submit(server.chat, "Hi", model=SMALL)
            while f"loaded {BIG} again" not in server.log:
                seen.append(next(scores))
            assert other.result()["model"] == SMALL
            so_far = server.get("/v1/status")["queue"][0]["generated_tokens"]
            seen += [next(scores) for _ in range(so_far + 20 - len(seen))]
        assert "preempted=1" in server.await_log(r".*finish=cancelled.*")[0]
        again = server.chat("Hi", logprobs=True, ignore_eos=True, max_tokens=len(seen))
        assert logprobs(again) == seen


@pytest.mark.threads
def test_a_request_that_waits_for_a_swap_can_be_cancelled_or_stopped(tmp_path):
    flags = "--swap", "--disable-prefix-cache"  # Without a store, a reply keeps its turn.
    with Server(BIG, tmp_path, SMALL, *flags) as server, endless(server, BIG) as busy:
        next(scores_of(busy))
        with endless(server, SMALL) as waiting:
            server.post(f"/v1/requests/{waiting.headers['X-Request-Id']}/cancel")
            assert not list(scores_of(waiting))
        with endless(server, SMALL) as waiting:
            server.stop()
            assert b"shutting down" in waiting.read()
    assert f"loaded {SMALL} again" not in server.log


def test_a_model_that_cannot_be_loaded_does_not_block_the_others(tmp_path):
    folder = write_hybrid(tmp_path / "second", Hybrid())
    with Server(SMALL, tmp_path / "cache", folder, "--swap") as server:
        first = server.chat(server.filler(100, 1))
        folder.rename(tmp_path / "moved")
        status, answer = server.request("POST", CHAT, {"model": "second", "messages": [user("Hi")]})
        assert status == 503 and "cannot load" in answer["error"]["message"]
        assert cached(server.chat(server.filler(100, 1))) >= 100 > cached(first)


def test_one_store_has_one_cap_and_is_cleared_as_a_whole(tmp_path):
    with Server(BIG, tmp_path, SMALL) as server:
        prompt = server.filler(100, 1)
        assert [cached(server.chat(prompt, model=m)) for m in (BIG, SMALL)] == [0, 0]
        server.restart()
        assert {entry["model"] for entry in checkpoints(tmp_path)} == {BIG, SMALL}
        assert all(cached(server.chat(prompt, model=m)) >= 100 for m in (SMALL, BIG))
        server.post("/v1/cache/clear")
        assert [cached(server.chat(prompt, model=m)) for m in (BIG, SMALL)] == [0, 0]
        server.restart()
        held = server.get("/v1/status")["cache"]["held_bytes"]
        server.post("/v1/cache/limits", {"max_bytes": held - 1})
        await_true(lambda: len({entry["model"] for entry in checkpoints(tmp_path)}) == 1)
