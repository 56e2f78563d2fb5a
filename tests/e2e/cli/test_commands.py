"""The command line: help, suggestions, completion, `models` and `chat`."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from harness.server import BINARY, PATIENCE, ROOT, SMOLLM, Server, await_true, run

COMMANDS = ["serve", "chat", "launch", "ps", "stop", "models", "list", "pull", "rm", "cache"]
COMMANDS += ["bench sweep", "bench warm", "bench replay"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_and_the_manual_page_has_its_flags(command):
    shown = run(*command.split(), "--help")
    assert shown.returncode == 0 and f"Usage: qwarm {command}" in shown.stdout
    assert re.search(rf"Examples:\n  qwarm {command}", shown.stdout)
    assert shown.stdout == run("help", *command.split()).stdout
    assert f"\n  {command} " in run().stdout
    manual = run("--man").stdout.replace("\\-", "-")
    section = manual.split(f'.SS "qwarm {command} ')[1].split(".SS")[0]
    assert all(flag in section for flag in re.findall(r"^  (--\S+)", shown.stdout, re.M))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("serve --prot 1", "--port"),
        ("serve --ctx 1", "--ctx-size"),
        ("serve --cache_dir=x", "--cache-dir"),
        ("serve -threads 2", "--threads"),
        ("serve --temperature 1", "--default-temperature"),
        ("serve --backend cdua", "cuda"),
        ("sevre", "serve"),
        ("Serve", "serve"),
        ("bench wram", "bench warm"),
        ("cache lsit", "list"),
        ("launch claud", "claude"),
        ("serve --zzzzzz", None),
        ("serve --" + "x" * 500, None),
        ("frobnicate", None),
        ("bench", None),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_typo_gets_a_suggestion(typed, meant):
    done = run(*typed.split())
    assert done.returncode == 1
    assert re.findall(r"did you mean (.*)\?", done.stderr) == ([meant] if meant else [])


def completed_by(shell, line, folder):
    """What is on the line after a Tab."""
    scripts = ROOT / "packaging" / "completion"
    start, setup = {
        "bash": ("bash --norc", f"source '{scripts}/qwarm.bash'"),
        "zsh": ("zsh -f", f"fpath+=('{scripts}'); autoload compinit; compinit -u -D"),
    }[shell]
    env = {"PATH": f"{os.path.dirname(BINARY)}:{os.environ['PATH']}", "TERM": "dumb"}
    env["HOME"] = str(folder)
    with pexpect.spawn(start, cwd=folder, env=env, timeout=PATIENCE, encoding="utf-8") as child:
        child.sendline(setup + "; set -o emacs; echo $((6 * 7))up")
        child.expect("42up")
        child.sendline(f"{line}\t\x01printf '<%s>' \x05; echo $((6 * 7))end")
        child.expect(r"(<qwarm>.*)42end")
        words = re.findall("<(.*?)>", child.match[1])
        child.sendline("exit")  # pexpect gives a child that it kills only a moment to go.
        child.expect(pexpect.EOF)
        child.wait()
    return words[-1]


@pytest.mark.heavy
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completion(shell, tmp_path):
    (tmp_path / "weights.gguf").touch()
    (tmp_path / ".lmstudio/models/me/m").mkdir(parents=True)
    (tmp_path / ".lmstudio/models/me/m/m-Q8_0.gguf").touch()
    for line, word in {
        "qwarm lau": "launch",
        "qwarm bench w": "warm",
        "qwarm launch op": "opencode",
        "qwarm serve --idle": "--idle-unload",
        "qwarm serve --backend cu": "cuda",
        "qwarm pull Qwen/Qwen3.5-9": "Qwen/Qwen3.5-9B",
        "qwarm serve random:tiny me/m:Q": "me/m:Q8_0",
        "qwarm serve wei": "weights.gguf",
    }.items():
        if shell != "fish":
            assert completed_by(shell, line, tmp_path) == word
            continue
        script = ROOT / "packaging" / "completion" / "qwarm.fish"
        command = ["fish", "-N", "-c", "source $argv[1]; complete -C $argv[2]", script, line]
        env = {"PATH": f"{os.path.dirname(BINARY)}:{os.environ['PATH']}", "HOME": str(tmp_path)}
        offers = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
        assert [offer.split("\t")[0] for offer in offers.splitlines()] == [word]


def test_models_says_what_fits(tmp_path):
    snapshot = tmp_path / "models--Qwen--Qwen3.5-2B" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text("a" * 40)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (snapshot / name).write_text("{}")
    for memory, best in {"2G": "0.8B", "8G": "4B", "32G": "35B", "96G": "122B"}.items():
        flags = "--backend", "cpu", "--memory-limit", memory
        found = json.loads(run("models", "--json", *flags, env={"HF_HUB_CACHE": tmp_path}).stdout)
        assert f"-{best}" in found["best"]
        assert f"qwarm serve {found['best']}" in run("models", *flags).stdout
        assert [m["name"] for m in found["models"] if m["downloaded"]] == ["Qwen/Qwen3.5-2B"]
        [dense] = [model for model in found["models"] if "-27B" in model["name"]]
        assert dense["fits"] == (best in ("35B", "122B"))
        for model in found["models"]:
            assert model["fits"] == (model["context"] > 0)
            assert not model["fits"] or model["weight_bytes"] < found["memory_bytes"]


@pytest.mark.heavy
def test_models_agrees_with_serve(tmp_path):
    flags = "--backend", "cpu", "--memory-limit", "1400M"
    # The real model has an MTP layer, which random weights only get with --draft mtp.
    listed = json.loads(run("models", "--json", *flags).stdout)["models"][0]
    with Server("random:0.8B", tmp_path, *flags, "--draft", "mtp") as server:
        assert listed["quantize"] == "4" and "at --quantize 4" in server.log
        assert listed["context"] == server.get("/v1/status")["context"]


def traced(path):
    """In no certain order: a request is recorded after its answer has gone out."""
    return [json.loads(line)["body"]["messages"] for line in path.read_text().splitlines()]


def chat_from_pipe(text, *arguments):
    command = [BINARY, "chat", *map(str, arguments)]
    return subprocess.run(command, input=text, capture_output=True, timeout=PATIENCE, check=False)


def test_chat_from_a_pipe_shows_no_control_character(tmp_path, port):
    flags = "--ctx-size", 600, "--record", tmp_path / "trace", "--api-key", "k", "--port", port
    flags += "--default-temperature", 0, "--default-presence-penalty", 100  # No token twice.
    with Server("random:tiny", tmp_path / "cache", *flags) as server:
        where = "--url", f"127.0.0.1:{server.port}/v1/"
        typed = '﻿/nothink\r\nOne\r\n\r\n/clear\r\n"""\r\na\r\n\r\nb\r\n"""\r\n'
        done = chat_from_pipe(typed.encode(), *where, "--api-key", "k", "--system", "S")
        assert done.returncode == 0 and len(done.stdout) > 20
        assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", done.stdout.decode())
        keyless = chat_from_pipe(b"Hi\n", *where)
        assert keyless.returncode == 1 and b"see --api-key" in keyless.stderr
        long = chat_from_pipe(b"word " * 2000, *where, "--api-key", "k")
        assert long.returncode == 1 and b"600" in long.stderr
    sent = [[m["content"] for m in messages] for messages in traced(tmp_path / "trace")]
    assert sorted(sent) == [["S", "One"], ["S", "a\n\nb"]]
    gone = chat_from_pipe(b"Hi\n", *where)
    assert gone.returncode == 1 and b"no server answers" in gone.stderr


def test_a_piped_chat_ends_when_the_default_server_goes(tmp_path):
    """Another model would answer the remaining lines without the conversation."""
    try:
        socket.create_server(("127.0.0.1", 8000)).close()
    except OSError:
        pytest.skip("the default port is in use")
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Server("random:tiny", tmp_path / "cache", "--port", 8000, "--ctx-size", 100) as server:
        chat = subprocess.Popen([BINARY, "chat"], env=env, **pipes)
        chat.stdin.write(b"One\n")
        chat.stdin.flush()
        server.await_log("finish=")
    _, complaint = chat.communicate(b"Two\n", PATIENCE)
    assert chat.returncode == 1 and complaint
    assert b"default model" not in complaint


def is_asleep(pid):
    if sys.platform == "linux":
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("S")
    return subprocess.check_output(["ps", "-o", "stat=", "-p", str(pid)]).strip()[:1] in b"SI"


def await_reading(chat, shown):
    """The editor prompts before it takes over the terminal, and sees Ctrl-C only within a read."""
    chat.expect(shown)
    await_true(lambda: not chat.getecho() and is_asleep(chat.pid))


@pytest.mark.heavy
def test_chat_on_a_terminal_edits_lines_and_interrupts(smollm, tmp_path):
    flags = "--default-temperature", 0, "--record", tmp_path / "trace"
    with Server(smollm, tmp_path / "cache", *flags) as server:
        env = {**os.environ, "LC_ALL": "C", "TERM": "xterm"}
        arguments = ["chat", "--url", server.url]
        chat = pexpect.spawn(BINARY, arguments, env=env, timeout=PATIENCE, encoding="utf-8")
        await_reading(chat, "> ")
        chat.send("dropped")
        await_reading(chat, "dropped")
        chat.sendintr()
        await_reading(chat, "> ")
        chat.send("is the capital of Fré\x7fance?\x01What \r")
        await_reading(chat, r"Paris.*tokens reused.*> ")
        chat.send("Write a very long story, in a café.\r")
        chat.expect(r"café\.\r*\n.{20}")
        chat.sendintr()
        await_reading(chat, r"\[interrupted\].*> ")
        server.await_log("finish=cancelled")
        chat.send("\x1b[A\x1b[A\r")
        await_reading(chat, r"\[[1-9]\d* of \d+ tokens reused.*> ")
        chat.sendeof()
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0
    whole = max(traced(tmp_path / "trace"), key=len)
    questions = [m["content"] for m in whole if m["role"] == "user"]
    first = "What is the capital of France?"
    assert questions == [first, "Write a very long story, in a café.", first]


@pytest.mark.heavy
def test_chat_loads_a_model_of_its_own(smollm, tmp_path):
    flags = "--cache-dir", tmp_path, "--default-temperature", 0
    done = chat_from_pipe(b"What is the capital of France?\n", SMOLLM, *flags)
    assert done.returncode == 0 and b"Paris" in done.stdout
    assert b"loaded" in done.stderr and b"MISS" not in done.stderr
    assert list(tmp_path.glob("*.seg"))


def test_every_flag_of_the_first_release_is_accepted(tmp_path):
    flags = """--host 127.0.0.1 --api-key k --allow-origin http://a.example --allow-host a.example
        --served-model-name m --idle-unload 60 --metrics-prefix qmlx --allow-forced-output
        --text-only --enable-prefix-cache --max-num-seqs 100000 --backend cpu --threads 1
        --cpu-kernels portable --memory-limit 1GiB --quantize none --ctx-size 4k --draft lookup
        --draft-tokens 2 --attention-window 1024 --cache-max-bytes 1G --cache-low-water 0.5
        --cache-bits 8 --kv-disk-checkpoint-interval 256 --disable-prefix-cache
        --default-temperature 1 --default-top-p 0.9 --default-top-k 5 --default-min-p 0.1
        --default-repetition-penalty 1.1 --default-presence-penalty 1 --default-frequency-penalty 1
        --preserve-thinking on --drop-line ^Date --strict-prompt""".split()  # noqa: SIM905
    flags += ["--record", tmp_path / "trace", "--cache-read-dir", tmp_path]
    with Server("random:tiny", tmp_path / "cache", *flags) as server:
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        status, answer = server.request("POST", "/v1/chat/completions", body, {"x-api-key": "k"})
        assert (status, answer["model"]) == (200, "m")


def test_qmlx_newer_flags_turn_thinking_off_and_round_the_checkpoints(tmp_path):
    sizes = []
    for dtype in ("bf16", "int4"):
        with Server(
            "random:tiny", tmp_path / dtype, "--no-thinking", "--kv-cache-dtype", dtype
        ) as s:
            body = {"messages": [{"role": "user", "content": s.filler(500, 1)}], "think": True}
            assert s.post("/apply-template", body)["prompt"].endswith("</think>\n\n")
            answer = s.chat(body["messages"], think=True)
            assert not answer["choices"][0]["message"].get("reasoning_content")
        sizes.append(sum(path.stat().st_size for path in (tmp_path / dtype).glob("*.seg")))
    assert sizes[1] < sizes[0] / 2
