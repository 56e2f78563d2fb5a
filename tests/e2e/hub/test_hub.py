"""Downloads, against a hub of our own on loopback."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from agent import tool, user
from harness import qwen4
from harness.gguf_files import llama_gguf
from harness.qwen4_chat import give_chat_format
from harness.server import BINARY, SMOLLM, Server, run

COMMIT = "1" * 40
LARGE = (".safetensors", ".gguf")
SHARD = "model-00002-of-00003.safetensors"


class Handler(BaseHTTPRequestHandler):
    """Like the real hub, it lists files in pages and sends large ones from another host name."""

    def log_message(self, *_):
        pass

    def send(self, status, data=b"", size=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": size or len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):  # A client hangs up once it has the header that it wants.
            self.wfile.write(data)

    def do_GET(self):
        hub = self.server
        name = re.sub(r".*/([0-9a-f]{40}|cdn)/|^/", "", self.path)
        hub.requests.append((self.path, self.headers))
        hub.times.append(time.time())
        elsewhere = f"http://localhost:{hub.server_port}"
        token = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        fault = next((fault for fault in hub.faults if fault[0] in self.path), None)
        if fault:
            hub.faults.remove(fault)
            if fault[1]:  # Otherwise it hangs up without a word.
                self.send(fault[1], **fault[2])
        elif any(part in self.path for part in hub.refused):
            self.send(403, b"not for you")
        elif token == "hf_stale" or (not token and any(part in self.path for part in hub.private)):
            self.send(401, b"Invalid credentials")
        elif "/revision/" in self.path:
            commit = hub.revisions[self.path.split("/revision/")[1]]
            self.send(200, json.dumps({"sha": commit}).encode())
        elif "/tree/" in self.path:
            self.send(
                200, json.dumps(hub.listing[:2]).encode(), Link=f'<{elsewhere}/page2>; rel="next"'
            )
        elif name == "page2":
            self.send(200, json.dumps(hub.listing[2:]).encode())
        elif "/resolve/" in self.path and name.endswith(LARGE):
            self.send(302, Location=f"{elsewhere}/cdn/{name}")
        else:
            self.send_file(name)

    def send_file(self, name):
        hub = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * hub.ranges
        data = hub.files[name][start:]
        end = hub.cuts.pop(0) - start if name == SHARD and hub.cuts else len(data)
        self.send(206 if start else 200, data[:end], len(data))
        if end < len(data):
            hub.refused += hub.refused_after_a_cut


def entry(name, data):
    listed = {"type": "file", "path": name, "size": len(data)}
    if name.endswith(LARGE):
        return {**listed, "oid": "2" * 40, "lfs": {"oid": hashlib.sha256(data).hexdigest()}}
    return {**listed, "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}


@pytest.fixture
def hub(hybrid, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {path.name: path.read_bytes() for path in sorted(hybrid.iterdir())}
    server.listing = [entry(*file) for file in server.files.items()]
    server.listing += [entry("../escape.json", b""), entry("onnx/model.onnx", b"")]
    server.requests, server.times, server.ranges, server.revisions = [], [], True, {"main": COMMIT}
    server.refused, server.private, server.refused_after_a_cut = [], [], []  # Parts of paths.
    server.cuts = []  # Where each of the next downloads of SHARD breaks off.
    server.faults = []  # (part of a path, status, headers), each used once.
    server.env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}/",
        "HF_HOME": str(tmp_path / "hf"),
    }
    server.env |= {"HF_HUB_CACHE": "", "HF_HUB_OFFLINE": "", "HF_TOKEN": ""}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_download_is_shared_with_other_clients_and_starts_offline(hub, tmp_path):
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text("hf_secret\r\n")
    with Server("owner/model", tmp_path / "cache", env=hub.env) as server:
        assert server.chat("Hi")["model"] == "owner/model"
        for _, headers in hub.requests:
            own_host = headers["Host"].startswith("127.")
            assert headers["Authorization"] == ("Bearer hf_secret" if own_host else None)
        hub.requests.clear()
        server.restart()
        assert hub.requests == []
    path = huggingface_hub.try_to_load_from_cache("owner/model", SHARD, tmp_path / "hf" / "hub")
    with open(path, "rb") as shard:
        assert shard.read() == hub.files[SHARD]
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hf" / "hub").warnings


def publish_folder(hub, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    hub.listing = [entry(*file) for file in hub.files.items()]


def test_qwen4s_tokenizer_and_template_are_downloaded(hub, hybrid, tmp_path):
    publish_folder(hub, give_chat_format(shutil.copytree(hybrid, tmp_path / "model")))
    with Server("owner/model", tmp_path / "cache", env=hub.env) as server:
        hub.requests.clear()
        server.restart()
        assert hub.requests == []
        prompt = server.post("/apply-template", {"messages": [user("x")]})["prompt"]
        assert prompt.endswith("assistant\n<think>")


@pytest.mark.parametrize("name", ["table-1.safetensors", qwen4.RECORDS])
def test_a_table_in_other_files_is_downloaded_listed_and_removed(name, hub, tmp_path):
    qwen4.write_with_manifest(tmp_path / "model", interleaved=name == qwen4.RECORDS)
    publish_folder(hub, tmp_path / "model")
    table = Path(run("pull", "owner/model", env=hub.env).stdout.strip()) / name
    assert table.read_bytes() == hub.files[name]
    table.unlink()
    with Server("owner/model", tmp_path / "cache", env=hub.env) as server:
        hub.requests.clear()
        server.restart()
        assert hub.requests == []
    weights = [data for name, data in hub.files.items() if not name.endswith(".json")]
    assert f":{sum(map(len, weights))}," in run("list", "--json", env=hub.env).stdout
    assert run("rm", "owner/model", env=hub.env).returncode == 0
    assert not (tmp_path / "hf" / "hub" / "models--owner--model").exists()


def test_a_draft_model_is_downloaded_without_a_tokenizer(hub, tmp_path):
    publish_folder(hub, qwen4.write_split_mtp(tmp_path / "layer", qwen4.SMALL))
    model, flags = qwen4.write(tmp_path / "model", qwen4.SMALL), ("--draft-model", "owner/mtp")
    with Server(model, tmp_path / "cache", *flags, env=hub.env) as server:
        assert "drafting with the model's MTP layer" in server.log
        hub.requests.clear()
        server.restart()
        assert hub.requests == []
    assert run("pull", "owner/mtp", env=hub.env).returncode == 0
    assert "only an MTP layer" in run("list", "--all", env=hub.env).stdout


def leave_a_partial_download(hub):
    hub.cuts, hub.refused_after_a_cut = [100_000], [SHARD]
    failed = run("pull", "owner/model", env=hub.env)
    assert failed.returncode == 1
    assert f"cannot download owner/model: {SHARD}" in failed.stderr
    hub.refused = []


@pytest.mark.parametrize("ranges", [True, False])
def test_an_interrupted_download_resumes(hub, ranges):
    leave_a_partial_download(hub)
    hub.ranges = ranges
    hub.requests.clear()
    assert run("pull", "owner/model", env=hub.env).returncode == 0
    assert [headers["Range"] for path, headers in hub.requests if path == f"/cdn/{SHARD}"] == [
        "bytes=100000-"
    ]


@pytest.mark.parametrize("name", [SHARD, "tokenizer.json"])
def test_a_wrong_checksum_is_refused_and_nothing_of_it_is_kept(hub, name):
    good = hub.files[name]
    hub.files[name] = good[:-1] + b"?"
    assert f"{name}: its checksum" in run("pull", "owner/model", env=hub.env).stderr
    hub.files[name] = good
    assert run("pull", "owner/model", env=hub.env).returncode == 0


def test_a_long_check_shows_its_progress_and_can_be_interrupted(hub, tmp_path):
    leave_a_partial_download(hub)
    (partial,) = (tmp_path / "hf").rglob("*.incomplete")
    (listed,) = (file for file in hub.listing if file["path"] == SHARD)
    listed["size"] = 2**40
    os.truncate(partial, 2**40)  # It takes no room, and many minutes to hash.
    command = [BINARY, "serve", "owner/model", "--port", "0", "--cache-dir", tmp_path / "cache"]
    with subprocess.Popen(command, env=os.environ | hub.env, stderr=subprocess.PIPE) as server:
        assert any(f"checking {SHARD}: ".encode() in line for line in server.stderr)
        server.send_signal(signal.SIGINT)
    assert server.returncode == 0
    assert partial.stat().st_size == 2**40
    partial.unlink()


def test_an_unknown_architecture_is_refused_before_its_weights(hub):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    hub.listing = [entry(*file) for file in hub.files.items()]
    assert "unsupported architecture 'gpt2'" in run("pull", "owner/model", env=hub.env).stderr
    assert not any("safetensors" in path for path, _ in hub.requests)


def test_only_the_default_model_is_ever_replaced(hub, tmp_path):
    hub.refused = ["Qwen/"]
    named = run("serve", "Qwen/Qwen3.5-0.8B", "--port", 0, env=hub.env)
    assert named.returncode == 1
    assert "refused with HTTP 403: not for you" in named.stderr
    with Server(None, tmp_path / "cache", env=hub.env) as server:
        assert re.search(r"the best for this machine is \S+/Qwen3", server.log)
        assert f"HTTP 403: not for you; trying {SMOLLM} instead" in server.log
        assert server.chat("Hi")["model"] == SMOLLM


def test_offline_means_no_request(hub):
    assert (
        "HF_HUB_OFFLINE is set"
        in run("pull", "a/b", env=hub.env | {"HF_HUB_OFFLINE": "Yes"}).stderr
    )
    assert hub.requests == []


def offer(hub, files):
    hub.files = files
    hub.listing = [entry(*file) for file in files.items()]
    hub.requests.clear()


def downloaded(hub):
    return [path.removeprefix("/cdn/") for path, _ in hub.requests if path.startswith("/cdn/")]


def test_a_quantisation_is_chosen_by_its_name(hub):
    names = ["m-BF16", "m-F16", "m-UD-Q4_K_M", "m.q4_k_m", "m-Q2_K_L", "m-Q8_0", "m-IQ4_XS"]
    names += ["mmproj-F32", "mtp-Q4_0", "imatrix", "m-MTP-UD-Q5_K_XL"]
    offer(hub, {f"{name}.gguf": name.encode() for name in names} | {"config.json": b"{}"})

    def pull(quant):
        return run("pull", "owner/model" + quant, env=hub.env)

    chosen = {"": "m.q4_k_m", ":f16": "m-F16", ":BF16": "m-BF16", ":UD-Q4_K_M": "m-UD-Q4_K_M"}
    chosen |= {":Q5_K_XL": "m-MTP-UD-Q5_K_XL", ":m-IQ4_XS.gguf": "m-IQ4_XS"}
    for quant, name in chosen.items():
        assert Path(pull(quant).stdout.strip()).read_text() == name
    first, *others = (f"{name}.gguf" for name in chosen.values())
    assert downloaded(hub) == [first, "mmproj-F32.gguf", *others]
    for quant in ("Q2_K", "F32", "Q4_0", "Q4_XS"):
        assert (
            f"no GGUF file is named {quant}; it has m-BF16.gguf, m-F16" in pull(f":{quant}").stderr
        )
    for names, first in [
        (["b-Q8_0.gguf", "a.gguf"], "b-Q8_0.gguf"),
        (["b.gguf", "a.gguf"], "a.gguf"),
    ]:
        offer(hub, dict.fromkeys(names, b"x"))
        assert Path(pull("").stdout.strip()).name == first


def test_a_split_gguf_in_a_subfolder_is_served_and_starts_offline(hub, tmp_path):
    llama_gguf().write(tmp_path / "repo" / "Q8_0" / "m-Q8_0.gguf", tensors_per_part=10)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("repo/*/*")}
    first, second = sorted(parts)
    offer(hub, {first: parts[first]})
    assert f"the model has no {second}" in run("pull", "owner/model:q8_0", env=hub.env).stderr
    assert downloaded(hub) == []
    offer(hub, parts | {"m-Q4_K_M.gguf": b"another", "../m-Q8_0.gguf": b"outside"})
    with Server("owner/model:q8_0", tmp_path / "cache", env=hub.env) as server:
        assert server.chat("Hi")["model"] == "owner/model:q8_0"
        assert downloaded(hub) == [first, second]
        hub.requests.clear()
        server.restart()
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    assert run("pull", "owner/model", env=offline).stdout.strip().endswith(first)
    assert "HF_HUB_OFFLINE is set" in run("pull", "owner/model:Q4_K_M", env=offline).stderr
    assert hub.requests == []
    path = huggingface_hub.try_to_load_from_cache("owner/model", second, tmp_path / "hf" / "hub")
    assert Path(path).read_bytes() == parts[second]
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hf" / "hub").warnings


def test_a_gguf_is_judged_by_its_header_before_the_rest_is_fetched(hub, tmp_path):
    def pull(file):
        offer(hub, {"m.gguf": file.write(tmp_path / "m.gguf").read_bytes()})
        return run("pull", "owner/model", env=hub.env)

    def ranges():
        return [headers["Range"] for path, headers in hub.requests if path.startswith("/cdn/")]

    file = llama_gguf()
    file.tensors["v.large"] = np.zeros(5_000_000, "f4")
    file.tensors["output.weight"] = np.zeros((1, 292), "u1")
    file.types["output.weight"] = Type.Q8_K
    assert "m.gguf: tensor 'output.weight': has type Q8_K" in pull(file).stderr
    assert ranges() == [None]
    assert not list(tmp_path.glob("hf/hub/*/blobs/*"))
    del file.tensors["output.weight"]
    file.architecture = "gemma3"
    assert "unsupported architecture 'gemma3'" in pull(file).stderr
    file.architecture = "llama"
    assert Path(pull(file).stdout.strip()).read_bytes() == hub.files["m.gguf"]
    assert 2**24 <= int(ranges()[1][6:-1]) < 2**24 + 2**20


def test_the_client_waits_as_long_as_the_hub_asks_and_else_backs_off(hub):
    date = int(time.time()) + 2
    hub.faults = [
        ("/revision/", 503, {"Retry-After": formatdate(date, usegmt=True)}),
        ("/tree/", 429, {"retry-after": "1"}),
        ("/page2", 429, {"RateLimit": '"api";r=0;t=0.7'}),
        (f"/cdn/{SHARD}", 502, {"Retry-After": "soon"}),
        (f"/cdn/{SHARD}", None, {}),
    ]
    hub.cuts = list(range(10_000, 100_000, 10_000))  # Cuts after progress are never too many.
    pulled = run("pull", "owner/model", env=hub.env)
    assert pulled.returncode == 0, pulled.stderr
    assert (Path(pulled.stdout.strip()) / SHARD).read_bytes() == hub.files[SHARD]

    def times(part):
        return [at for at, (path, _) in zip(hub.times, hub.requests, strict=True) if part in path]

    assert times("/revision/")[1] >= date
    assert np.diff(times("/tree/")) >= 1 and np.diff(times("/page2")) >= 0.7
    assert all(np.diff(times(f"/cdn/{SHARD}"))[:2] >= [0.5, 1])
    assert pulled.stderr.count("trying again in") == 5


@pytest.mark.parametrize(
    ("status", "wait", "tries", "message"),
    [(429, "86400", 1, "in 1440 minutes"), (429, "0.01", 11, "429"), (404, "1", 1, "the name")],
)
def test_the_client_gives_up(hub, status, wait, tries, message):
    hub.faults = [("/revision/", status, {"Retry-After": wait})] * 20
    failed = run("pull", "owner/model", env=hub.env)
    assert failed.returncode == 1 and message in failed.stderr.splitlines()[-1]
    assert len(hub.requests) == tries


def test_a_wait_can_be_interrupted_and_an_absent_hub_is_not_waited_for(hub, port):
    hub.faults = [("/revision/", 429, {"Retry-After": "500"})]
    command = [BINARY, "serve", "owner/model", "--port", "0"]
    with subprocess.Popen(command, env=os.environ | hub.env, stderr=subprocess.PIPE) as server:
        assert any(b"trying again in 500" in line for line in server.stderr)
        server.send_signal(signal.SIGINT)
    assert server.returncode == 0 and len(hub.requests) == 1
    absent = run("pull", "owner/model", env=hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{port}"})
    assert absent.returncode == 1 and "trying again" not in absent.stderr


def test_a_stale_token_only_blocks_what_needs_a_token(hub):
    stale = hub.env | {"HF_TOKEN": "hf_stale"}
    public = run("pull", "owner/model", env=stale)
    assert public.returncode == 0 and public.stderr.count("rejected the token") == 1
    assert sum("Authorization" in headers for _, headers in hub.requests) == 1
    hub.private = ["owner/private", "owner/gated/resolve"]
    for name in ("owner/private", "owner/gated"):
        refused = run("pull", name, env=stale)
        assert refused.returncode == 1 and "token is valid" in refused.stderr
        assert "hf_stale" not in refused.stderr
        assert run("pull", name, env=hub.env | {"HF_TOKEN": "hf_good"}).returncode == 0


def pulled_text(name, env):
    pulled = run("pull", name, env=env)
    assert pulled.returncode == 0, pulled.stderr
    return Path(pulled.stdout.strip()).read_text()


@pytest.mark.parametrize("first_changes", [False, True])
def test_a_second_quantisation_leaves_the_first_usable_offline(hub, tmp_path, first_changes):
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    offer(hub, {"m-Q8_0.gguf": b"8", "m-Q2_K.gguf": b"2"})
    assert pulled_text("owner/model:Q8_0", hub.env) == "8"
    hub.revisions["main"] = "3" * 40
    offer(hub, {"m-Q8_0.gguf": b"new 8" if first_changes else b"8", "m-Q2_K.gguf": b"2"})
    assert pulled_text("owner/model:Q2_K", hub.env) == "2"
    assert [pulled_text(f"owner/model:{quant}", offline) for quant in ("Q8_0", "Q2_K")] == [
        "8",
        "2",
    ]
    theirs = huggingface_hub.try_to_load_from_cache(
        "owner/model", "m-Q8_0.gguf", tmp_path / "hf/hub"
    )
    assert bool(theirs) != first_changes
    updated = pulled_text("owner/model:Q8_0", hub.env)
    assert updated == pulled_text("owner/model:Q8_0", offline) == hub.files["m-Q8_0.gguf"].decode()


def test_later_downloads_never_hide_a_complete_model(hub):
    offline = hub.env | {"HF_HUB_OFFLINE": "1"}
    folder = run("pull", "owner/model", env=hub.env).stdout
    hub.revisions["main"] = "3" * 40
    parts = {f"m-Q4_K_M-0000{i}-of-00002.gguf": b"%d" % i for i in (1, 2)}
    offer(hub, hub.files | parts | {"m-Q8_0.gguf": b"8"})
    assert pulled_text("owner/model:Q8_0", hub.env) == "8"
    assert run("pull", "owner/model", env=offline).stdout == folder

    offer(hub, parts | {"m-Q8_0.gguf": b"8"})
    assert pulled_text("owner/other:Q8_0", hub.env) == "8"
    hub.refused = ["00002-of"]
    assert run("pull", "owner/other:Q4_K_M", env=hub.env).returncode == 1
    assert pulled_text("owner/other", offline) == "8"


def test_a_pasted_url_gives_the_model_that_it_shows(hub, tmp_path):
    """Whatever host the URL has, the download comes from HF_ENDPOINT."""
    offer(hub, {name: name.encode() for name in ("m-Q4_K_M.gguf", "Q8/m.gguf", "Q8_0/m.gguf")})
    hub.revisions |= {"refs%2Fpr%2F7": "7" * 40, "5" * 40: "5" * 40}
    page = "https://huggingface.co/owner/model"
    for url, file, commit in [
        (page, "m-Q4_K_M.gguf", COMMIT),
        (f"{page}/tree/main/Q8", "Q8/m.gguf", COMMIT),
        (f"{page}/resolve/refs%2Fpr%2F7/Q8_0/m.gguf?download=true", "Q8_0/m.gguf", "7" * 40),
        (f"{hub.env['HF_ENDPOINT']}owner/model/blob/{'5' * 40}/Q8/m.gguf", "Q8/m.gguf", "5" * 40),
    ]:
        for env in (hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}):
            assert run("pull", url, env=env).stdout.endswith(f"/snapshots/{commit}/{file}\n")
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hf" / "hub").warnings
    absent = run("pull", f"{page}/blob/main/x.gguf", env=hub.env)
    assert "no GGUF model at x.gguf; it has m-Q4_K_M.gguf" in absent.stderr


def test_a_model_that_is_served_by_url_has_its_short_name(hub, tmp_path):
    with Server("hf.co/owner/model/blob/main/config.json", tmp_path, env=hub.env) as server:
        assert server.chat("Hi")["model"] == "owner/model"


def test_a_model_without_a_template_gets_qwens_tool_instructions(hub, hybrid, templates, tmp_path):
    template = templates["qwen3_5_think"]
    trained = re.search(r"If you choose to call a function[^\\]*", template)[0]

    def has_instructions(env):
        with Server(hybrid, tmp_path / "cache", env=env) as server:
            body = {"messages": [user("Hi")], "tools": [tool()]}
            found = trained in server.post("/apply-template", body)["prompt"]
        assert found != ("lack the tool instructions" in server.log)
        return found

    offer(hub, {"chat_template.jinja": template.encode(), "model.safetensors": b"large"})
    assert not has_instructions(hub.env | {"HF_HUB_OFFLINE": "1"}) and not hub.requests
    hub.faults = [("/revision/", 503, {})]
    assert not has_instructions(hub.env) and len(hub.requests) == 1
    assert has_instructions(hub.env) and not downloaded(hub)
    hub.requests.clear()
    assert has_instructions(hub.env) and not hub.requests
