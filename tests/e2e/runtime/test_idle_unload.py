import shutil
import sys

import pytest

from agent import CHAT, cached, logprobs, user
from harness import mtp
from harness.models import Hybrid, write_hybrid
from harness.server import Server, await_true


def await_unload(server):
    await_true(lambda: not server.get("/v1/status")["loaded"])


@pytest.mark.threads
def test_a_conversation_goes_on_bit_for_bit_after_an_unload(tmp_path):
    with Server("random:tiny", tmp_path, "--idle-unload", 0.05) as server:
        prompt = server.filler(300, 1)
        first = server.chat(prompt, logprobs=True)
        for _ in range(2):
            await_unload(server)
            assert server.get("/health")["ready"] and server.get("/v1/models")["data"]
            assert server.tokens("Still here") and not server.get("/v1/status")["loaded"]
            again = server.chat(prompt, logprobs=True)
            assert cached(again) >= 300 and logprobs(again) == logprobs(first)
        await_unload(server)
        server.post("/v1/cache/clear")
        assert cached(server.chat(prompt)) == 0
        await_unload(server)
    assert server.log.count("loaded random:tiny again") >= 3


def test_changed_weights_are_refused_until_the_old_ones_are_back(tmp_path):
    model = write_hybrid(tmp_path / "model", Hybrid())
    shutil.copytree(model, tmp_path / "kept")
    with Server(model, tmp_path / "cache", "--idle-unload", 0.05) as server:
        first = server.chat("Hi", logprobs=True)
        await_unload(server)
        shutil.rmtree(model)
        body = {"messages": [user("Hi")]}
        status, answer = server.request("POST", CHAT, body)
        assert status == 503 and "cannot load" in answer["error"]["message"]
        write_hybrid(model, Hybrid(seed=99))
        status, answer = server.request("POST", CHAT, body)
        assert status == 503 and "its files have changed" in answer["error"]["message"]
        shutil.copytree(tmp_path / "kept", model, dirs_exist_ok=True)
        assert logprobs(server.chat("Hi", logprobs=True)) == logprobs(first)


def test_files_may_lose_or_gain_their_mtp_layer_while_unloaded(tmp_path):
    model = mtp.write_predictable(tmp_path / "model")
    settings = {"logprobs": True, "max_tokens": 20, "ignore_eos": True}
    with Server(model, tmp_path / "cache", "--idle-unload", 0.05, "--draft-tokens", 2) as server:
        prompt = server.filler(100, 1)
        first = server.chat(prompt, **settings)
        for with_mtp in (False, True):
            await_unload(server)
            shutil.rmtree(model)
            mtp.write_predictable(model, with_mtp)
            again = server.chat(prompt, **settings)
            assert cached(again) >= 100 and logprobs(again) == logprobs(first)
        assert again["timings"]["draft_n"] > 0


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_unloading_gives_the_memory_back(tmp_path):
    with Server("random:35B-A3B:1", tmp_path, "--idle-unload", 0.2) as server:
        server.chat("Hi", max_tokens=2)
        await_unload(server)
        assert server.process_status("VmRSS") * 1024 < server.peak_memory() / 10
