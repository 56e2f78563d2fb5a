"""Bad input gets one clear message, and requests without access are refused."""

import http.client
import json
import os
import shutil
import socket
import subprocess

import pytest

from agent import CHAT, MESSAGES, RESPONSES, force, logprobs, user
from harness.server import BINARY, PATIENCE, Server, run

HELLO = {"messages": [user("Hi")], "max_tokens": 1}


def refusal(*arguments):
    done = run("serve", "--port", 0, "--disable-prefix-cache", *arguments)
    assert done.returncode == 1
    assert done.stderr.count("qwarm: ") == 1, done.stderr
    return done.stderr.splitlines()[-1]


def edit(name, old, new):
    def change(folder):
        path = next(folder.glob(name))
        assert old in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(old, new))

    return change


def cut(name, size):
    return lambda folder: os.truncate(next(folder.glob(name)), size)


def poison(folder):
    path = next(folder.glob("*1-of*"))
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + b"\xff" * 8 + data[len(data) // 2 + 8 :])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (cut("*2-of*", 100_000), "00002-of-00003.safetensors: the file is cut short"),
        (cut("*2-of*", 20), "cut short inside its header"),
        (
            lambda folder: next(folder.glob("*3-of*")).unlink(),
            "00003.safetensors: the file is missing",
        ),
        (lambda folder: next(folder.glob("*1-of*")).write_text("version https://git"), "Git LFS"),
        (edit("*1-of*", b'"BF16"', b'"F8"  '), "has type F8"),
        (edit("*1-of*", b'"dtype":', b'"dtype" '), "damaged header"),
        (poison, "holds NaN or infinity"),
        (edit("config.json", b'"qwen3_5"', b'"mamba"'), "unsupported architecture 'mamba'"),
        (edit("config.json", b": 192", b": 256"), "mlp.gate_proj.weight': has shape [192,128]"),
        (edit("config.json", b": 192", b": 100"), "multiples of 64"),
        (edit("config.json", b'"hidden_size"', b'"width"'), "'hidden_size' is missing"),
        (
            edit("config.json", b'"num_hidden_layers": 4', b'"num_hidden_layers": 5'),
            "lists 4 layers",
        ),
        (edit("config.json", b'"default"', b'"dynamic"'), "unsupported rope scaling 'dynamic'"),
        (edit("config.json", b'"default"', b'"yarn"'), "YaRN's 'factor' is missing"),
        (edit("config.json", b": 520", b": 300"), "vocab_size of only 300"),
        (cut("config.json", 50), "config.json: invalid JSON"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json: No such file"),
        (edit("tokenizer.json", b'"NFC"', b'"NFKC"'), "unsupported normalizer 'NFKC'"),
        (edit("tokenizer.json", b"<|im_end|>", b"<|eot|>"), "lacks <|im_start|> or <|im_end|>"),
    ],
)
def test_a_bad_model_is_named(hybrid, tmp_path, damage, cause):
    folder = shutil.copytree(hybrid, tmp_path / "model")
    damage(folder)
    assert cause in refusal(folder)


def test_files_saved_on_windows_load_like_clean_ones(hybrid, templates, tmp_path):
    def answer(folder):
        with Server(folder, tmp_path / "cache", "--disable-prefix-cache") as server:
            assert "warning" not in server.log
            return logprobs(server.chat("Hi", logprobs=True))

    folder = shutil.copytree(hybrid, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(templates["qwen3_5_nothink"] + "\n")
    clean = answer(folder)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert answer(folder) == clean


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["random:3B"], "no random shape '3B'; choose from tiny, tiny-moe, 0.8B"),
        (["./absent"], "'./absent' is no folder"),
        (["random:tiny", "--quantize", 5], "--quantize: '5' is none of auto|none|8|4"),
        (["random:tiny", "--threads", "1.5"], "--threads: '1.5' is no whole number"),
        (["random:tiny", "--cache-max-bytes", "lots"], "'lots' is no size"),
        (["random:tiny", "--ctx"], "there is no flag --ctx"),
        (["random:tiny", "--host"], "--host needs a value"),
        (["random:tiny", "--drop-line", "("], "--drop-line: '(' is not a valid regular expression"),
        (["random:27B", "--memory-limit", "1G"], "GiB of memory, and the limit is 1.0 GiB"),
    ],
)
def test_a_bad_command_line_is_named(arguments, cause):
    assert cause in refusal(*arguments)


def test_a_back_end_that_cannot_be_had_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    message = refusal("random:tiny", "--backend", "cuda")
    assert "no CUDA back end" in message or "NVIDIA driver" in message


def test_a_busy_port_is_named(tiny):
    assert f"port {tiny.port} on 127.0.0.1 is already in use" in refusal(
        "random:tiny", "--port", tiny.port
    )


def test_a_qmlx_command_line_works(tmp_path):
    flags = "--text-only --enable-prefix-cache --served-model-name mine --max-num-seqs 1"
    flags += " --kv-disk-checkpoint-interval 256"
    env = {"QMLX_KV_CHECKPOINT_MAX_BYTES": "1000000000", "QMLX_KV_CHECKPOINT_LOW_WATER": "0.5"}
    with Server("random:tiny", tmp_path, *flags.split(), env=env) as server:
        assert "keeping the checkpoint interval at 2048" in server.log
        assert server.chat("Hi")["model"] == "mine"
        cache = server.get("/v1/status")["cache"]
        assert (cache["max_bytes"], cache["low_water"]) == (10**9, 0.5)


def test_health_while_loading_and_a_stop_before_the_end(tmp_path, port):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        probe = Server.__new__(Server)
        probe.port = port
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        env["HF_HUB_OFFLINE"] = "0"
        process = subprocess.Popen(
            [BINARY, "serve", "a/b", "--port", str(port)], env=os.environ | env
        )
        hub.settimeout(PATIENCE)
        with hub.accept()[0]:  # A hub that never answers holds the server in its start.
            paths = ["/health", "/health/ready", "/readyz", "/v1/models", "/healthz", "/livez"]
            assert [probe.request("GET", path)[0] for path in paths] == [503] * 4 + [200] * 2
            assert probe.request("HEAD", "/")[0] == 200
            process.terminate()
            assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"messages": [', "invalid JSON at byte"),
        (b"", "invalid JSON"),
        (b'{"a": "\xff"}', "byte 7: not UTF-8"),
        (b"[]", "must be a JSON object"),
        (b'{"a":' + b"[" * 128 + b"]" * 128 + b"}", "limit of 128 levels"),
        (b'{"a":[' + b"0," * 1_050_000 + b"0]}", "limit of 1050000 values"),
        (
            b'{"messages": [{"role": "user", "content": "x"}], "top_p": NaN}',
            "'top_p' must be a number",
        ),
        ({}, "'messages' must be a list"),
        ({"messages": [user("x"), {"role": "robot"}]}, "messages[1]: 'role' is 'robot'"),
        ({"messages": [user(7)]}, "messages[0]: 'content' must be"),
        ({**HELLO, "temperature": "hot"}, "'temperature' must be a number"),
        ({**HELLO, "max_tokens": 0}, "'max_tokens' must be a whole number of at least 1"),
        ({**HELLO, "stop": [1]}, "'stop' must be"),
        ({**HELLO, "stream": "yes"}, "'stream' must be true or false"),
        ({**HELLO, "tools": [{"type": "function", "function": {}}]}, "tools[0]: 'name' is missing"),
        ({**HELLO, "tools": [{"name": "f"}] * 2049}, "limit of 2048 tools"),
        ({"messages": [user("x" + " " * 17_000_000 + "x")]}, "prompt is too long"),
        ({**HELLO, "n": 2}, "'n' must be 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_named(tiny, body, cause):
    status, answer = tiny.request("POST", CHAT, body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert cause in answer["error"]["message"]


def test_a_request_as_people_write_it_works(tiny):
    body = {"messages": [{"role": "User", "content": "Hi", "name": "x"}], "max_tokens": 2.0}
    body |= {"stop": None, "tools": None, "top_k": -1, "seed": 2**63, "unknown": {"a": [1]}}
    text = b"\xef\xbb\xbf" + json.dumps(body, indent=1).replace("\n", "\r\n").encode()
    assert tiny.request("POST", CHAT + "/?x=1", text, {"Content-Type": "text/plain"})[0] == 200


@pytest.mark.parametrize(
    ("request_line", "status", "advice"),
    [
        ("POST /v1/embeddings", 404, "a separate server for embeddings"),
        ("POST /api/v1/chat/completions", 404, "did you mean POST /v1/chat/completions?"),
        ("POST /generate", 404, "use /v1/completions"),
        ("GET /v1/responses/resp_1", 404, "stores no responses"),
        ("POST /v1/chat/completion", 404, "did you mean POST /v1/chat/completions?"),
        ("POST /v1/Message", 404, "did you mean POST /v1/messages?"),
        ("POST /openai/v1/responses", 404, "did you mean POST /v1/responses?"),
        (f"POST {CHAT}/chat/completions", 404, "did you mean POST /v1/chat/completions?"),
        ("GET /v1/nothing", 404, "use /v1/chat/completions"),
        ("GET /chat/completions", 405, "takes POST, not GET"),
        ("POST /v1", 405, "use /v1/chat/completions"),
    ],
)
def test_a_missing_route_says_what_to_use(tiny, request_line, status, advice):
    got, answer = tiny.request(*request_line.split())
    assert got == status and advice in answer["error"]["message"]


def test_a_missing_route_is_reported_in_the_clients_protocol(tiny):
    assert tiny.request("GET", MESSAGES)[1]["type"] == "error"
    assert tiny.request("GET", "/v1/files", None, {"anthropic-version": "1"})[1]["type"] == "error"
    assert tiny.request("GET", "/v1/files")[1]["error"]["code"] == "not_found"


def test_a_body_past_the_limit(tiny):
    big = b" " * ((64 << 20) + 1)
    request = (
        b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (MESSAGES.encode(), len(big)) + big
    )
    with socket.create_connection(("127.0.0.1", tiny.port), timeout=PATIENCE) as sending:
        with tiny.paused():  # Only a body that is already on its way gets drained.
            sent = sending.send(request)
        sending.sendall(request[sent:])
        with http.client.HTTPResponse(sending) as response:
            response.begin()
            assert json.load(response)["error"]["type"] == "request_too_large"
    connection = tiny.connect()
    connection.request("POST", CHAT, iter([big]))  # Chunked.
    assert connection.getresponse().status == 413
    for expect in (b"", b"Expect: 100-continue\r\n"):  # With no body sent yet.
        with socket.create_connection(("127.0.0.1", tiny.port), timeout=PATIENCE) as asking:
            asking.sendall(
                b"POST /tokenize HTTP/1.1\r\nContent-Length: 99999999\r\n%s\r\n" % expect
            )
            assert asking.recv(12) == b"HTTP/1.1 413"


def test_a_prompt_past_the_context_makes_each_client_compact(tmp_path):
    with Server("random:tiny", tmp_path, "--ctx-size", 100) as server:
        text = "word " * 200
        status, answer = server.request("POST", CHAT, {"messages": [user(text)], "stream": True})
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert "maximum context length is 100 tokens" in answer["error"]["message"]
        count = server.post(MESSAGES + "/count_tokens", {"messages": [user(text)]})["input_tokens"]
        status, answer = server.request("POST", MESSAGES, {"messages": [user(text)]})
        assert answer["error"]["message"].startswith(
            f"prompt is too long: {count} tokens > 99 maximum"
        )
        failed = server.stream(RESPONSES, {"input": text})[-1]
        assert failed["response"]["error"]["code"] == "context_length_exceeded"
        assert server.chat("Hi", max_tokens=10**6, ignore_eos=True)["usage"]["total_tokens"] == 100


def test_the_memory_limit_sets_the_context_and_gives_its_figures(tmp_path):
    with Server("random:tiny", tmp_path, "--memory-limit", "48M") as server:
        context = server.get("/v1/models")["data"][0]["context_length"]
        assert 1000 < context < 15000
        server.chat(server.filler(context - 30, 1))
        status, answer = server.request(
            "POST", CHAT, {"messages": [user(server.filler(context, 1))]}
        )
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert "MiB of memory, and the limit is 48.0 MiB" in answer["error"]["message"]


def test_the_key_and_the_origin_are_checked(tmp_path):
    flags = (
        "--api-key",
        "sesame",
        "--allow-origin",
        "https://App.example/",
        "--allow-host",
        "box.lan",
    )
    with Server("random:tiny", tmp_path, *flags) as server:
        key = {"Authorization": "bearer sesame"}
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer sesam"}, 401),
            (key, 200),
            ({"x-api-key": "sesame"}, 200),
            (key | {"Host": "localhost:1"}, 200),
            (key | {"Host": "[::1]:1"}, 200),
            (key | {"Host": "BOX.lan:1"}, 200),
            (key | {"Host": "127.0.0.1.evil.example"}, 403),
            (key | {"Origin": server.url}, 200),
            (key | {"Origin": "https://app.example"}, 200),
            (key | {"Origin": "https://app.example.evil.example"}, 403),
            (key | {"Origin": "http://127.0.0.1:1"}, 403),
            (key | {"Origin": "null"}, 403),
            (key | {"Sec-Fetch-Site": "same-site"}, 403),
            (key | {"Sec-Fetch-Mode": "cors"}, 200),
        ]:
            assert server.request("POST", CHAT, HELLO, headers)[0] == status, headers
        assert [server.request("GET", path)[0] for path in ("/health", "/v1/status")] == [200, 401]
        link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
        for path, status in (("/", 200), ("/health", 403)):
            with server.open("GET", path, None, link) as response:
                assert response.status == status
        asking = {
            "Origin": "https://app.example",
            "Access-Control-Request-Headers": "authorization",
        }
        with server.open("OPTIONS", CHAT, None, asking) as preflight:
            assert preflight.status == 204
            assert preflight.headers["Access-Control-Allow-Origin"] == "https://app.example"
    assert "sesame" not in server.log


def test_a_client_that_stops_reading_stalls_nobody(fresh):
    body = {
        "messages": [user("x")],
        "stream": True,
        "top_logprobs": 20,
        "ignore_eos": True,
        "max_tokens": 6000,
    }
    with fresh.open("POST", CHAT, body) as unread:
        fresh.await_idle()  # The whole reply was made, though its 10 MB fit no socket's buffer.
        fresh.chat("Hi")
        assert unread.read().endswith(b"data: [DONE]\n\n")


def test_users_text_cannot_forge_a_line_of_the_log(fresh):
    fresh.chat("a b c", **force("x"))
    line = fresh.line_of(fresh.chat("a b \x1b[2J\x9b\nHIT", **force("x")))
    assert 'got "\\u001b[2J\\u009b\\nHIT' in line
    fresh.request("GET", "/%0aHIT%1b")
    fresh.await_log(r"refused /\\nHIT\\u001b with 404")
