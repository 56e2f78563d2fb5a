"""tiktoken files against the tiktoken package."""

import random
import shutil

import pytest

from harness.qwen4_chat import make_encoding, write_tiktoken
from harness.server import Server, run

ENCODING = make_encoding()


@pytest.fixture
def folder(hybrid, tmp_path):
    write_tiktoken(shutil.copytree(hybrid, tmp_path / "model"), ENCODING)
    return tmp_path / "model"


def test_ids_equal_tiktokens(folder, tmp_path):
    file = folder / "qwen4.tiktoken"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    rng = random.Random(1)
    pieces = [*"eta ", "quick", "\n", ".", "é", "e\u0301", "🦉", "<think>", "12"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 40))) for _ in range(500)]
    with Server(folder, tmp_path / "cache") as server:
        assert len(server.tokens("quick")) == 1  # No merge leads to it.
        for text in [*texts, "".join(rng.choices("eta", k=9000))]:
            assert server.tokens(text) == ENCODING.encode(text, allowed_special="all"), repr(text)


def test_the_compatible_tokenizer_goes_first(folder, hybrid, tmp_path):
    (folder / "tokenizer-compat").mkdir()
    shutil.copy(hybrid / "tokenizer.json", folder / "tokenizer-compat")
    with Server(folder, tmp_path / "cache") as server:
        assert server.tokens("e\u0301") == server.tokens("é")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("qwen4.tiktoken", "YQ== 0\nYg==\n", "qwen4.tiktoken: line 2 is not"),
        ("qwen4.tiktoken", "Y!== 0\n", "line 1 is not"),
        ("qwen4.tiktoken", "YQ== 99999999999999999999\n", "line 1 is not"),
        ("qwen4.tiktoken", "YWFh" * 400 + " 0\n", "1 to 1024 bytes"),
        ("qwen4.tiktoken", "YQ== 0\nYg== 0\n", "id 0 is used twice"),
        ("qwen4.tiktoken", "\n", "the vocabulary is empty"),
        ("tokenizer_config.json", "{}", "no 'added_tokens_decoder'"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"-1": {}}}', "'-1' in"),
    ],
)
def test_a_broken_file_is_refused(folder, tmp_path, name, text, cause):
    (folder / name).write_text(text)
    result = run("serve", folder, "--port", 0, "--cache-dir", tmp_path / "cache")
    assert result.returncode == 1
    assert cause in result.stderr
