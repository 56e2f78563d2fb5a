"""The real Claude Code and Codex each edit a file through `qwarm launch`, and resume warm after a
restart.

Random weights cannot use tools, so a relay between them adds the reply to force. The agents run
with an empty home folder and with telemetry off, and the relay is also their only proxy.
"""

import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import files

import pytest

from agent import call_text, force
from harness.server import BINARY, PATIENCE, Server
from harness.vision import encoded, picture


class Relay(BaseHTTPRequestHandler):
    """Answers 501 to CONNECT, and so to every attempt to reach another host."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.pass_on("GET", None)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script = self.server.script
        body |= force(script.pop(0) if body.get("tools") and script else "Done.")
        self.pass_on("POST", body)

    def pass_on(self, method, body):
        key = {"Authorization": self.headers["Authorization"] or ""}
        with self.server.qwarm.open(method, self.path, body, key) as response:
            self.send_response(response.status)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.end_headers()
            while data := response.read1():
                self.wfile.write(data)


@pytest.fixture
def relay(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.project = tmp_path / "project"
    server.project.mkdir()
    (server.project / "main.c").write_text('puts("helo");\n')
    server.home = tmp_path / "home"
    programs = tmp_path / "bin"
    programs.mkdir()
    for package, name in (("claude-agent-sdk", "claude"), ("openai-codex-cli-bin", "codex")):
        (programs / name).symlink_to(next(f.locate() for f in files(package) if f.name == name))
    server.env = {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "HOME": str(tmp_path / "home"),
        "NO_PROXY": "127.0.0.1",
    }
    server.env |= {"HTTP_PROXY": server.url, "HTTPS_PROXY": server.url}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with Server("random:tiny", tmp_path / "cache", "--allow-forced-output") as server.qwarm:
        yield server
    server.shutdown()
    server.server_close()


def converse(relay, script, command):
    """Returns (cached, computed) for each request that the agent made."""
    relay.script = script
    done = subprocess.run(
        [BINARY, "launch", "--url", relay.url, command[0], "--", *command[1:]],
        cwd=relay.project,
        env=relay.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    relay.qwarm.await_idle()
    print(relay.qwarm.log)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Fixed." in done.stdout, done.stderr
    assert "refused" not in relay.qwarm.log
    found = re.findall(r"(?:HIT|MISS) cached=(\d+) prefill=(\d+)", relay.qwarm.log)
    return [(int(cached), int(computed)) for cached, computed in found]


def check(relay, script, start, resume, settings_path, settings):
    path = relay.home / settings_path
    path.parent.mkdir(parents=True)
    path.write_text(settings)
    first, *rest = converse(relay, [*script, "Fixed."], [*start, "Fix the greeting."])
    assert (relay.project / "main.c").read_text() == 'puts("héllo");\n'
    assert len(rest) == len(script)
    assert all(cached >= first[1] for cached, _ in rest)
    relay.qwarm.restart()
    [(cached, computed)] = converse(relay, ["Fixed. Yes."], [*resume, "Is it fixed?"])
    assert cached > first[1]
    assert computed < 512
    assert path.read_text().startswith(settings)
    assert "qwarm" not in path.read_text().replace(str(relay.project), "")


def test_claude_code(relay):
    path = relay.project / "main.c"
    script = [
        call_text("Read", file_path=path),
        call_text("Edit", new_string="héllo", old_string="helo", file_path=path),
    ]
    elsewhere = {"env": {"ANTHROPIC_BASE_URL": relay.url + "/elsewhere", "ANTHROPIC_MODEL": "x"}}
    claude = ["claude", "--permission-mode", "acceptEdits", "--print"]
    resume = [*claude, "--continue"]
    check(relay, script, claude, resume, ".claude/settings.json", json.dumps(elsewhere))


def test_claude_code_reads_a_picture_and_stays_warm(relay):
    path = relay.project / "screen.png"
    path.write_bytes(encoded(picture(1024, 768)))
    relay.home.mkdir()
    script = [call_text("Read", file_path=path), "Fixed."]
    first, second = converse(relay, script, ["claude", "--print", "Look at screen.png."])
    assert second[0] >= first[1] and second[1] > 768
    assert relay.qwarm.log.count(" images=1/") == 1
    relay.qwarm.restart()
    [(cached, computed)] = converse(relay, ["Fixed."], ["claude", "--print", "--continue", "Well?"])
    assert cached > first[1] + 768 and computed < 64
    assert "vision tower" not in relay.qwarm.log


def test_codex(relay):
    settings = {
        "model": "another",
        "sandbox_mode": "danger-full-access",  # It only runs the script below.
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "features.plugins": False,
    }
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    patch = '*** Update File: main.c\n@@\n-puts("helo");\n+puts("héllo");'
    script = [
        call_text("exec_command", cmd="cat main.c"),
        call_text(
            "exec_command", cmd=f"apply_patch <<'P'\n*** Begin Patch\n{patch}\n*** End Patch\nP"
        ),
    ]
    codex = ["codex", "exec", "--skip-git-repo-check"]
    check(relay, script, codex, [*codex, "resume", "--last"], ".codex/config.toml", lines)
