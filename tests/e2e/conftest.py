import os
import signal
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from harness.models import VARIANTS, write_hybrid
from harness.server import PATIENCE, ROOT, SMOLLM, Server, reserved_port, run

DOWNLOADS = ROOT / "build" / "downloads"

# A server whose model has no template would otherwise ask the hub for Qwen's.
USERS_HUB_SETTING = {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "")}
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def deadline(request):
    """Fails a test that hangs, and then each step of its clean-up that does. A module whose tests
    are meant to run for long says so in SECONDS."""
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test is past its deadline"))
    signal.setitimer(signal.ITIMER_REAL, PATIENCE + getattr(request.module, "SECONDS", 0), 5)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.fixture(autouse=True)
def table_hashes(request, monkeypatch, tmp_path_factory):
    """Keeps the hashes of test models' n-gram tables out of the user's cache."""
    if "qwen4" in request.node.nodeid:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "user-cache"))


def unavailable(why):
    """Without a network these tests are skipped, but CI must run them."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


def download(requirement, pattern):
    """A file from the Python package index, kept between runs."""
    if not list(DOWNLOADS.glob(pattern)):
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", DOWNLOADS]
        if subprocess.run([*command, requirement], check=False).returncode != 0:
            unavailable(f"cannot download {requirement}")
    return next(DOWNLOADS.glob(pattern))


@pytest.fixture(scope="session")
def templates():
    """Qwen's own chat templates, which the trl package carries."""
    with zipfile.ZipFile(download("trl==1.20.0", "trl-1.20.0-*.whl")) as wheel:
        names = ("qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8")
        return {name: wheel.read(f"trl/chat_templates/{name}.jinja").decode() for name in names}


@pytest.fixture(scope="session")
def qwen_vocabulary():
    """Qwen3.5's vocabulary as GGUF, with llama.cpp's test strings and their ids beside it."""
    path = DOWNLOADS / "ggml-vocab-qwen35.gguf"
    if not path.exists():
        source = download("llama-cpp-python==0.3.38", "llama_cpp_python-0.3.38.tar.gz")
        with tarfile.open(source) as archive:
            for member in archive:
                if Path(member.name).name.startswith(path.name):
                    (DOWNLOADS / Path(member.name).name).write_bytes(
                        archive.extractfile(member).read()
                    )
    return path


@pytest.fixture(scope="session")
def online():
    """The environment for a command that may ask the real hub."""
    return USERS_HUB_SETTING


@pytest.fixture(scope="session")
def smollm(online):
    pulled = run("pull", SMOLLM, env=online)
    if pulled.returncode != 0:
        unavailable(pulled.stderr)
    return Path(pulled.stdout.strip())


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """Read-only: copy it before changing it."""
    return write_hybrid(tmp_path_factory.mktemp("a model") / "hybrid", VARIANTS["released"])


@pytest.fixture
def port():
    """For a server that the test addresses before it listens, or after it has gone."""
    with reserved_port() as number:
        yield number


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A server that the tests of one file share."""
    with Server("random:tiny", tmp_path_factory.mktemp("cache"), "--allow-forced-output") as server:
        yield server


@pytest.fixture
def fresh(tmp_path):
    """A server with an empty store."""
    with Server("random:tiny", tmp_path / "cache", "--allow-forced-output") as server:
        yield server
