"""Drafts change no reply, and the MTP layer guesses what transformers' parts do."""

from collections import Counter

import numpy as np
import pytest

from agent import assistant, cached, force, logprobs, message_of, user
from harness import mtp
from harness.gguf_files import gguf_name, hybrid_gguf
from harness.models import make_tensors
from harness.server import ROOT, Server, run

QUIET = {"chat_template_kwargs": {"enable_thinking": False}, "logprobs": True}


def drafts(answer):
    return answer["timings"].get("draft_n_accepted", 0), answer["timings"].get("draft_n", 0)


@pytest.mark.parametrize("name", mtp.MODELS)
def test_mtp_logits(name, tmp_path):
    m = mtp.MODELS[name]
    mtp.check_guesses(mtp.write(tmp_path / "model", m, make_tensors(m), mtp.mtp_tensors(m)), name)


@pytest.fixture(scope="module")
def predictable(tmp_path_factory):
    return mtp.write_predictable(tmp_path_factory.mktemp("model"))


def converse(server, **settings):
    """Three turns, the last after a restart."""
    messages, answers = [user(server.filler(700, 1))], []
    for turn in range(3):
        if turn == 2:
            server.restart()
        answers.append(server.chat(messages, max_tokens=60, ignore_eos=True, **QUIET, **settings))
        messages += [assistant(message_of(answers[-1])["content"]), user(f"Go on, {turn}")]
    assert cached(answers[2]) > 700
    return answers


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 5, "presence_penalty": 1}])
def test_replies_are_the_same_bit_for_bit_across_a_restore(predictable, tmp_path, sampling):
    with Server(predictable, tmp_path / "none", "--draft", "none") as server:
        plain = converse(server, **sampling)
    assert [drafts(answer) for answer in plain] == [(0, 0)] * 3
    for kind, length in (("mtp", 3), ("auto", 15), ("auto", 0)):
        flags = "--draft", kind, "--draft-tokens", length
        with Server(predictable, tmp_path / f"{kind}{length}", *flags) as server:
            drafted = converse(server, **sampling)
        assert list(map(logprobs, drafted)) == list(map(logprobs, plain))
        right, made = np.array(list(map(drafts, drafted))).T
        assert not length or (right.all() and (not sampling or (right < made).all()))


def test_guesses_survive_a_restore_and_checkpoints_cross_between_settings(predictable, tmp_path):
    on, settings = ("--draft", "mtp", "--draft-tokens", 2), {"max_tokens": 300, "ignore_eos": True}
    with Server(predictable, tmp_path / "a", *on) as server:
        prompt = server.filler(2500, 1)
        cold = server.chat(prompt, **settings, **QUIET)
        again = server.chat(prompt, **settings, **QUIET)
        server.restart()
        warm = server.chat(prompt, **settings, **QUIET)
        with server.open("GET", "/metrics") as response:
            counter = f'draft_tokens_accepted_total{{source="mtp"}} {drafts(warm)[0]}\n'
            assert counter in response.read().decode()
    assert cached(warm) > 2500 and drafts(cold) == drafts(again) == drafts(warm)

    bare = mtp.write_predictable(tmp_path / "bare", with_mtp=False)
    assert (
        "--draft mtp: tensor 'mtp.fc.weight' is missing"
        in run("serve", bare, "--port", 0, *on).stderr
    )
    with Server(bare, tmp_path / "b") as server:
        server.chat(prompt, **QUIET)
    for model, cache, flags in ((bare, "a", ()), (predictable, "b", on)):
        with Server(model, tmp_path / cache, *flags) as server:
            crossed = server.chat(prompt, **settings, **QUIET)
        assert cached(crossed) > 2500 and logprobs(crossed) == logprobs(cold)
    assert drafts(crossed)[0] > 0


@pytest.mark.heavy
def test_sampled_tokens_keep_their_distribution(predictable, tmp_path):
    """By a chi-squared test of the third token, which drafts decide, on seeds that differ."""
    runs, counts = 1500, []
    for first, flags in ((0, ("--draft", "none")), (runs, ("--draft-tokens", 3))):
        with Server(predictable, tmp_path / str(first), *flags) as server:
            body = {
                "prompt": [5, 6, 7],
                "max_tokens": 5,
                "temperature": 1,
                "top_k": 3,
                "logprobs": 0,
            }
            answers = [
                server.post("/v1/completions", body | {"seed": first + i}) for i in range(runs)
            ]
        counts.append(Counter(a["choices"][0]["logprobs"]["tokens"][2] for a in answers))
    assert runs / 4 < sum(drafts(answer)[0] for answer in answers) < 2.5 * runs
    common = [token for token, n in (counts[0] + counts[1]).items() if n >= 10]
    chi = sum((counts[0][t] - counts[1][t]) ** 2 / (counts[0][t] + counts[1][t]) for t in common)
    assert len(common) >= 8 and chi < len(common) + 4 * (2 * len(common)) ** 0.5


def test_a_draft_stops_at_every_limit(tmp_path):
    flags = "--allow-forced-output", "--draft-tokens", 15, "--ctx-size", 700
    with Server("random:tiny", tmp_path, *flags) as server:
        text = server.filler(200, 1)
        whole = server.chat(text, **force(text))
        assert message_of(whole)["content"] == text and drafts(whole)[0] > 150
        assert f"drafts={drafts(whole)[0]}/{drafts(whole)[1]}" in server.line_of(whole)
        for limit in range(30, 48):
            cut = server.chat(text, max_tokens=limit, **force(text))
            assert cut["usage"]["completion_tokens"] == limit
        stop = text[300:330]
        stopped = server.chat(text, stop=stop, **force(text))
        assert message_of(stopped)["content"].rstrip() == text[: text.index(stop)].rstrip()
        assert server.chat(text, **force(text * 5))["usage"]["total_tokens"] == 700


@pytest.mark.heavy
def test_real_weights_copy_a_text_alike_with_fewer_passes(smollm, tmp_path):
    text = (ROOT / "LICENSE").read_text()
    prompt = f"```\n{text}```\nHere is the same text again:\n```\n{text[:120]}"
    body = {"prompt": prompt, "max_tokens": 150, "temperature": 0, "logprobs": 0}
    answers = []
    for flags in (("--draft", "none"), ("--draft-tokens", 7)):
        with Server(smollm, tmp_path / flags[0], *flags) as server:
            answers.append(server.post("/v1/completions", body))
    assert answers[0]["choices"] == answers[1]["choices"]
    assert drafts(answers[1])[0] > 100


def test_mtp_logits_from_gguf(tmp_path):
    m = mtp.MODELS["mtp_moe"]
    file = hybrid_gguf(m)
    file.set(block_count=5, nextn_predict_layers=1)
    names = {"fc": "eh_proj", "norm": "shared_head_norm"}
    names |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    for name, tensor in mtp.mtp_tensors(m).items():
        own = names.get(name.split(".")[1])
        theirs = (
            f"blk.4.nextn.{own}.weight"
            if own
            else gguf_name(name.replace("mtp.layers.0", "layers.4"))
        )
        file.tensors[theirs] = tensor + 1 if "norm" in name else tensor
    mtp.check_guesses(file.write(tmp_path / "model.gguf"), "mtp_moe")
