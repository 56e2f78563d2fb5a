"""The server stays within its memory and its open files, and survives a full disk."""

import json
import resource
import socket
import sys
from contextlib import ExitStack, suppress

import pytest

from agent import CHAT, MESSAGES, RESPONSES, force, system, user
from harness.server import PATIENCE, Server, await_true

MIB = 1 << 20
ENDLESS = {"messages": [user("Hi")], "stream": True, "ignore_eos": True, "max_tokens": 10**6}


def with_objects(body, count):
    """Replaces "OBJECTS" with a list of empty objects, whose tree takes 850 bytes for each."""
    return json.dumps(body).replace('"OBJECTS"', "[" + ",".join(["{}"] * count) + "]").encode()


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_an_open_request_keeps_only_the_json_that_it_needs(tiny):
    before = tiny.process_status("VmRSS") * 1024
    unused = [
        ENDLESS | {"metadata": "OBJECTS"},
        ENDLESS | {"messages": [user("Hi") | {"x": "OBJECTS"}]},
    ]
    with ExitStack() as stack:
        for body in unused:
            assert (
                stack.enter_context(tiny.open("POST", CHAT, with_objects(body, 200_000))).status
                == 200
            )
        assert tiny.process_status("VmRSS") * 1024 - before < 80 * MIB  # Each tree took 160 MiB.


@pytest.mark.heavy
def test_waiting_and_arriving_requests_share_one_limit(tiny):
    def announce(route, size):
        """The status and body that a client gets for its headers alone."""
        with socket.create_connection(("127.0.0.1", tiny.port), timeout=PATIENCE) as client:
            head = (
                f"POST {route} HTTP/1.1\r\nContent-Length: {size}\r\nExpect: 100-continue\r\n\r\n"
            )
            client.sendall(head.encode())
            with client.makefile("rb") as answer:
                status = int(answer.readline().split()[1])
                return status, json.loads(
                    answer.read().split(b"\r\n\r\n")[1]
                ) if status != 100 else None

    # A schema is kept as a tree, here of about 400 MiB.
    large = ENDLESS | {
        "response_format": {"type": "json_schema", "schema": {"examples": "OBJECTS"}}
    }
    large["qwarm_force"] = {"text": "a b " * 50_000}
    with ExitStack() as stack:
        assert (
            stack.enter_context(tiny.open("POST", CHAT, with_objects(large, 490_000))).status == 200
        )
        assert announce(CHAT, 60 * MIB)[0] == 100
        arriving = stack.enter_context(socket.create_connection(("127.0.0.1", tiny.port)))
        arriving.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (60 * MIB))
        arriving.sendall(b" " * (59 * MIB))
        await_true(lambda: announce(CHAT, 60 * MIB)[0] == 429)
        assert announce(RESPONSES, 60 * MIB)[1]["error"]["code"] == "rate_limit_exceeded"
        assert announce(MESSAGES, 60 * MIB)[1]["type"] == "error"
        status, answer = tiny.request("POST", CHAT, with_objects(large, 130_000))
        assert status == 429 and "of the 512 MiB" in answer["error"]["message"]
        assert tiny.tokens("A small request is still served.")
    await_true(lambda: announce(CHAT, 60 * MIB)[0] == 100)


@pytest.mark.parametrize("ulimit", ["-S -n 256", "-n 256"], ids=["soft limit", "hard limit"])
def test_connections_leave_open_files_for_the_store(tmp_path, ulimit):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 1024), hard))
    with Server("random:tiny", tmp_path, ulimit=ulimit) as server, ExitStack() as stack:
        first = server.connect()
        stack.callback(first.close)

        def ask(method, path, body=None):
            first.request(method, path, body and json.dumps(body))
            return json.load(first.getresponse())

        body = {"messages": [system(server.filler(1200, 1)), user("Hi")], "max_tokens": 1}
        ask("GET", "/health")
        served = 0
        for _ in range(300):
            with suppress(ConnectionError):
                idle = stack.enter_context(
                    socket.create_connection(("127.0.0.1", server.port), timeout=PATIENCE)
                )
                idle.sendall(b"GET /livez HTTP/1.1\r\n\r\n")
                served += idle.recv(4096).startswith(b"HTTP/1.1 200")
        assert served == 300 if "-S" in ulimit else 100 < served < 128
        assert "choices" in ask("POST", CHAT, body)
        await_true(lambda: ask("GET", "/v1/status")["cache"]["written_bytes"])
        assert "warning" not in server.log
        assert ("accepting at most 128 connections" in server.log) == ("-S" not in ulimit)


def test_a_full_disk_leaves_only_whole_lines_in_the_record(tmp_path):
    record = tmp_path / "record.jsonl"
    partial = '{"path": "/v1/chat/comp'
    record.write_text(partial)
    flags = "--record", record, "--disable-prefix-cache", "--allow-forced-output"
    with Server("random:tiny", tmp_path, *flags, ulimit="-f 8") as server:  # 4 or 8 KiB.
        server.chat("First", **force("1"))
        server.chat("Too large", **force("2"), padding="x" * 9000)
        server.await_log("cannot record requests")
        server.chat("Third", **force("3"))
    old, *lines, end = record.read_text().split("\n")
    assert (old, end) == (partial, "")
    assert sorted(json.loads(line)["reply"]["text"] for line in lines) == ["1", "3"]
