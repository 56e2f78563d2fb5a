"""Requests, model folders and traces as people really write them."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from agent import CHAT, MESSAGES, RESPONSES, SCHEMA, calling, logprobs, result, tool, user
from harness.server import Server, run

TEXT = 'Café "naïve" 東京 😀 a/b\\c\n\tend'
HISTORY = [user(TEXT), calling("a", path=TEXT), result("a", TEXT)]
BODIES = {
    CHAT: {"messages": HISTORY, "tools": [tool()], "max_tokens": 12},
    MESSAGES: {"system": TEXT, "messages": [user(TEXT)], "max_tokens": 12},
    RESPONSES: {"instructions": TEXT, "input": [user(TEXT)], "max_output_tokens": 12},
}


def backwards(value):
    """The order within a tool is part of the prompt, so it stays."""
    if isinstance(value, list):
        return list(map(backwards, value))
    if not isinstance(value, dict) or value in (tool(), SCHEMA):
        return value
    return {key: backwards(value[key]) for key in reversed(value)}


VARIANTS = {
    "bom": lambda v: "﻿" + json.dumps(v, ensure_ascii=False),
    "crlf": lambda v: json.dumps(v, indent="\t").replace("\n", "\r\n") + "\r\n",
    "escapes": lambda v: json.dumps(v).replace("/", "\\/").replace("~", "\\u007E"),
    "compact": lambda v: json.dumps(v, separators=(",", ":")),
    "key order": lambda v: json.dumps(backwards(v)),
    "unknown fields": lambda v: json.dumps({"$comment": [1, {"x": None}], **v}),
}


def essence(answer):
    parts = answer.get("choices") or answer.get("content") or answer["output"]
    usage = answer["usage"]
    prompt = usage.get("prompt_tokens") or usage["input_tokens"] + usage.get(
        "cache_read_input_tokens", 0
    )
    return prompt, [{k: v for k, v in part.items() if k != "id"} for part in parts]


@pytest.mark.parametrize("route", BODIES)
def test_requests(tiny, route):
    body = BODIES[route] | {"temperature": 0.7, "seed": 3}
    clean = essence(tiny.post(route, body))
    for name, write in VARIANTS.items():
        assert essence(tiny.post(route, write(body).encode())) == clean, name


@pytest.mark.parametrize("name", VARIANTS)
def test_model_folders_share_one_cache(hybrid, tmp_path, name):
    folder = shutil.copytree(hybrid, tmp_path / "mön modèle (2)")
    for path in folder.glob("*.json"):
        value = json.loads(path.read_text())
        path.write_bytes(VARIANTS[name](value).encode())
    answers = []
    for model in (hybrid, f"{folder}/"):
        with Server(model, tmp_path / "my cache") as server:
            answers.append(server.chat(TEXT, logprobs=True))
    assert logprobs(answers[0]) == logprobs(answers[1]) and answers[1]["timings"]["cache_n"] > 0


def test_traces(tmp_path):
    entries = [
        {"path": route, "body": body, "reply": {"text": TEXT, "reasoning": "Hm."}}
        for route, body in BODIES.items()
    ]

    def replay(name, text):
        (tmp_path / name).write_bytes(text.encode())
        done = run("bench", "replay", tmp_path / name, "--json")
        assert done.returncode == 0, done.stderr
        return [row["offered"] for row in json.loads(done.stdout)["traces"][0]["requests"]]

    clean = replay("clean", "".join(json.dumps(entry) + "\n" for entry in entries))
    assert len(clean) == 3
    for name, write in VARIANTS.items():
        lines = [write(entry).replace("\r\n", "") for entry in entries]
        assert replay(f"{name} copy.jsonl", "\r\n\r\n".join(lines)) == clean, name


@pytest.mark.skipif(not Path("/usr/share/i18n/locales/tr_TR").exists(), reason="it needs glibc's")
def test_a_locale_with_a_decimal_comma_and_a_dotless_i(tiny, tmp_path):
    subprocess.run(
        ["localedef", "-i", "tr_TR", "-f", "UTF-8", tmp_path / "tr_TR.UTF-8"], check=True
    )
    env = {"LOCPATH": str(tmp_path), "LC_ALL": "tr_TR.UTF-8"}
    assert subprocess.check_output(["locale", "decimal_point"], env=env) == b",\n"
    # glibc's newlocale never frees its copy of LOCPATH.
    (tmp_path / "leaks").write_text("leak:argz_add_sep\n")
    env["LSAN_OPTIONS"] = f"suppressions={tmp_path / 'leaks'}"
    body = {"messages": [{"role": "ASSISTANT", "content": "I"}, user(TEXT)], "seed": 1}
    body |= {"max_tokens": 12, "logprobs": True}
    with Server(
        "random:tiny", tmp_path / "cache", "--default-temperature", 0.75, env=env
    ) as server:
        assert logprobs(server.post(CHAT, body)) == logprobs(
            tiny.post(CHAT, body | {"temperature": 0.75})
        )
