"""GGUF files: their values against the gguf package, their variants, and damaged ones."""

import random
import shutil
import struct
import sys
from copy import deepcopy
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from agent import force, logprobs, message_of, user
from harness.gguf_files import (
    ALL_TYPES,
    LOW_BIT_TYPES,
    SCALES_AT,
    gguf_name,
    hybrid_gguf,
    llama_gguf,
)
from harness.models import MOE, Hybrid
from harness.server import Server, run
from loading import assert_same, digests, outcomes, tensors_of

SMALL = Hybrid(hidden=64, heads=1, kv_heads=1, key_heads=2, value_heads=4, ffn=64)
SMALL_MOE = replace(SMALL, experts=4, active=2, expert_ffn=128)


@pytest.fixture(scope="module")
def original():
    return hybrid_gguf(SMALL_MOE).quantize([Type.Q4_0])


@pytest.fixture
def file(original):
    return deepcopy(original)


@pytest.mark.parametrize("kinds", [ALL_TYPES, LOW_BIT_TYPES], ids=["usual", "low_bit"])
def test_every_type_keeps_its_values(kinds, tmp_path):
    # Two blocks to a row, and matrices whose last tile is not full.
    model = replace(MOE, hidden=512, heads=1, key_heads=1, value_heads=2, experts=2)
    path = hybrid_gguf(model).quantize(kinds).write(tmp_path / "model.gguf")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert {tensor.tensor_type for tensor in stored.values()} == {*kinds, Type.F32}
    for name, got in tensors_of(path).items():
        tensor = stored.pop(gguf_name(name))
        want = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert_same(got, want.T if "conv" in name else want, (name, tensor.tensor_type))
    assert not stored


def test_llamas_quantised_rows_return_to_their_order(tmp_path):
    file = llama_gguf().quantize([Type.Q5_1])
    got = tensors_of(file.write(tmp_path / "model.gguf"))
    for x in "qk":
        want = gguf.dequantize(file.tensors[f"blk.1.attn_{x}.weight"], Type.Q5_1)
        halves = want.reshape(-1, 32, 2, 192).swapaxes(1, 2)
        assert_same(got[f"layers.1.self_attn.{x}_proj.weight"], halves, x)


def fused(file):
    file.fuse("attn_qkv_gate", "ssm_beta_alpha", "ffn_gate_up_exps", "attn_qkv")


def with_mtp_layer(file):
    file.set(block_count=5, nextn_predict_layers=1)
    file.tensors["blk.4.nextn.eh_proj.weight"] = np.zeros((2, 292), "u1")
    file.types["blk.4.nextn.eh_proj.weight"] = Type.Q8_K


def from_ollama(file):
    file.set(attention__head_count_kv=[0, 0, 0, 1], rope__dimension_sections=[11, 11, 10])
    file.set(ssm__v_head_reordered=True, feed_forward_length=0, vision__block_count=1)
    del file.keys["qwen35moe.full_attention_interval"]
    file.tensors = {name.removesuffix(".bias"): value for name, value in file.tensors.items()}
    file.tensors["v.blk.0.attn_q.bias"] = file.tensors["mtp.norm.weight"] = np.ones(3, "f4")
    kinds = file.keys["tokenizer.ggml.token_type"]
    kinds[:] = [4 if kind == 5 else kind for kind in kinds]


def unusual(file):
    file.keys |= {"general.alignment": 256, "mine": [[1.5], [2.5, 3.5]]}
    file.set(full_attention_interval=2, attention__recurrent_layers=[True, True, True, False])


def test_variants_of_a_file_load_the_same_tensors(original, tmp_path):
    paths = [original.write(tmp_path / "one" / "Model.GGUF"), tmp_path / "one"]
    first = original.write(tmp_path / "split" / "Q4_0" / "model.gguf", tensors_per_part=30)
    assert first.name == "model-00001-of-00003.gguf"
    paths += [first, first.with_name("model-00003-of-00003.gguf"), tmp_path / "split"]
    (tmp_path / "one" / "A-mmproj-F16.gguf").write_text("not the model")
    (tmp_path / "one" / "config.json").write_text("{}")
    for change in (fused, with_mtp_layer, from_ollama, unusual):
        file = deepcopy(original)
        change(file)
        paths.append(file.write(tmp_path / f"sha256-{change.__name__}"))
    assert len(set(digests(*paths))) == 1


def test_fused_tensors_of_every_type_keep_their_values(tmp_path):
    """Six rows of beta put alpha's first row in the middle of a tile."""
    model = replace(SMALL, layers=1, hidden=256, ffn=256, key_heads=1, value_heads=6, tied=True)
    plain = hybrid_gguf(model)
    for kind in ALL_TYPES + LOW_BIT_TYPES:
        file = deepcopy(plain).quantize([kind])
        apart = file.write(tmp_path / f"{kind.name}-apart")
        fused(file)
        assert len(set(digests(apart, file.write(tmp_path / kind.name)))) == 1


def test_the_digest_covers_codes_scales_and_types(original, tmp_path):
    paths = [original.write(tmp_path / "original")]
    name = "blk.2.ffn_down_exps.weight"
    for i, place in enumerate([(0, 0, 0), (-1, -1, -1), None]):
        file = deepcopy(original)
        if place:
            file.tensors[name][place] ^= 1
        else:
            file.types[name] = Type.IQ4_NL  # Its blocks have Q4_0's size.
        paths.append(file.write(tmp_path / str(i)))
    assert len(set(digests(*paths))) == 4


def test_the_order_of_heads_padding_tokens_and_normalisation(tmp_path):
    def answer(reordered):
        file = hybrid_gguf(SMALL_MOE, reordered)
        from_ollama(file)
        file.set(ssm__v_head_reordered=reordered)
        if not reordered:
            file.keys["tokenizer.ggml.normalizer.nfc"] = False
        with Server(file.write(tmp_path / "blob"), tmp_path, "--quantize", "none") as server:
            assert len(server.tokens("[PAD519]")) > 1
            assert (server.tokens("e\u0301") == server.tokens("\u00e9")) == reordered
            body = {"prompt": list(range(40)), "echo": True, "logprobs": 0, "max_tokens": 0}
            scores = server.post("/v1/completions", body)["choices"][0]["logprobs"]
            return np.array(scores["token_logprobs"][1:])

    assert np.abs(answer(True) - answer(False)).max() < 0.01


def test_the_template_the_stop_tokens_and_the_sampling(file, templates, tmp_path):
    file.keys["tokenizer.chat_template"] = templates["qwen3_5_nothink"]
    file.keys |= {"general.sampling.top_k": 1, "general.sampling.temp": 2.0}
    with Server(file.write(tmp_path / "m.gguf"), tmp_path, "--allow-forced-output") as server:
        assert "warning" not in server.log
        prompt = server.post("/apply-template", {"messages": [user("Hi")]})["prompt"]
        assert prompt.endswith("<think>\n\n</think>\n\n")
        greedy = server.chat("Hi", logprobs=True)
        assert logprobs(server.chat("Hi", logprobs=True, temperature=None)) == logprobs(greedy)
        hot = server.chat("Hi", temperature=None, top_k=0, seed=1)
        assert message_of(hot) == message_of(server.chat("Hi", temperature=2, top_k=0, seed=1))
        assert message_of(hot) != message_of(greedy)
        for stop in ("<|im_end|>", "<|endoftext|>"):  # The file names only the first.
            assert message_of(server.chat("Hi", **force(f"a{stop}b")))["content"] == "a"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.heavy
def test_the_weights_are_held_once(tmp_path):
    file = hybrid_gguf(replace(SMALL, hidden=256, experts=1, active=1, expert_ffn=64))
    file.set(expert_count=512, expert_feed_forward_length=1024)
    for name in file.tensors:
        if "exps" in name:
            shape = (512, 256, 1024) if "down" in name else (512, 1024, 256)
            blocks = np.zeros(gguf.quant_shape_to_byte_shape(shape, Type.Q2_K), "u1")
            tensor(name, blocks, Type.Q2_K)(file)
        elif name.endswith("gate_inp.weight"):
            file.tensors[name] = np.zeros((512, 256), "f4")
    fused(file)
    path = file.write(tmp_path / "model.gguf")
    with Server(path, tmp_path / "cache", "--threads", 2) as server:
        server.chat("Hi")
        size, peak = path.stat().st_size, server.peak_memory()
        print(f"a file of {size / 1e6:.0f} MB peaks at {peak / 1e6:.0f} MB")
        assert size < peak < 1.1 * size
    too_small = run("serve", path, "--port", 0, "--memory-limit", "200M")
    assert "MiB of memory, and the limit is 200.0 MiB" in too_small.stderr
    path.unlink()


def key(name, value):
    return lambda file: file.keys.update({name: value})


def setting(**settings):
    return lambda file: file.set(**settings)


def tensor(name, values, kind=None):
    def change(file):
        file.tensors[name], file.types[name] = values, kind

    return change


def token(index, text):
    return lambda file: file.keys["tokenizer.ggml.tokens"].__setitem__(index, text)


UP = "blk.3.ffn_up_exps.weight"
WRONG_CONTENTS = [
    (tensor(UP, np.zeros((4, 32, 292), "u1"), Type.Q8_K), f"'{UP}': has type Q8_K"),
    (tensor(UP.replace("weight", "scale"), np.ones(4, "f4")), "has type Q4_0 and a '.scale'"),
    (tensor(UP, np.zeros((4, 64, 128), "f4")), "shape [4,64,128], and the model's settings imply"),
    (tensor("output_norm.weight", np.zeros(68, "u1"), Type.Q8_0), "must be F32, F16 or BF16"),
    (tensor("output_norm.weight", np.full(64, np.inf, "f4")), "holds NaN or infinity"),
    (tensor("blk.3.attn_q.bias", np.zeros(512, "f4")), "attn_q.bias': is not part of"),
    (tensor("rope_freqs.weight", np.zeros(32, "f4")), "rope_freqs.weight': is not part of"),
    (lambda file: file.tensors.pop(UP), f"tensor '{UP}' is missing"),
    (lambda file: file.tensors.clear(), "tensor 'token_embd.weight' is missing"),
    (lambda file: setattr(file, "architecture", "clip"), "unsupported architecture 'clip'"),
    (lambda file: file.keys.pop("qwen35moe.block_count"), "'qwen35moe.block_count' is missing"),
    (setting(block_count=2**32 - 1), "block_count' must be a whole number from 1 to 1024"),
    (setting(nextn_predict_layers=4), "nextn_predict_layers' must be a whole number from 0 to 3"),
    (setting(embedding_length="wide"), "embedding_length' must be a whole number"),
    (setting(expert_used_count=5), "cannot use 5 of 4 experts"),
    (setting(ssm__state_size=64), "state_size' is 64, and qwarm only supports 128"),
    (setting(rope__scaling__type="linear"), "unsupported rope scaling 'linear'"),
    (setting(rope__scaling__type="yarn", rope__scaling__factor=0.5), "factor' must be a number"),
    (setting(rope__scaling__factor=4.0), "unsupported rope scaling by 4"),
    (tensor("output.bias", np.zeros(520, "f4")), "output.bias': is not part of"),
    (setting(rope__dimension_count=512), "dimension_count' must be a whole number from 0 to 256"),
    (setting(rope__freq_base=float("nan")), "freq_base' must be a number"),
    (setting(attention__head_count_kv=[0, 2, 0, 1]), "the same number of heads"),
    (setting(attention__head_count_kv=[0, 1]), "the same number of heads"),
    (key("prism.hadamard.version", 1), "Hadamard rotation"),
    (key("tokenizer.ggml.model", "llama"), "unsupported tokenizer 'llama'"),
    (key("tokenizer.ggml.pre", "tekken"), "unsupported pre-tokenizer 'tekken'"),
    (key("tokenizer.ggml.token_type", [1]), "must list all 520 tokens"),
    (key("tokenizer.ggml.merges", ["a b", "no such"]), "merge 0 names a token"),
    (token(7, "東"), "token 7 is not byte-level"),
    (token(455, b"\xff"), "added token 455 is empty or not UTF-8"),
    (key("tokenizer.chat_template", b"\xff"), "the chat template must be UTF-8"),
    (key("general.sampling.top_p", 7.0), "'general.sampling.top_p' must be a number"),
]


def assert_errors(cases):
    for line, cause in zip(outcomes(*cases), cases.values(), strict=True):
        assert line.startswith("error ") and cause in line


def test_wrong_contents_are_named(original, tmp_path):
    cases = {}
    for i, (change, cause) in enumerate(WRONG_CONTENTS):
        file = deepcopy(original)
        change(file)
        tokens = file.keys["tokenizer.ggml.tokens"]
        tokens[:] = [text.encode() if isinstance(text, str) else text for text in tokens]
        cases[file.write(tmp_path / f"{i}.gguf")] = cause
    assert_errors(cases)


def test_scales_that_are_not_finite_are_refused(tmp_path):
    file = hybrid_gguf(replace(SMALL, layers=1, hidden=256, value_heads=2, tied=True))
    name, cases = "blk.0.ffn_up.weight", {}
    for kind, places in SCALES_AT.items():
        size = gguf.GGML_QUANT_SIZES[kind][1]
        for at in places:
            blocks = np.zeros(gguf.quant_shape_to_byte_shape((64, 256), kind), "u1")
            blocks[-1, at + 1 - size] = 0xFC
            tensor(name, blocks, kind)(file)
            cases[file.write(tmp_path / f"{kind.name}-{at}")] = "up_proj.weight' holds NaN"
    assert_errors(cases)


def test_damaged_headers_are_named(file, tmp_path):
    data = file.write(tmp_path / "good").read_bytes()
    entry = data.index(UP.encode()) + len(UP)  # Rank 4, three sizes 24, type 4, offset 8.
    tokens = data.index(b"tokenizer.ggml.tokens") + 21  # Array 4, its type 4, count 8, size 8.

    def put(at, layout, *values):
        return data[:at] + struct.pack(layout, *values) + data[at + struct.calcsize(layout) :]

    nested = b"GGUF" + struct.pack("<IQQQI", 3, 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 5000
    damage = {
        b"": "this is not a GGUF file",
        b"version https://git-lfs": "Git LFS pointer",
        data[:1000]: "cut short inside its header",
        data[:-100]: "the file is cut short: it has",
        nested: "nested too deeply",
        put(4, "<I", 1): "GGUF version 1",
        put(4, ">I", 3): "big-endian",
        put(8, "<Q", 2**63): f"it claims {2**63} tensors",
        put(16, "<Q", 2**40): f"and {2**40} keys",
        put(24, "<Q", 2**64 - 1): "cut short inside its header",
        put(tokens + 4, "<I", 13): "unknown type 13",
        put(tokens + 8, "<Q", 2**61): "cut short inside its header",
        put(entry, "<I", 9): "has 9 dimensions",
        put(entry + 4, "<QQ", 2**32, 2**32): "impossibly large",
        put(entry + 4, "<Q", 48): "not whole blocks of Q4_0",
        put(entry + 28, "<I", 999): "has type number 999",
        put(entry + 32, "<Q", 0): "overlap",
        put(entry + 32, "<Q", 2**64 - 32): "no valid offset",
        data.replace(b"blk.1.ssm_a", b"blk.0.ssm_a"): "is listed twice",
    }
    for i, contents in enumerate(damage):
        (tmp_path / str(i)).write_bytes(contents)
    cases = {tmp_path / str(i): cause for i, cause in enumerate(damage.values())}
    with open(tmp_path / "sparse", "wb") as sparse:
        sparse.write(put(24, "<Q", 2**30))
        sparse.truncate(2**31)
    assert_errors(cases | {tmp_path / "sparse": "the header is larger than 128.0 MiB"})


def test_missing_and_misnamed_parts_are_named(file, tmp_path):
    first = file.write(tmp_path / "m.gguf", tensors_per_part=30)
    alone = shutil.copy(first, tmp_path / "alone.gguf")
    assert_errors({alone: "part 1 of 3, so its name must end in -00001-of-00003.gguf"})
    (tmp_path / "m-00003-of-00003.gguf").replace(tmp_path / "m-00002-of-00003.gguf")
    assert_errors({first: "m-00002-of-00003.gguf: this is part 3 of 3"})
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    done = run("serve", first, "--port", 0)
    assert done.returncode == 1
    assert "m-00002-of-00003.gguf: the file is missing" in done.stderr


def test_mutated_headers_load_or_are_refused(tmp_path):
    model = replace(SMALL_MOE, layers=2, key_heads=1, value_heads=2, experts=2, tied=True)
    file = hybrid_gguf(model).quantize([Type.Q4_0, Type.Q5_1])
    data = file.write(tmp_path / "good").read_bytes()
    reader = gguf.GGUFReader(tmp_path / "good")
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    extremes = [0, 1, 2, 9, 64, 255, 2**16, 2**31, 2**32 - 1, 2**50, 2**63, 2**64 - 1]
    rng = random.Random(1)
    seen = []
    for _ in range(6):
        for i in range(100):
            mutant = bytearray(data)
            for _ in range(rng.randint(1, 2)):
                field = rng.choice(fields)
                part = rng.randrange(min(len(field.parts), 12))
                at = field.offset + sum(earlier.nbytes for earlier in field.parts[:part])
                size = min(field.parts[part].nbytes, 8)
                value = rng.choice([rng.choice(extremes), rng.getrandbits(64), data[at] + 1])
                mutant[at : at + size] = value.to_bytes(8, "little")[:size]
            end = rng.randrange(reader.data_offset) if i % 20 == 0 else None
            (tmp_path / str(i)).write_bytes(mutant[:end])
        seen += outcomes(*(tmp_path / str(i) for i in range(100)))
    errors = [line for line in seen if not line.startswith("digest ")]
    assert all(line.startswith("error ") and str(tmp_path) in line for line in errors)
    assert 300 < len(errors) < len(seen)
