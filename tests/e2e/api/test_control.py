"""The operator's routes, and the checks that every route makes."""

import gzip
import re
import socket

import pytest

from agent import CHAT, RESPONSES, assistant, cached, force, message_of, system, tool, user
from harness.server import PATIENCE, ROOT, Server, await_true

ROUTES = re.findall(
    r'\{"([A-Z]+)", "([^"]*)", qw_route_\w+,\s+(\w+)', (ROOT / "src/api/routes.c").read_text()
)
PUBLIC = {"", "/dashboard/*", "/health", "/health/ready", "/readyz", "/healthz", "/livez"}


def test_every_route_checks_the_key_the_origin_the_host_and_the_size(tmp_path):
    assert len(ROUTES) == (ROOT / "src/api/routes.c").read_text().count('", qw_route_') > 30
    key = {"x-api-key": "k"}
    bomb = gzip.compress(b" " * ((64 << 20) + 1), 1)
    with Server("random:tiny", tmp_path, "--api-key", "k") as server:

        def status(method, path, headers, body=b"{}"):
            with server.open(method, path, body, headers) as response:
                return response.status

        for method, pattern, _ in ROUTES:
            path = pattern.replace("*", "main.js") or "/"
            for spelling in (path, f"/v1{path}/"):
                for wrong in ({}, {"Authorization": "Bearer K"}):
                    assert status(method, spelling, wrong) == (200 if pattern in PUBLIC else 401)
            for foreign in (
                {"Origin": "https://other.example"},
                {"Host": "other.example"},
                {"Sec-Fetch-Site": "cross-site"},
            ):
                assert status(method, path, key | foreign) == 403, (path, foreign)
            with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as asking:
                head = f"{method} {path} HTTP/1.1\r\nx-api-key: k\r\nExpect: 100-continue\r\n"
                asking.sendall(f"{head}Content-Length: {(64 << 20) + 1}\r\n\r\n".encode())
                assert asking.recv(12) == b"HTTP/1.1 413", path
            assert status(method, path, key) in (200, 400, 404), path

        for path in (
            pattern for _, pattern, flags in ROUTES if flags in ("TRAFFIC", "QW_ROUTE_BODY")
        ):
            answer = server.request("POST", path, b'{"a":' + b"[" * 128 + b"]" * 128 + b"}", key)
            assert answer[0] == 400 and "128 levels" in str(answer[1]), path
        assert status("POST", "/api/chat", key | {"Content-Encoding": "gzip"}, bomb) == 413
        assert list(server.request("GET", "/api/tags")[1]) == ["error"]


def test_refusals_are_listed_and_counted_and_a_clear_erases_their_messages(tmp_path):
    with Server("random:tiny", tmp_path, "--ctx-size", 100) as server:
        server.request("POST", CHAT, {"messages": [{"role": "secret"}]}, {"User-Agent": "ed/1 é"})
        server.request("GET", "/v1/models", None, {"Origin": "https://other.example"})
        server.request("POST", "/api/generate", {"prompt": "word " * 200})
        server.stream(RESPONSES, {"input": "word " * 200})
        refused = server.get("/v1/requests")["refused"][::-1]
        assert [(r["status"], r["reason"], r["path"]) for r in refused] == [
            (400, "invalid_request", CHAT),
            (403, "forbidden", "/v1/models"),
            (400, "context_length_exceeded", "/api/generate"),
            (400, "context_length_exceeded", RESPONSES),
        ]
        assert (refused[0]["client"], refused[0]["address"]) == ("ed/1 \ufffd", "127.0.0.1")
        assert "'secret'" in refused[0]["message"]
        with server.open("GET", "/metrics") as response:
            page = response.read().decode()
        counts = dict(re.findall(r'qwarm_requests_refused_total\{reason="(\w+)"\} ([1-9])', page))
        assert counts == {"invalid_request": "1", "forbidden": "1", "context_length_exceeded": "2"}
        totals = server.get("/v1/status")["totals"]
        assert (totals["refused"], totals["requests"]) == (4, 0)
        server.request("DELETE", "/v1/cache")
        assert "secret" not in str(server.get("/v1/requests"))
        assert len(server.get("/v1/requests")["refused"]) == 4


def test_qmlxs_cache_routes(fresh):
    prompt = fresh.filler(1000, 1)
    fresh.chat(prompt)
    fresh.restart()
    stats = fresh.get("/v1/cache/stats")
    assert stats == fresh.get("/v1/status")["cache"] and stats["checkpoints"] > 0
    status, cleared = fresh.request("DELETE", "/v1/cache")
    assert (status, cleared["checkpoints"], cleared["held_bytes"]) == (200, 0, 0)
    assert cached(fresh.chat(prompt)) == 0


def conversation_of(server, request_id):
    [listed] = [r for r in server.get("/v1/requests")["data"] if r["id"] == request_id]
    return listed.get("conversation")


def files_with(server, word):
    return [f for f in server.cache.rglob("*") if f.is_file() and word.encode() in f.read_bytes()]


@pytest.mark.threads
def test_forgetting_one_conversation_spares_the_others(fresh):
    opening = system(fresh.filler(1000, 1))
    chats = {
        word: [opening, user(fresh.filler(900, seed))] for seed, word in enumerate(["kiwi", "plum"])
    }

    def take_turn(word):
        answer = fresh.chat(chats[word], tools=[tool()], **force("Yes.", f"The {word} plan."))
        chats[word] += [assistant(message_of(answer)["content"]), user(fresh.filler(600, 7))]
        return answer

    for word in ("kiwi", "plum", "kiwi", "plum"):
        take_turn(word)
    fresh.restart()
    plum, kiwi = (conversation_of(fresh, take_turn(word)["id"]) for word in ("plum", "kiwi"))
    assert len(files_with(fresh, "kiwi plan")) == 3 and kiwi != plum

    endless = {"messages": chats["kiwi"], "tools": [tool()], "stream": True, "ignore_eos": True}
    with fresh.open("POST", CHAT, endless) as response:
        running = response.headers["X-Request-Id"]
        await_true(lambda: [j for j in fresh.get("/v1/status")["queue"] if j["generated_tokens"]])
        assert fresh.request("DELETE", f"/v1/cache/conversations/{kiwi}")[0] == 200
    fresh.await_log(f"id={running}")
    assert conversation_of(fresh, running) is None
    assert {r.get("conversation") for r in fresh.get("/v1/requests")["data"]} == {None, plum}
    for gone in (kiwi, "0" * 16, "nonsense"):
        assert fresh.request("DELETE", f"/v1/cache/conversations/{gone}")[0] == 404

    fresh.restart()
    assert files_with(fresh, "kiwi plan") == [] and len(files_with(fresh, "plum plan")) == 3
    shared = len(fresh.tokens(fresh.post("/apply-template", endless)["prompt"].split("user\n")[0]))
    assert 1000 < cached(take_turn("kiwi")) <= shared
    assert cached(take_turn("plum")) > shared + 2000


def test_status_and_metrics_cover_every_model(tmp_path):
    with Server("random:tiny", tmp_path, "random:tiny-moe") as server:
        body = {"model": "random:tiny-moe", "messages": [user("Hi")], "ignore_eos": True}
        with server.open("POST", CHAT, body | {"stream": True}, {"User-Agent": "ed/1"}):
            server.await_running()
            status = server.get("/v1/status")
            with server.open("GET", "/metrics") as response:
                page = response.read().decode()
        assert [(j["model"], j["client"]) for j in status["queue"]] == [(body["model"], "ed/1")]
        assert [m["running"] for m in status["models"]] == [0, 1]
        assert all(m["host_bytes"] >= m["weight_bytes"] > 0 for m in status["models"])
        assert status["pid"] == server.process.pid
        assert 'qwarm_model_loaded{model="random:tiny-moe"} 1\n' in page
        assert "qwarm_requests_running 1\n" in page
