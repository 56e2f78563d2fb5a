"""A clear, by the route or by the command, while the server is at work."""

import pytest

from agent import CHAT, cached, call_text, force, message_of, result, tool, user
from harness.server import await_true, events, run

pytestmark = [pytest.mark.threads, pytest.mark.parametrize("how", ["route", "command"])]


def clear(server, how):
    if how == "route":
        server.post("/v1/cache/clear")
    else:
        with server.paused():
            assert run("cache", "clear", "--cache-dir", server.cache).returncode == 0


def files(server):
    return {path.name for path in server.cache.rglob("*") if path.is_file()} - {"lock"}


def test_a_running_prefill_and_an_idle_conversation_write_nothing_back(fresh, how):
    idle, text = fresh.filler(600, 1), fresh.filler(100_000, 2)
    fresh.chat(idle)
    with fresh.open("POST", CHAT, {"messages": [user(text)], "stream": True}):
        await_true(lambda: any(name.endswith(".snap") for name in files(fresh)))
        clear(fresh, how)
        assert fresh.get("/v1/status")["num_running"] == 1
    fresh.await_idle()
    fresh.restart()
    assert files(fresh) == set()
    assert cached(fresh.chat(idle)) == 0


def test_a_running_reply_leaves_no_record_and_no_work_ahead(fresh, how):
    body = {"messages": [user("Read it.")], "tools": [tool()]}
    reply = message_of(fresh.post(CHAT, body | force(call_text(path="a"), "A secret.")))
    reply.pop("reasoning_content")
    body["messages"] += [reply, result(reply["tool_calls"][0]["id"], "Its text.")]
    assert "A secret." in fresh.post("/apply-template", body)["prompt"]
    answer = force("Done.", fresh.filler(1500, 1))
    with fresh.open("POST", CHAT, body | answer | {"stream": True}) as response:
        stream = events(response)
        next(stream)
        clear(fresh, how)
        assert "timings" in list(stream)[-1]
    assert "A secret." not in fresh.post("/apply-template", body)["prompt"]
    fresh.await_idle()
    fresh.stop()
    assert files(fresh) == set()
