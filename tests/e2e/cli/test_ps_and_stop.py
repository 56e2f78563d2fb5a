"""`qwarm ps` and `stop`."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from agent import CHAT, cached, user
from harness.server import Server, await_true, run

BIG, SMALL = "random:tiny-moe", "random:tiny"


def test_ps_shows_models_and_requests_and_stop_saves_them(tmp_path, port):
    with Server(BIG, tmp_path, SMALL, "--swap", "--port", port) as server:
        where = "--url", server.url
        body = {"messages": [user("Hi")], "stream": True, "ignore_eos": True}
        with server.open("POST", CHAT, body) as stream:
            server.await_running()
            rows = [line.split() for line in run("ps", *where).stdout.splitlines() if line]
            assert [row[0] for row in rows if row[-1] == SMALL] == ["swapped"]
            firsts = [row[0] for row in rows if row[-1] == BIG]
            assert firsts == ["loaded", stream.headers["X-Request-Id"]]
        assert json.loads(run("ps", "--json", *where).stdout)["pid"] == server.process.pid

        assert f"it has {BIG}, {SMALL}" in run("stop", "other", *where).stderr
        assert run("stop", BIG, *where).returncode == 0
        await_true(lambda: not any(m["loaded"] for m in server.get("/v1/status")["models"]))

        prompt = server.filler(100, 1)
        server.chat(prompt, model=SMALL)
        assert "Stopped" in run("stop", *where).stdout
        assert SMALL in run("cache", "list", "--cache-dir", tmp_path).stdout
        for command in ("ps", "stop"):
            done = run(command, *where)
            assert done.returncode == 1 and "no server answers" in done.stderr
        assert server.process.wait() == 0
        server.restart()
        assert cached(server.chat(prompt, model=SMALL)) >= 100


def test_stop_needs_the_key(tmp_path):
    with Server(SMALL, tmp_path, "--api-key", "k") as server:
        assert "see --api-key" in run("stop", "--url", server.url).stderr
        assert run("stop", "--url", server.url, "--api-key", "k").returncode == 0


def test_stop_spares_a_process_that_only_has_the_servers_number():
    """As happens with a server in a container, or behind a tunnel."""
    bystander = subprocess.Popen(["sleep", "600"])

    class Status(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"pid": bystander.pid}).encode())

    with HTTPServer(("127.0.0.1", 0), Status) as mock:
        threading.Thread(target=mock.handle_request, daemon=True).start()
        done = run("stop", "--url", f"127.0.0.1:{mock.server_port}")
    survived = bystander.poll() is None
    bystander.kill()
    bystander.wait()
    assert survived and done.returncode == 1 and "no process of yours" in done.stderr
