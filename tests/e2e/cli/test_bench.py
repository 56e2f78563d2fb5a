"""`qwarm bench sweep` and `warm`, against qwarm and against a server that is not qwarm."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest

from harness.server import Server, run

SVG = "{http://www.w3.org/2000/svg}"


def results(*arguments):
    done = run("bench", *arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["servers"]


def test_sweep_fits_the_context_with_prompts_that_never_hit(tmp_path):
    with Server("random:tiny", tmp_path, "--ctx-size", 6000) as server:
        for _ in range(2):
            [found] = results("sweep", "--url", server.url)
        assert [row["size"] for row in found["results"]] == [1024, 2048, 4096]
        for row in found["results"]:
            assert row["prompt_tokens"] == pytest.approx(row["size"], rel=0.25)
            assert row["prefill_tps"] * row["ttft_seconds"] == pytest.approx(
                row["prompt_tokens"], rel=1e-4
            )
        assert server.get("/v1/status")["totals"]["reused_tokens"] == 0
        table = run("bench", "sweep", "--url", server.url, "--seconds", 0)
        assert len(table.stdout.splitlines()) == 2 and "see --seconds" in table.stderr
        partial = run("bench", "sweep", "--url", server.url, "--sizes", "64k, 256", "--json")
        assert partial.returncode == 1 and "6000" in partial.stderr
        assert len(json.loads(partial.stdout)["servers"][0]["results"]) == 1
        assert (
            "--sizes: 'x'" in run("bench", "sweep", "--url", server.url, "--sizes", "1k,x").stderr
        )


def test_warm_resumes_live_and_then_from_disk(fresh, tmp_path):
    flags = "--sizes", "1k,2k", "--svg", tmp_path / "warm.svg"
    with Server("random:tiny", tmp_path / "off", "--disable-prefix-cache") as off:
        urls = "--url", f"<a> & b={fresh.url}", "--url", off.url + "/v1"
        cached, uncached = results("warm", *urls, *flags)
    for row in cached["results"]:
        cold, live, displaced = row["reused_tokens"].values()
        assert cold == 0 and min(live, displaced) > row["prompt_tokens"] - 16
    assert [any(row["reused_tokens"].values()) for row in uncached["results"]] == [False, False]
    origins = [request["from"] for request in fresh.get("/v1/requests")["data"]]
    last_follow_up, *others = origins
    assert last_follow_up == "disk" and others[1] == "nothing"
    # Each other conversation has two requests, and the first follow-up comes before them.
    slots = fresh.get("/v1/models")["data"][0]["max_num_seqs"]
    assert set(others[: 2 * slots + 1 : 2]) <= {"live", "undo"}
    chart = ElementTree.parse(tmp_path / "warm.svg")
    assert len(chart.findall(f"{SVG}circle")) == 12
    assert "<a> & b: random:tiny" in [text.text for text in chart.findall(f"{SVG}text")]


class Other(BaseHTTPRequestHandler):
    """A word is a token. It names no context, and its lines end in CRLF."""

    def log_message(self, *_):
        pass

    def send(self, text):
        self.wfile.write(text.encode())

    def do_GET(self):
        self.send('HTTP/1.0 200 OK\r\n\r\n{"data": [{"id": "m"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        words = sum(len(message["content"].split()) for message in body["messages"])
        usage = {"prompt_tokens": words + 5, "completion_tokens": body["max_tokens"]}
        self.send('HTTP/1.0 200 OK\r\n\r\n: hello\r\n\r\ndata:{"choices":[{"delta":{}}]}\r\n\r\n')
        time.sleep(0.05)
        self.send('data: {"choices":[{"delta":{"content":"a"},"finish_reason":null}]}\r\n\r\n')
        if body["model"] == "m":
            self.send('data: {"choices":[{"delta":{},"finish_reason":"length"}]}\r\n\r\n')
            self.send(
                f"data: {json.dumps({'choices': [], 'usage': usage})}\r\n\r\ndata: [DONE]\r\n"
            )


def test_another_server_is_timed_from_its_first_text():
    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        url = f"127.0.0.1:{other.server_port}"
        [found] = results("sweep", "--url", url)
        broken = run("bench", "sweep", "--url", url, "--model", "breaks off")
        other.shutdown()
    assert [row["prompt_tokens"] for row in found["results"]] == [1024, 2048]
    assert all(
        row["ttft_seconds"] >= 0.05 and row["decode_tps"] is None for row in found["results"]
    )
    assert broken.returncode == 1 and "before the reply's end" in broken.stderr
