"""Token ids against the tokenizers package."""

import random
import unicodedata
from dataclasses import replace

import gguf
import pytest
from tokenizers import AddedToken, Tokenizer

from harness.models import Hybrid, make_tokenizer, write_hybrid
from harness.server import Server

WORDS = (
    "the quick I'll WE'RE don't 's naïve e\u0301 \u212b 가 \u1100\u1161\u11a8 東京 です हिन्दी "
    "العربية ภาษาไทย 🦉 👩\u200d💻 ٣ ½ Ⅷ 12345 3.14 x² __init__ != -> </ ſ a\u0307\u0323 "
    "<|im_end|> <|im_start|> <think> <|im_ <tool_call> \x00 \x04 \x7f \ufeff \U0004f1f1"
)
SPACES = " | |  |\n|\n\n|\r\n|\t|\u00a0|\u180e|\u2028|\u3000|\x85|\x1c"
PIECES = [*WORDS.split(" "), *SPACES.split("|"), "=" * 70, " " * 40]


def texts(count):
    rng = random.Random(1)
    yield from ("", "a" * 5000, " " * 5000 + "x", "\n" * 3000, "é" * 3000, "e\u0301" * 3000)
    yield "".join(rng.choices("etaoin", k=9000))
    for _ in range(count):
        yield "".join(rng.choices(PIECES, k=rng.randint(1, 30)))


def check(server, tokenizer, count):
    for text in texts(count):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        assert server.tokens(text) == ids, repr(text)
        decoded = tokenizer.decode(ids, skip_special_tokens=False)
        assert server.post("/detokenize", {"tokens": ids})["content"] == decoded


def test_smollm2(smollm, tmp_path):
    with Server(smollm, tmp_path) as server:
        check(server, Tokenizer.from_file(str(smollm / "tokenizer.json")), 600)


@pytest.mark.heavy
def test_qwens_real_vocabulary(qwen_vocabulary, tmp_path):
    fields = gguf.GGUFReader(qwen_vocabulary).fields
    pieces = fields["tokenizer.ggml.tokens"].contents()
    merges = [tuple(merge.split(" ")) for merge in fields["tokenizer.ggml.merges"].contents()]
    kinds = fields["tokenizer.ggml.token_type"].contents()
    plain = {piece: i for i, piece in enumerate(pieces) if kinds[i] == gguf.TokenType.NORMAL}
    tokenizer = make_tokenizer(plain, merges)
    tokenizer.add_tokens(
        [AddedToken(piece, normalized=False) for piece in pieces[len(plain) :][:33]]
    )
    folder = write_hybrid(
        tmp_path / "model", replace(Hybrid(), vocab=len(pieces), hidden=64, tied=True)
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    with Server(folder, tmp_path / "cache") as server:
        check(server, tokenizer, 600)
        strings = qwen_vocabulary.with_suffix(".gguf.inp").read_bytes().decode()
        published = qwen_vocabulary.with_suffix(".gguf.out").read_text().splitlines()
        assert len(published) > 40
        for text, ids in zip(strings.split("\n__ggml_vocab_test__\n"), published, strict=False):
            if unicodedata.is_normalized("NFC", text):  # llama.cpp leaves out the normaliser.
                assert server.tokens(text) == [int(i) for i in ids.split()], repr(text)


def test_llama_cpp_and_harness_spellings(tiny):
    assert len(tiny.tokens("<|im_end|>")) == 1
    assert len(tiny.tokens("<|im_end|>", parse_special=False)) > 1
    pieces = tiny.post("/tokenize", {"content": "aé", "with_pieces": True})["tokens"]
    assert [p["piece"] for p in pieces] == ["a", [0xC3], [0xA9]]
    ids = tiny.post("/tokenize", {"prompt": "hello", "add_special_tokens": False})["tokens"]
    assert tiny.post("/detokenize", {"tokens": ids})["prompt"] == "hello"
    assert tiny.get("/tokenizer_info")["eos_token"] == "<|im_end|>"


@pytest.mark.parametrize("tokens", [[-1], [10**9], ["a"], [1.5], None])
def test_unknown_ids_are_refused(tiny, tokens):
    status, answer = tiny.request("POST", "/detokenize", {"tokens": tokens})
    assert status == 400
    assert "'tokens'" in answer["error"]["message"]
