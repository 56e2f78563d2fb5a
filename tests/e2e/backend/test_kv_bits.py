"""--kv-bits 8: KV at 8 bits in memory, which the store then keeps as it is."""

import pytest

from agent import cached, logprobs, user
from harness.formats import FORMATS
from harness.scores import errors, golden
from harness.server import Server

KV_8 = "--kv-bits", 8


def test_it_stays_near_transformers_also_after_an_idle_unload(tmp_path):
    model = FORMATS["yarn"][1](tmp_path / "model")
    with Server(model, tmp_path, "--quantize", "none", *KV_8, "--idle-unload", 0.05) as server:
        server.await_log("unloaded")
        error = errors(server, golden("yarn"))
    # At 16 bits the mean is below 0.001.
    assert 0.001 < error.mean() < 0.03 and error.max() < 0.3


@pytest.mark.parametrize("model", ["random:tiny", "random:tiny-qwen4"])
def test_a_restart_is_exact_and_16_bits_share_no_checkpoint(model, tmp_path):
    flags = *KV_8, "--draft", "mtp"
    with Server(model, tmp_path, *flags) as server:
        messages = [user(server.filler(300, 1))]
        first = server.chat(messages, logprobs=True, max_tokens=6)
    with Server(model, tmp_path, *flags, "--cache-bits", 4) as server:
        again = server.chat(messages, logprobs=True, max_tokens=6)
        assert cached(again) >= 300 and logprobs(again) == logprobs(first)
        assert "--cache-bits has no effect" in server.log
    with Server(model, tmp_path) as server:
        assert cached(server.chat(messages, max_tokens=1)) == 0


def test_it_nearly_doubles_the_context_that_fits(tmp_path):
    contexts = []
    for bits in (16, 8):
        with Server("random:tiny", tmp_path, "--memory-limit", "160M", "--kv-bits", bits) as server:
            contexts.append(server.get("/v1/status")["context"])
    assert 1.7 * contexts[0] < contexts[1] < 262144
