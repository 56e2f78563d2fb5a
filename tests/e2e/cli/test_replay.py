"""`qwarm bench replay` on traces as they are really left."""

import json

from agent import CHAT, calling, result, tool, user
from harness.server import run


def replay(tmp_path, text):
    (tmp_path / "trace").write_text(text)
    done = run("bench", "replay", tmp_path / "trace", "--json")
    rows = json.loads(done.stdout)["traces"][0]["requests"] if done.returncode == 0 else None
    return rows, done.stderr


def entry(messages, **reply):
    body = {"messages": messages, "tools": [tool()]}
    return json.dumps({"path": CHAT, "body": body, "reply": reply})


def test_torn_lines_are_skipped_and_other_bad_lines_are_errors(tmp_path):
    whole = entry([user("Hi")], text="Hello.")
    compact = json.dumps(json.loads(whole), separators=(",", ":"))
    lines = [
        whole,
        whole[:3],
        whole[:60] + compact,
        compact[:-1] + whole,
        "\0\0",
        whole,
        whole[:-9],
    ]
    rows, log = replay(tmp_path, "\n".join(lines))
    assert [row["line"] for row in rows] == [1, 3, 4, 6]
    assert [n for n in range(1, 8) if f"line {n}: skipping" in log] == [2, 3, 4, 5, 7]
    for bad in ("hello", "null", "[1]"):
        rows, log = replay(tmp_path, f"{whole}\n{bad}\n")
        assert rows is None and "line 2: " in log


def test_a_call_is_sent_back_under_the_id_that_the_replay_issued(tmp_path):
    """With the recorded id the reply would count as a stranger's, and lose its reasoning."""
    for recorded, sent in [("call_7", "call_7"), ("abc", "call_abc")]:
        call = {"id": recorded, "name": "read", "arguments": {"path": "a"}}
        first = entry([user("Go")], reasoning="Let me think. " * 20, tool_calls=[call])
        second = entry([user("Go"), calling(sent, path="a"), result(sent, "x")], text="Done.")
        (one, two), _ = replay(tmp_path, f"{first}\n{second}\n")
        assert "cause" not in two and two["offered"] - two["computed"] > one["offered"] + 60
