"""--attention-window, against transformers with a mask."""

import numpy as np
import pytest

from agent import assistant, cached, logprobs, system, user
from harness.scores import golden, prompt_logprobs
from harness.server import Server
from harness.windows import WINDOW, prompts

GOLDEN = golden("window")
FLAGS = "--quantize", "none", "--attention-window", WINDOW


def test_logprobs_equal_a_masked_reference_also_after_a_restore(hybrid, tmp_path):
    with Server(hybrid, tmp_path, *FLAGS) as server:
        for (ids, _), want in zip(prompts(), GOLDEN, strict=True):
            np.testing.assert_allclose(
                prompt_logprobs(server, ids), want, atol=0.02, equal_nan=False
            )
    (ids, _), want = prompts()[0], GOLDEN[0]
    with Server(hybrid, tmp_path / "other", *FLAGS, "--allow-forced-output") as server:
        server.post("/v1/completions", {"prompt": ids[:800], "max_tokens": 1})
        server.restart()
        checked = 0
        for end in range(820, 830):
            body = {"prompt": ids[:end], "max_tokens": 1, "logprobs": 0}
            body["qwarm_force"] = {
                "text": server.post("/detokenize", {"tokens": [ids[end]]})["content"]
            }
            answer = server.post("/v1/completions", body)
            if server.tokens(body["qwarm_force"]["text"]) != [ids[end]]:
                continue  # Half a character.
            [got] = answer["choices"][0]["logprobs"]["token_logprobs"]
            assert cached(answer) >= 799 and got == pytest.approx(want[end - 1], abs=0.02)
            checked += 1
        server.await_log("from=disk")
        assert checked >= 5


@pytest.mark.heavy
def test_the_window_changes_only_what_lies_beyond_it(hybrid, tmp_path):
    (ids, opening), want = prompts()[0], np.array(GOLDEN[0])
    with Server(hybrid, tmp_path, "--quantize", "none") as server:
        differences = abs(np.array(prompt_logprobs(server, ids)) - want)
    assert differences[: opening + WINDOW].max() < 0.02 < differences[opening + 2 * WINDOW :].mean()


def test_it_has_a_cache_of_its_own_in_which_restores_are_exact(tmp_path):
    with Server("random:tiny", tmp_path) as server:
        opening = system(server.filler(600, 1))
        messages = [opening, user(server.filler(900, 2)), assistant("Yes"), user("Why?")]
        server.chat(messages)
    with Server("random:tiny", tmp_path, "--attention-window", 64) as server:
        cold = server.chat(messages, logprobs=True)
        server.chat("A conversation without a system turn")
        server.restart()
        warm = server.chat(messages, logprobs=True)
    assert cached(cold) == 0 and cached(warm) > 1500
    assert logprobs(warm) == logprobs(cold)
