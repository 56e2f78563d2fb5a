"""A developer's day with the .deb's program, outside the checkout and with an empty home."""

import json
import shutil
import subprocess

import ollama

from agent import cached, user
from harness import server as harness
from harness.models import Hybrid, write_hybrid
from harness.server import ROOT, Server, run

SMALL = "random:tiny"


def test_several_models_editors_and_control(tmp_path, monkeypatch):
    subprocess.run(["dpkg", "-x", *ROOT.glob("build/qwarm_*.deb"), tmp_path / "root"], check=True)
    monkeypatch.setattr(harness, "BINARY", str(tmp_path / "root/usr/bin/qwarm"))
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CACHE_HOME", "HF_HUB_CACHE", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    repository = tmp_path / "HF_HUB_CACHE/models--me--big"
    shutil.copytree(write_hybrid(tmp_path / "m", Hybrid()), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    assert [m["name"] for m in json.loads(run("list", "--json").stdout)["models"]] == ["me/big"]

    flags = "--swap", "--no-thinking", "--kv-cache-dtype", "bf16", "--ctx-size", 512
    with Server("me/big", tmp_path / "cache", SMALL, *flags) as server:
        where = "--url", server.url
        prompt = server.filler(200, 1)
        server.chat(prompt, model="big")

        client = ollama.Client(server.url)
        assert [m.model.removesuffix(":latest") for m in client.list().models] == ["me/big", SMALL]
        assert client.chat(SMALL, [user("Hi")], options={"num_predict": 2}).eval_count == 2
        typing = {"model": SMALL, "input_prefix": prompt * 3, "input_suffix": "\n", "n_predict": 2}
        first, second = (server.post("/infill", {**typing, "prompt": key}) for key in ("a", "ab"))
        assert second["timings"]["prompt_n"] < first["timings"]["prompt_n"]

        again = server.chat(prompt, model="big")
        assert cached(again) >= 200 and "from=disk" in server.line_of(again)
        assert "swapped out" in run("ps", *where).stdout
        assert server.get("/v1/cache/stats")["checkpoints"] > 0
        for path in (ROOT / "src/api/admin/dashboard").glob("*.js"):
            with server.open("GET", f"/dashboard/{path.name}") as response:
                assert response.read() == path.read_bytes()

        for editor in ("cline", "continue"):
            assert f"{server.url}/v1" in run("launch", editor, *where).stdout
        command = [harness.BINARY, "chat", "-p", "Hi", "--model", SMALL, *where]
        assert subprocess.run(command, input=b"there", capture_output=True, check=True).stdout
        assert run("stop", *where).returncode == 0

    assert run("rm", "me/big", "--checkpoints", "delete", "--cache-dir", server.cache).stdout
    assert not repository.exists()
    left = json.loads(run("cache", "list", "--json", "--cache-dir", server.cache).stdout)["entries"]
    assert {entry["model"] for entry in left} == {SMALL}
