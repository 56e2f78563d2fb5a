"""What `make package` made, unpacked outside the checkout."""

import gzip
import hashlib
import json
import plistlib
import re
import subprocess
import tarfile

import pytest

from harness import server as harness
from harness.server import ROOT, SMOLLM, Server

BUILD = ROOT / "build"
QMLX_FLAGS = "--text-only --max-num-seqs 1 --enable-prefix-cache --kv-disk-checkpoint-interval 256"


@pytest.fixture(params=["deb", "tarball", "make install"])
def prefix(request, tmp_path):
    root = tmp_path / "a root"
    if request.param == "deb":
        subprocess.run(["dpkg", "-x", *BUILD.glob("qwarm_*.deb"), root], check=True)
        for path in ("zsh/vendor-completions/_qwarm", "man/man1/qwarm.1.gz", "doc/qwarm/copyright"):
            assert (root / "usr/share" / path).exists()
        return root / "usr"
    if request.param == "tarball":
        with tarfile.open(*BUILD.glob("qwarm-*-linux-*.tar.gz")) as archive:
            archive.extractall(root, filter="data")
        return next(root.iterdir())
    subprocess.run(["make", "-C", ROOT, "install", f"DESTDIR={root}"], check=True)
    assert (root / "usr/local/share/zsh/site-functions/_qwarm").exists()
    return root / "usr/local"


def test_it_serves_real_weights_under_qmlx_flags(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "BINARY", str(prefix / "bin/qwarm"))
    monkeypatch.chdir(tmp_path)
    with Server(SMOLLM, tmp_path / "cache", *QMLX_FLAGS.split()) as server:
        assert "Paris" in json.dumps(server.chat("What is the capital of France?"))
        with server.open("GET", "/dashboard/main.js") as response:
            assert response.read() == (ROOT / "src/api/admin/dashboard/main.js").read_bytes()
    for path in (
        "share/bash-completion/completions/qwarm",
        "share/fish/vendor_completions.d/qwarm.fish",
        "share/doc/qwarm/docs/api.md",
        "lib/systemd/system/qwarm.service",
    ):
        assert (prefix / path).exists()
    [manual] = prefix.glob("share/man/man1/qwarm.1*")
    with (gzip.open if manual.suffix == ".gz" else open)(manual, "rt") as source:
        command = ["groff", "-man", "-Tascii", "-P-cbou", "-ww"]
        page = subprocess.run(
            command, input=source.read(), capture_output=True, text=True, check=True
        )
    assert "--idle-unload SECONDS" in page.stdout and page.stderr == ""


def test_the_deb_names_its_libraries():
    field = ["dpkg-deb", "--field", *BUILD.glob("qwarm_*.deb"), "Depends"]
    depends = subprocess.check_output(field, text=True)
    assert all(name in depends for name in ("libmicrohttpd", "libedit", "libcurl", "ca-cert"))


def test_the_launchd_job_passes_its_arguments_on(tmp_path):
    job = plistlib.loads((ROOT / "packaging/qwarm.plist").read_bytes())
    (tmp_path / "Library/Logs").mkdir(parents=True)
    env = {"PATH": str(BUILD), "HOME": str(tmp_path)}
    assert subprocess.run([*job["ProgramArguments"], "--prot"], env=env).returncode == 1
    assert "did you mean --port" in (tmp_path / "Library/Logs/qwarm.log").read_text()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the sources are packed by git")
def test_the_formula_names_the_sources():
    formula = (BUILD / "qwarm.rb").read_text()
    sources = BUILD / re.search(r'url ".*/(.*)"', formula)[1]
    assert f'sha256 "{hashlib.sha256(sources.read_bytes()).hexdigest()}"' in formula
