"""The real Claude Code and Codex each edit a file through qwarm, and resume warm after a restart.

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
from harness.server import PATIENCE, Server


class Relay(BaseHTTPRequestHandler):
    """Answers 501 to all but POST, and so to every attempt to reach another host."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script = self.server.script
        body |= force(script.pop(0) if body.get("tools") and script else "Done.")
        with self.server.qwarm.open("POST", self.path, body) as response:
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
    (tmp_path / "home" / ".codex").mkdir(parents=True)
    server.env = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path / "home"),
        "NO_PROXY": "127.0.0.1",
    }
    server.env |= {"HTTP_PROXY": server.url, "HTTPS_PROXY": server.url}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with Server("random:tiny", tmp_path / "cache", "--allow-forced-output") as server.qwarm:
        yield server
    server.shutdown()
    server.server_close()


def program(package, name):
    return next(file.locate() for file in files(package) if file.name == name)


def converse(relay, script, command, env):
    """Returns (cached, computed) for each request that the agent made."""
    relay.script = script
    done = subprocess.run(
        command,
        cwd=relay.project,
        env=relay.env | env,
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


def check(relay, script, start, resume, env):
    first, *rest = converse(relay, [*script, "Fixed."], [*start, "Fix the greeting."], env)
    assert (relay.project / "main.c").read_text() == 'puts("héllo");\n'
    assert len(rest) == len(script)
    assert all(cached >= first[1] for cached, _ in rest)
    relay.qwarm.restart()
    [(cached, computed)] = converse(relay, ["Fixed. Yes."], [*resume, "Is it fixed?"], env)
    assert cached > first[1]
    assert computed < 512


def test_claude_code(relay):
    path = relay.project / "main.c"
    script = [
        call_text("Read", file_path=path),
        call_text("Edit", new_string="héllo", old_string="helo", file_path=path),
    ]
    env = {
        "ANTHROPIC_BASE_URL": relay.url,
        "ANTHROPIC_AUTH_TOKEN": "none",
        "ANTHROPIC_MODEL": "local-model",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    claude = [program("claude-agent-sdk", "claude"), "--permission-mode", "acceptEdits", "--print"]
    check(relay, script, claude, [*claude, "--continue"], env)


def test_codex(relay):
    settings = {
        "model": "local-model",
        "model_provider": "local",
        "model_providers.local.name": "qwarm",
        "model_providers.local.base_url": relay.url + "/v1",
        "model_providers.local.wire_api": "responses",
        "sandbox_mode": "danger-full-access",  # It only runs the script below.
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "features.plugins": False,
    }
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    (relay.project.parent / "home" / ".codex" / "config.toml").write_text("".join(lines))
    patch = '*** Update File: main.c\n@@\n-puts("helo");\n+puts("héllo");'
    script = [
        call_text("exec_command", cmd="cat main.c"),
        call_text(
            "exec_command", cmd=f"apply_patch <<'P'\n*** Begin Patch\n{patch}\n*** End Patch\nP"
        ),
    ]
    codex = [program("openai-codex-cli-bin", "codex"), "exec", "--skip-git-repo-check"]
    check(relay, script, codex, [*codex, "resume", "--last"], {})
