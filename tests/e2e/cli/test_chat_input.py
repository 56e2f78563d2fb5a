"""How `qwarm chat` turns pastes, pipes and commands into messages. A mock server notes them."""

import base64
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pexpect
import pytest

from harness.server import BINARY, PATIENCE, await_true

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(200))
CODE = "/* é */\n\tif (a)\n\n/clear\n" + "    b();\n" * 3000 + "end"


class Mock(BaseHTTPRequestHandler):
    def answer(self, text):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": "me/Big"}, {"id": "me/Small"}]}))

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        delta = {"reasoning_content": "Hm.", "content": "Done."}
        self.answer(
            f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': 'stop'}]})}\n"
        )

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with HTTPServer(("127.0.0.1", 0), Mock) as server:
        server.bodies = []
        server.arguments = ["chat", "--url", f"127.0.0.1:{server.server_port}"]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def piped(mock, data, *flags):
    command = [BINARY, *mock.arguments, *flags]
    return subprocess.run(command, input=data, capture_output=True, timeout=PATIENCE, check=False)


def questions(mock):
    return [body["messages"][-1]["content"] for body in mock.bodies]


def test_a_prompt_is_answered_once_with_the_input_appended(mock):
    done = piped(mock, f"\ufeff{CODE}".encode(), "-p", "Review.", "--model", "small")
    assert (done.returncode, done.stdout) == (0, b"Done.\n")
    assert piped(mock, b"", "--prompt=/help", "--no-thinking").returncode == 0
    assert questions(mock) == [f"Review.\n\n{CODE}", "/help"]
    assert [body["model"] for body in mock.bodies] == ["me/Small", "me/Big"]
    assert mock.bodies[1]["chat_template_kwargs"] == {"enable_thinking": False}
    assert b"neither text" in piped(mock, b"\x7fELF\0", "-p", "Hi").stderr
    assert b"it has me/Big, me/Small" in piped(mock, b"", "-p", "Hi", "--model", "x").stderr
    assert len(mock.bodies) == 2


def test_an_unknown_command_is_not_sent(mock):
    done = piped(mock, b'/etc/hosts is what?\n /tmp is full\n"""\n/bye\n"""\n/claer\nNever\n')
    assert done.returncode == 1 and b"did you mean /clear?" in done.stderr
    assert b"no command /set" in piped(mock, b"/set nothink\n").stderr
    assert questions(mock) == ["/etc/hosts is what?", " /tmp is full", "/bye"]


def test_pictures_go_with_the_next_message(mock, tmp_path):
    path = tmp_path / "a b.png"
    path.write_bytes(PNG)
    piped(mock, PNG, "-p", "What?")
    piped(mock, b"", "-p", "What?", "--image", path)
    for typed in (f"'{path}' ", str(path).replace(" ", "\\ ")):
        piped(mock, f"/image {typed}\nWhat?\nAnd?\n".encode())
    url = "data:image/png;base64," + base64.b64encode(PNG).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    assert questions(mock) == [parts, parts, parts, "And?", parts, "And?"]
    assert b"is no PNG" in piped(mock, f"/image {__file__}\n".encode()).stderr


def test_a_pasted_block_is_one_message(mock):
    env = {**os.environ, "TERM": "xterm"}
    chat = pexpect.spawn(BINARY, mock.arguments, env=env, timeout=PATIENCE, encoding="utf-8")
    chat.delaybeforesend = None

    def enter(keys, shown="tokens reused"):
        chat.expect_exact("\x1b[?2004h")
        await_true(lambda: not chat.getecho())
        chat.send(keys)
        chat.expect(shown)

    for line_break in ("\r", "\r\n"):
        enter(f"Fix \x1b[200~{CODE.replace(chr(10), line_break)}\x1b[201~ now\r")
    enter("\x1b[A\r")
    enter("\x1b[200~one\tline\x1b[201~ [paste #9, 1 line]\r")
    enter("not\r\tmarked\r\r/bye\r")
    enter("/frobnicate\r", "no command /frobnicate")
    enter("/bye\r", pexpect.EOF)
    assert chat.wait() == 0
    others = ["one\tline [paste #9, 1 line]", "not\n\tmarked\n\n/bye"]
    assert questions(mock) == [f"Fix {CODE} now"] * 3 + others
