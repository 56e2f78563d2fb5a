"""Three workers behind the HAProxy configuration that is shipped."""

import contextlib
import copy
import json
import shutil
import signal
import socket
import subprocess

import pytest

from agent import CHAT, cached, call_text, computed, force, logprobs, message_of, result, tool, user
from harness.server import PATIENCE, ROOT, Server, await_true, events, reserved_port, run

INTERVAL = 2048
pytestmark = pytest.mark.skipif(not shutil.which("haproxy"), reason="there is no haproxy")


@pytest.fixture
def cluster(tmp_path):
    """The workers, and a client of the proxy."""
    folders = [tmp_path / name for name in "abc"]
    flags = [word for folder in folders for word in ("--cache-read-dir", folder)]
    flags.append("--allow-forced-output")
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in folders]
        workers = [
            stack.enter_context(Server("random:tiny", folder, *flags, "--port", port))
            for folder, port in zip(folders, ports, strict=True)
        ]
        door = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        door.setblocking(False)
        config = (ROOT / "packaging/haproxy.cfg").read_text()
        config = config.replace("127.0.0.1:8000", f"fd@{door.fileno()}")
        # A worker that a busy machine holds up must not pass for a dead one.
        config = config.replace("defaults\n", f"defaults\n    timeout check {PATIENCE}s\n")
        for i, worker in enumerate(workers):
            config = config.replace(f"127.0.0.1:800{i + 1}", f"127.0.0.1:{worker.port}")
        (tmp_path / "haproxy.cfg").write_text(config)
        command = ["haproxy", "-db", "-f", tmp_path / "haproxy.cfg"]
        log = stack.enter_context((tmp_path / "haproxy.log").open("w"))
        proxy = stack.enter_context(subprocess.Popen(command, pass_fds=[door.fileno()], stderr=log))
        stack.callback(proxy.kill)
        front = copy.copy(workers[0])
        front.port = door.getsockname()[1]
        yield workers, front


def ask(front, messages, session, **settings):
    body = {"messages": messages, "tools": [tool()], **settings}
    status, answer = front.request("POST", CHAT, body, {"x-session-id": session})
    assert status == 200, answer
    return answer


def await_saved(workers, tokens):
    def deepest(worker):
        entries = json.loads(run("cache", "list", "--json", "--cache-dir", worker.cache).stdout)
        return max((e["tokens"] for e in entries["entries"] if e["snapshot_bytes"]), default=0)

    await_true(lambda: max(map(deepest, workers)) >= tokens)


def home_of(workers, answer):
    living = [worker for worker in workers if worker.process.poll() is None]
    return next(w for w in living if answer["id"] in str(w.get("/v1/requests")))


def test_a_conversation_outlives_two_workers(cluster, fresh, tmp_path):
    workers, front = cluster
    messages, control, homes = [user("Read them all.")], [user("Read them all.")], []
    for step in range(18):
        # Reasoning that ended in a full stop would be forced in other tokens than a prompt has.
        forced = force(call_text(path=step), f"Step {step}")
        answer = ask(front, messages, "one", **forced)
        homes.append(home_of(workers, answer))
        assert step not in range(1, 6) or (homes[-1] is homes[0] and computed(answer) < 800)
        assert computed(answer) <= INTERVAL + 800 and (step < 6 or cached(answer) > 2000)
        # Each server knows a reply only by the call id that it issued itself.
        for history, own in ((messages, answer), (control, ask(fresh, control, "", **forced))):
            reply = message_of(own)
            reply.pop("reasoning_content")  # Only the record of the reply brings it back.
            history += [reply, result(reply["tool_calls"][0]["id"], fresh.filler(700, step))]
        await_saved(workers, answer["usage"]["prompt_tokens"] - INTERVAL)
        if step == 11:  # Or a retry could go from one dead worker to the other.
            await_true(lambda: "is DOWN" in (tmp_path / "haproxy.log").read_text())
        if step in (5, 11):
            homes[-1].stop(signal.SIGKILL)

    probe = {"max_tokens": 8, "temperature": 0, "logprobs": True}
    undisturbed = ask(fresh, control, "", **probe)
    assert logprobs(ask(front, messages, "one", **probe)) == logprobs(undisturbed)


def test_sessions_spread_and_a_hang_up_reaches_the_worker(cluster):
    workers, front = cluster
    answers = [ask(front, [user("Hi")], f"session {i}", max_tokens=1) for i in range(40)]
    assert {home_of(workers, answer).port for answer in answers} == {w.port for w in workers}
    body = {"messages": [user("Hi")], "stream": True, "ignore_eos": True}
    with front.open("POST", CHAT, body) as response:
        next(events(response))
    await_true(lambda: any("finish=cancelled" in worker.log for worker in workers))
