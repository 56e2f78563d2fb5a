"""The store through the real server, on a real disk."""

import json
import os
import random
import shutil
import signal
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent import CHAT, assistant, cached, computed, force, logprobs, message_of, system, user
from harness.models import Hybrid, write_hybrid
from harness.server import ROOT, Server, prose, run

EXACT = {"logprobs": True, "top_logprobs": 5, "ignore_eos": True}
LONG = [system(prose(700, 1)), user(prose(2000, 2))]


def cache(action, folder, *flags):
    done = run("cache", action, "--cache-dir", folder, "--json", *flags)
    return done.returncode, json.loads(done.stdout)


def answer_of(answer):
    return answer["choices"][0]["logprobs"]


@pytest.mark.parametrize("bits", ["none", 8, 4])
@pytest.mark.heavy
def test_a_restore_changes_no_bit(hybrid, tmp_path, bits):
    follow_up = [*LONG, assistant("Yes."), user("More?")]
    with Server(hybrid, tmp_path / "off", "--quantize", bits, "--disable-prefix-cache") as server:
        cold = [server.chat(messages, **EXACT) for messages in (LONG, follow_up)]
        assert cached(cold[1]) == 0
    assert not (tmp_path / "off").exists()
    with Server(hybrid, tmp_path / "on", "--quantize", bits) as server:
        assert answer_of(server.chat(LONG, **EXACT)) == answer_of(cold[0])
    assert (tmp_path / "on").stat().st_mode & 0o777 == 0o700
    with Server(hybrid, tmp_path / "on", "--quantize", bits, "--threads", 3) as server:
        warm = server.chat(follow_up, **EXACT)
        assert answer_of(warm) == answer_of(cold[1])
        assert computed(warm) < 40
        assert f" HIT cached={cached(warm)} prefill={computed(warm)} " in server.line_of(warm)


def test_other_weights_or_settings_share_nothing(tmp_path):
    folder = write_hybrid(tmp_path / "model", Hybrid())

    def reused(*flags):
        with Server(folder, tmp_path / "cache", *flags) as server:
            return cached(server.chat("The same prompt.")) > 0

    assert [reused(), reused(), reused("--quantize", 4), reused("--cache-bits", 8)] == [
        False,
        True,
        False,
        False,
    ]
    assert reused("--backend", "reference")
    shutil.rmtree(folder)
    write_hybrid(folder, Hybrid(shards=1))
    assert reused()
    weights = folder / "model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(before.st_size // 2)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not reused()
    config = folder / "config.json"
    config.write_text(config.read_text().replace("10000000", "1000000"))
    assert not reused()


@pytest.mark.parametrize(("bits", "share", "error"), [(8, 0.6, 0.05), (4, 0.35, 0.8)])
def test_fewer_bits_take_less_room_at_a_small_loss(tmp_path, bits, share, error):
    def segment_bytes(folder):
        return sum(entry["segment_bytes"] for entry in cache("list", folder)[1]["entries"])

    forced = {**force("one two three four"), "logprobs": True}
    with Server("random:tiny", tmp_path / "16", "--allow-forced-output") as server:
        exact = logprobs(server.chat(LONG, **forced))
    with Server(
        "random:tiny", tmp_path / "less", "--allow-forced-output", "--cache-bits", bits
    ) as server:
        assert logprobs(server.chat(LONG, **forced)) == exact
        server.restart()
        rounded = logprobs(server.chat(LONG, **forced))
    assert 0 < max(abs(a[1] - b[1]) for a, b in zip(exact, rounded, strict=True)) < error
    assert segment_bytes(tmp_path / "less") < share * segment_bytes(tmp_path / "16")


def test_a_kill_in_the_middle_of_writes_leaves_whole_files(fresh, tmp_path):
    prompts = [[user(prose(3000, seed))] for seed in range(4)]
    with Server("random:tiny", tmp_path / "off", "--disable-prefix-cache") as server:
        want = [answer_of(server.chat(prompt, **EXACT)) for prompt in prompts]
    for prompt in prompts:
        files = len(os.listdir(fresh.cache))
        with fresh.open("POST", CHAT, {"messages": prompt, "stream": True, "ignore_eos": True}):
            while len(os.listdir(fresh.cache)) == files:  # Until a file is being written.
                pass
            fresh.stop(signal.SIGKILL)
        fresh.start()
        assert cache("verify", fresh.cache)[0] == 0
        assert not list(fresh.cache.glob("*.tmp"))
    assert [answer_of(fresh.chat(prompt, **EXACT)) for prompt in prompts] == want


def test_damaged_files_are_quarantined_and_cost_only_time(fresh):
    want = answer_of(fresh.chat(LONG, **EXACT))
    rng = random.Random(1)
    for _ in range(4):
        fresh.stop()
        victim = rng.choice(sorted(fresh.cache.glob("*.seg")))
        data = bytearray(victim.read_bytes())
        data[rng.randrange(len(data))] ^= 1
        victim.write_bytes(data)
        fresh.start()
        assert answer_of(fresh.chat(LONG, **EXACT)) == want
        assert victim.with_suffix(".seg.bad").exists()
        fresh.await_log(f"quarantined {victim.name}")


def test_a_second_server_reads_and_says_that_it_cannot_write(fresh):
    fresh.chat(LONG)
    fresh.restart()
    files = sorted(os.listdir(fresh.cache))
    with Server("random:tiny", fresh.cache) as second:
        assert "read-only" in second.log
        assert computed(second.chat(LONG)) < 10
        second.chat(prose(1000, 3))
    assert sorted(os.listdir(fresh.cache)) == files


def test_a_folder_that_cannot_be_used_or_vanishes_fails_no_request(tmp_path):
    (tmp_path / "disk").write_text("a file in the way")
    with Server("random:tiny", tmp_path / "disk" / "cache") as server:
        assert "cannot write to" in server.log
        server.chat(LONG)
        (tmp_path / "disk").unlink()
        server.restart()
        assert computed(server.chat(LONG)) < 10
        shutil.rmtree(tmp_path / "disk")
        assert computed(server.chat(LONG)) < 10
        server.restart()
        assert computed(server.chat(LONG)) < 10


@pytest.mark.heavy
def test_eight_conversations_take_turns(fresh):
    opening = system(fresh.filler(3000, 0))

    def converse(number):
        messages, least, spent, before = [opening], 0, 0, 3000
        for turn in range(10):
            messages.append(user(fresh.filler(350 if turn else 1500, 100 * number + turn + 1)))
            answer = fresh.chat(messages, **force("Noted, thank you."))
            messages.append(message_of(answer))
            least += answer["usage"]["prompt_tokens"] - before
            spent += computed(answer)
            before = answer["usage"]["prompt_tokens"]
            fresh.chat(f"Give conversation {number} a title, take {turn}.")
        return least, spent

    with ThreadPoolExecutor(8) as pool:
        least, spent = map(sum, zip(*pool.map(converse, range(8)), strict=True))
    print(f"computed {spent} tokens, {spent / (least + 3000):.3f} times the least")
    assert spent <= 1.4 * (least + 3000)


@pytest.mark.threads
def test_a_short_request_does_not_wait_for_a_long_one(fresh):
    long_reply = {"messages": [user("Go on.")], "ignore_eos": True}
    for body in ({"messages": [user(fresh.filler(200_000, 1))]}, long_reply):
        with fresh.open("POST", CHAT, {**body, "stream": True}):
            fresh.await_running()
            fresh.chat("Quick.")
            assert fresh.get("/v1/status")["status"] != "idle"
        fresh.await_idle()


@pytest.mark.threads
def test_limits_change_while_serving_and_clear_forgets_everything(fresh):
    for seed in range(6):
        fresh.chat(prose(800, seed))
    fresh.restart()
    assert fresh.get("/v1/status")["cache"]["held_bytes"] > 8 << 20
    stats = fresh.post("/v1/cache/limits", {"max_bytes": "8MiB", "low_water": 0.5})
    assert (
        0
        < sum(f.stat().st_size for f in fresh.cache.glob("*.s*"))
        <= stats["held_bytes"]
        <= 4 << 20
    )
    assert cached(fresh.chat(prose(800, 5))) > 0
    assert fresh.request("POST", "/v1/cache/limits", {"low_water": 2})[0] == 400
    assert fresh.post("/v1/cache/clear")["held_bytes"] == 0
    assert cached(fresh.chat(prose(800, 5))) == 0


def test_cache_commands_are_safe_beside_a_server(fresh):
    want = answer_of(fresh.chat(LONG, **EXACT))
    fresh.restart()
    (fresh.cache / "notes.txt").write_text("not ours")
    entries = cache("list", fresh.cache)[1]["entries"]
    assert {"system", "human"} <= {entry["kind"] for entry in entries}
    assert "random:tiny" in run("cache", "list", "--cache-dir", fresh.cache).stdout
    assert cache("verify", fresh.cache)[0] == 0
    with (fresh.cache / f"{entries[0]['id']}.snap").open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    status, report = cache("verify", fresh.cache)
    assert (status, report["damaged_files"]) == (1, 1)
    assert cache("prune", fresh.cache)[1]["freed_bytes"] == entries[0]["snapshot_bytes"]

    done = threading.Event()

    def meddle():
        while not done.is_set():
            for command in (["prune", "--cache-max-bytes", "3M"], ["verify"], ["clear"]):
                assert cache(command[0], fresh.cache, *command[1:])[0] == 0
                time.sleep(0.05)

    with ThreadPoolExecutor(1) as pool:
        meddler = pool.submit(meddle)
        try:
            for seed in range(5):
                assert answer_of(fresh.chat(LONG, **EXACT)) == want
                fresh.chat(prose(500, seed))
        finally:
            done.set()
        meddler.result()
    fresh.stop()
    cache("clear", fresh.cache)
    assert {f.name for f in fresh.cache.rglob("*") if f.is_file()} == {"lock", "notes.txt"}


def test_a_version_1_store_opens_whole(tmp_path):
    """tests/reference/make_store_fixture.py wrote it, once. It must never be written again."""
    with tarfile.open(ROOT / "tests" / "data" / "store-v1.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    assert cache("verify", tmp_path / "cache")[1]["checkpoints"] == 4
    for case in json.loads((tmp_path / "expected.json").read_text()):
        with Server(tmp_path / "model", tmp_path / "cache", *case["flags"]) as server:
            answer = server.post(CHAT, case["request"])
            assert cached(answer) == case["cached"]
            assert [value for _, value in logprobs(answer)] == pytest.approx(
                case["logprobs"], abs=0.1
            )
            assert "quarantined" not in server.log
