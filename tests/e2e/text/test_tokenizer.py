"""Token ids against the tokenizers package."""

import random
import unicodedata
from dataclasses import replace

import gguf
import pytest
from tokenizers import AddedToken, Tokenizer

from harness.gguf_files import hybrid_gguf, llama_gguf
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


def test_smollm2_in_gguf(smollm, tmp_path):
    tokenizer = Tokenizer.from_file(str(smollm / "tokenizer.json"))
    file = llama_gguf(tokenizer.get_vocab_size())
    file.set_tokenizer(tokenizer, "smollm")
    with Server(file.write(tmp_path / "model.gguf"), tmp_path, "--quantize", "none") as server:
        check(server, tokenizer, 200)


def check_published(server, vocabulary):
    strings = vocabulary.with_suffix(".gguf.inp").read_bytes().decode()
    lines = vocabulary.with_suffix(".gguf.out").read_text().splitlines()
    published = dict(zip(strings.split("\n__ggml_vocab_test__\n"), lines, strict=False))
    # llama.cpp leaves out the normaliser, so a few of its ids are not those that the model knows.
    normal = [text for text in published if unicodedata.is_normalized("NFC", text)]
    print(f"{len(normal)} of {len(published)} published strings are in NFC")
    assert len(normal) == len(published) - 3 > 40
    for text in normal:
        assert server.tokens(text) == [int(i) for i in published[text].split()], repr(text)
    for text in published.keys() - normal:
        assert server.tokens(text) == server.tokens(unicodedata.normalize("NFC", text))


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
    model = replace(Hybrid(), vocab=len(pieces), hidden=64, tied=True)
    folder = write_hybrid(tmp_path / "model", model)
    tokenizer.save(str(folder / "tokenizer.json"))
    file = hybrid_gguf(model)
    file.keys |= {key: field.contents() for key, field in fields.items() if "tokenizer." in key}
    for path in (folder, file.write(tmp_path / "model.gguf")):
        with Server(path, tmp_path / "cache") as server:
            check(server, tokenizer, 600)
            check_published(server, qwen_vocabulary)


def test_llama_cpp_and_harness_spellings(tiny):
    assert len(tiny.tokens("<|im_end|>")) == 1
    assert len(tiny.tokens("<|im_end|>", parse_special=False)) > 1
    pieces = tiny.post("/tokenize", {"content": "aé", "with_pieces": True})["tokens"]
    assert [p["piece"] for p in pieces] == ["a", [0xC3], [0xA9]]
    ids = tiny.post("/tokenize", {"prompt": "hello", "add_special_tokens": False})["tokens"]
    assert tiny.post("/detokenize", {"tokens": ids})["prompt"] == "hello"
    assert tiny.get("/tokenizer_info")["eos_token"] == "<|im_end|>"


def test_a_request_can_hold_the_ids_of_the_longest_context(tiny):
    answer = tiny.post("/detokenize", {"tokens": tiny.tokens("a") * 2**20, "model": "local"})
    assert answer["content"] == "a" * 2**20


@pytest.mark.parametrize("tokens", [[-1], [10**9], ["a"], [1.5], None])
def test_unknown_ids_are_refused(tiny, tokens):
    status, answer = tiny.request("POST", "/detokenize", {"tokens": tokens})
    assert status == 400
    assert "'tokens'" in answer["error"]["message"]
