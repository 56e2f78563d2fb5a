"""What the server chooses when the user does not: the weights' bits and the sampling."""

import json
import re
import shutil

from agent import CHAT, MESSAGES, RESPONSES, cached, user
from harness.server import Server, await_true, run

# From Qwen's model cards.
THINKING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "presence_penalty": 0}
NON_THINKING = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}


def bits_and_context(server):
    bits, context = server.await_log(r"--quantize (\d), .* context of (\d+)").groups()
    assert ("to 4 bits" in server.log) == (bits == "4" and "--quantize" not in server.command)
    return int(bits), int(context)


def test_auto_takes_4_bits_only_if_8_leave_no_room_for_64k_tokens(tmp_path):
    def load(limit, *flags):
        with Server("random:tiny", tmp_path, "--memory-limit", limit, *flags) as server:
            return bits_and_context(server)

    low, high = 100 * 2**20, 200 * 2**20
    (_, fewer), (_, more) = (load(limit, "--quantize", 8) for limit in (low, high))
    assert fewer < 65536 < more
    token_bytes = (high - low) / (more - fewer)
    enough = int(low + (65536 - fewer) * token_bytes)
    margin = int(8 * token_bytes)
    bits, context = load(enough + margin)
    assert bits == 8 and context >= 65536
    assert load(enough - margin)[0] == 4
    assert load(low, "--ctx-size", fewer) == (8, fewer)


def test_each_precision_keeps_checkpoints_of_its_own(tmp_path):
    """So `--quantize 4` resumes what auto wrote at 4 bits, and 8 bits never read it."""
    found = []
    for flags in (["--memory-limit", "100M", "--idle-unload", 0.01], [], ["--quantize", 4]):
        with Server("random:tiny", tmp_path, *flags) as server:
            if "--idle-unload" in flags:  # A reload keeps the choice.
                await_true(lambda server=server: not server.get("/v1/status")["loaded"])
            found.append((bits_and_context(server)[0], cached(server.chat("word " * 200)) > 0))
    assert found == [(4, False), (8, False), (4, True)]


def test_a_model_that_never_fits_is_refused_without_the_notice(tmp_path):
    done = run("serve", "random:27B", "--memory-limit", "1G", "--port", 0, "--cache-dir", tmp_path)
    assert done.returncode == 1 and "does not fit" in done.stderr
    assert not re.search("to 4 bits|--quantize 4", done.stderr)


def sample(server, thinking, route=CHAT, **settings):
    """The text of a seeded reply, which other settings would change."""
    messages, limit = (
        ("input", "max_output_tokens") if route == RESPONSES else ("messages", "max_tokens")
    )
    switch = {
        CHAT: {"chat_template_kwargs": {"enable_thinking": thinking}},
        MESSAGES: {"thinking": {"type": "adaptive" if thinking else "disabled"}},
        RESPONSES: {"reasoning": {"effort": "high" if thinking else "none"}},
    }[route]
    body = {messages: [user("Hi")], limit: 150, "seed": 1, "ignore_eos": True}
    answer = server.post(route, body | switch | settings)
    texts = re.findall(
        r'"(?:content|reasoning_content|text|thinking)": ("(?:\\.|[^"\\])*")', json.dumps(answer)
    )
    assert texts
    return texts


def test_sampling_follows_the_thinking_mode_on_every_route(tiny):
    for route in (CHAT, MESSAGES, RESPONSES):
        for thinking, own, other in [
            (True, THINKING, NON_THINKING),
            (False, NON_THINKING, THINKING),
        ]:
            default = sample(tiny, thinking, route)
            assert default == sample(tiny, thinking, route, **own)
            assert default != sample(tiny, thinking, route, **other)
    assert sample(tiny, False, top_k=3) == sample(tiny, False, **NON_THINKING | {"top_k": 3})


def test_qwens_file_sets_thinking_alone_and_a_flag_sets_both_modes(hybrid, tmp_path):
    model = shutil.copytree(hybrid, tmp_path / "model")
    shipped = {"temperature": 1.0, "top_p": 0.95, "top_k": 20}
    (model / "generation_config.json").write_text(json.dumps(shipped))
    with Server(model, tmp_path / "cache", "--default-top-k", 50) as server:
        for thinking, expected in [(True, THINKING | shipped), (False, NON_THINKING)]:
            default = sample(server, thinking)
            assert default == sample(server, thinking, **expected | {"top_k": 50})
            assert default != sample(server, thinking, **expected)
