"""`qwarm list` and `rm`, and serving what other programs have downloaded."""

import hashlib
import json
import os
import shutil

import huggingface_hub
import pexpect
import pytest

from harness.gguf_files import hybrid_gguf
from harness.models import Hybrid
from harness.server import BINARY, PATIENCE, Server, run

OLD, NEW, TAGGED = "a" * 40, "b" * 40, "c" * 40


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    hybrid_gguf(Hybrid()).write(path)
    return path.read_bytes()


@pytest.fixture
def env(tmp_path):
    home = tmp_path / "a home"
    return {
        "HOME": str(home),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "OLLAMA_MODELS": str(home / ".ollama/models"),
        "QWARM_CACHE_DIR": str(tmp_path / "cache"),
    }


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def download(tmp_path, repo, files, commit=NEW, ref="main"):
    root = tmp_path / "hub" / f"models--{repo.replace('/', '--')}"
    write(root / "refs" / ref, commit.encode())
    for name, data in files.items():
        blob = root / "blobs" / hashlib.sha256(data).hexdigest()
        write(blob, data)
        link = root / "snapshots" / commit / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return root


def pull_into_ollama(tmp_path, name, data):
    root = tmp_path / "a home/.ollama/models"
    digest = hashlib.sha256(data).hexdigest()
    write(root / "blobs" / f"sha256-{digest}", data)
    layers = [
        {"mediaType": "application/vnd.ollama.image.license", "digest": "sha256:" + "0" * 64},
        {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"},
    ]
    write(root / "manifests" / name, json.dumps({"layers": layers}).encode())


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def listed(env, *flags):
    return json.loads(run("list", "--json", *flags, env=env).stdout)["models"]


def tree(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}


def test_every_listed_name_is_served(tmp_path, env, gguf, hybrid):
    assert "No models yet" in run("list", env=env).stdout
    download(tmp_path, "me/plain", files_of(hybrid))
    names = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "mmproj-F16.gguf", "m-F16-00001-of-00002.gguf"]
    download(tmp_path, "me/m-GGUF", dict.fromkeys(names, gguf))
    pull_into_ollama(tmp_path, "registry.ollama.ai/library/qwen3.5/latest", gguf)
    pull_into_ollama(tmp_path, "registry.ollama.ai/me/tuned/4b", gguf)
    pull_into_ollama(tmp_path, "hf.co/me/other/Q8_0", gguf)
    pull_into_ollama(tmp_path, "registry.ollama.ai/library/bad\x1b/1b", b"another format")
    write(tmp_path / "a home/.ollama/models/manifests/a/b/c/torn", b'{"layers": [')
    write(tmp_path / "a home/.cache/lm-studio/models/lm/m-GGUF/m.Q6_K.gguf", gguf)
    shutil.copytree(hybrid, tmp_path / "moved/lm/m-MLX")
    settings = {"downloadsFolder": str(tmp_path / "moved")}
    write(tmp_path / "a home/.lmstudio/settings.json", json.dumps(settings).encode())
    models = listed(env)
    assert {model["name"]: model["from"] for model in models} == {
        "hf.co/me/other:Q8_0": "Ollama",
        "lm/m-GGUF:Q6_K": "LM Studio",
        "lm/m-MLX": "LM Studio",
        "me/m-GGUF:Q4_K_M": "Hugging Face",
        "me/m-GGUF:UD-Q4_K_M": "Hugging Face",
        "me/plain": "Hugging Face",
        "me/tuned:4b": "Ollama",
        "qwen3.5:latest": "Ollama",
    }
    assert all(model["bytes"] == len(gguf) for model in models if ":" in model["name"])
    assert "cannot run 1 more" in run("list", env=env).stdout
    everything = run("list", "--all", env=env).stdout
    assert "bad" in everything and "GGUF" in everything and "\x1b" not in everything
    assert run("--complete", "serve", "me/t", env=env).stdout == "me/tuned:4b\n"
    assert not run("--complete", "rm", "me/t", env=env).stdout

    names = [model["name"].replace("qwen3.5:latest", "Qwen3.5") for model in models]
    with Server(names[0], tmp_path / "cache", *names[1:], env=env) as server:
        for name in names:
            assert server.chat("Hi", model=name, max_tokens=1)["model"] == name
    assert "qwarm list" in run("serve", "qwen3.5:9b", "--port", 0, env=env).stderr


def test_rm_deletes_only_the_model_that_was_named(tmp_path, env):
    parts = {f"Q8_0/m-Q8_0-0000{i}-of-00002.gguf": b"part %d" % i for i in (1, 2)}
    download(tmp_path, "me/m", {"m-Q4_K_M.gguf": b"older"}, OLD)
    download(tmp_path, "me/m", {"m-Q4_K_M.gguf": b"four"}, TAGGED, "v1")
    root = download(tmp_path, "me/m", {"m-Q4_K_M.gguf": b"four", "mmproj.gguf": b"eye", **parts})
    other = download(tmp_path, "me/m-2", {"m-Q4_K_M.gguf": b"four"})
    before, others = tree(root), tree(other)
    refusals = {"me/m": "name one of these", "me/m:Q4": "no downloaded", "me/../x": "no downloaded"}
    for name, complaint in {**refusals, str(root): "is a path"}.items():
        done = run("rm", name, env=env)
        assert done.returncode == 1 and complaint in done.stderr and tree(root) == before

    assert "freed 12 B" in run("rm", "me/m:q8_0", env=env).stdout
    assert "freed 5 B" in run("rm", "me/m:Q4_K_M", env=env).stdout
    assert (root / "snapshots" / TAGGED / "m-Q4_K_M.gguf").read_bytes() == b"four"
    assert (root / "snapshots" / NEW / "mmproj.gguf").read_bytes() == b"eye"
    scan = huggingface_hub.scan_cache_dir(tmp_path / "hub")
    assert not scan.warnings and len(scan.repos) == 2
    assert run("rm", "https://huggingface.co/me/m/tree/v1", env=env).returncode == 0
    assert not root.exists() and tree(other) == others


def test_rm_spares_what_is_not_the_models(tmp_path, env, hybrid):
    root = download(tmp_path, "me/m", {**files_of(hybrid), "onnx/model.onnx": b"theirs"})
    write(tmp_path / "mine/model.safetensors", b"mine")
    (root / "snapshots" / NEW / "linked.safetensors").symlink_to(
        tmp_path / "mine/model.safetensors"
    )
    (root / "snapshots" / NEW / "folder").symlink_to(tmp_path / "mine")
    assert run("rm", "me/m", env=env).returncode == 0 and not listed(env, "--all")
    assert (root / "snapshots" / NEW / "onnx/model.onnx").read_bytes() == b"theirs"
    assert (root / "snapshots" / NEW / "config.json").exists()
    assert tree(tmp_path / "mine") == {"model.safetensors"}

    root = download(tmp_path, "me/g", {"g-Q4_0.gguf": b"done"})
    write(root / "blobs/123.qwarm.incomplete", b"half of another")
    assert run("rm", "me/g:Q4_0", env=env).returncode == 0
    assert (root / "blobs/123.qwarm.incomplete").exists()
    assert run("rm", "me/g", env=env).returncode == 0 and not root.exists()


def test_rm_offers_the_models_checkpoints(tmp_path, env, gguf, hybrid):
    def cached_models():
        entries = json.loads(run("cache", "list", "--json", env=env).stdout)["entries"]
        return {entry["model"] for entry in entries}

    download(tmp_path, "me/g", {"g-Q4_0.gguf": gguf})
    download(tmp_path, "me/plain", files_of(hybrid))
    with Server("me/g", tmp_path / "cache", "me/plain", "random:tiny", env=env) as server:
        for name in ("me/g", "me/plain", "random:tiny"):
            server.chat("Hi", model=name)
    assert "Kept its" in run("rm", "me/plain", "--checkpoints", "keep", env=env).stdout
    assert cached_models() == {"me/g", "me/plain", "random:tiny"}
    asking = pexpect.spawn(BINARY, ["rm", "me/g:Q4_0"], env=env, timeout=PATIENCE)
    asking.expect(r"Delete its \d+ checkpoints.*\[y/N\]")
    asking.sendline("y")
    asking.expect(pexpect.EOF)
    assert asking.wait() == 0 and cached_models() == {"me/plain", "random:tiny"}
    assert run("rm", "me/plain", "--checkpoints", "delete", env=env).returncode == 0
    assert cached_models() == {"random:tiny"}
    assert run("cache", "verify", env=env).returncode == 0


def test_rm_leaves_other_programs_files_alone(tmp_path, env, gguf):
    pull_into_ollama(tmp_path, "registry.ollama.ai/library/qwen3.5/4b", gguf)
    write(tmp_path / "a home/.lmstudio/models/lm/m/m-Q6_K.gguf", gguf)
    before = tree(tmp_path / "a home")
    assert "'ollama rm'" in run("rm", "qwen3.5:4b", env=env).stderr
    assert "belongs to LM Studio" in run("rm", "lm/m:Q6_K", env=env).stderr
    assert tree(tmp_path / "a home") == before
