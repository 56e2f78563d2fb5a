"""Seeded Qwen4 models in each file layout. tests/reference/make_qwen4_golden.py scores them."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from harness.gguf_files import Gguf, cycle_value_heads, gguf_name, hybrid_gguf
from harness.models import (
    Floats,
    Hybrid,
    Packed,
    Tensors,
    fuse_experts,
    golden_ids,
    make_tensors,
    root_config,
    separate_experts,
    write_folder,
    write_safetensors,
)
from harness.mtp import write_split
from harness.quantized import FP8_LEVELS, mlx_name, to_affine
from harness.scores import errors, golden
from harness.server import Json, Server
from harness.vision import write_seeing_model

STREAMS, RANK, WIDTH, END_TOKEN = 4, 64, 96, 7
STEM = "layers.1.ple.ple_embedding."
TABLE = STEM + "ngram_embedding.weight"
PRIMES = [n for n in range(200, 300) if all(n % d for d in range(2, 18))][:16]
# What transformers derives from this config. They have more bits than a double.
MULTIPLIERS = [3740869704855467, 7740157411862013, 15405292176565855]
CONSTANTS = {
    "layer_multipliers": MULTIPLIERS,
    "ngram_heads_vocab_sizes": PRIMES,
    "ngram_heads_offsets": [sum(PRIMES[:i]) for i in range(16)],
}
SHARDS = 16  # More than ten, whose names sort in another order than their numbers.
ROWS = -(-sum(PRIMES) // 128) * 128


@dataclass(frozen=True)
class Qwen4:
    kind: str = "qwen4_exp"
    budget: int = 32
    gate: str = "sigmoid"
    width: int = WIDTH
    base: Hybrid = Hybrid(layers=8, experts=4, active=2, expert_ffn=64, ffn=64, dtype="F32", seed=5)

    @property
    def has_table(self) -> bool:
        return self.kind != "qwen4"


SHORT = Qwen4()
MODELS = {
    "long": Qwen4(budget=2048, base=replace(SHORT.base, layers=4, heads=2, kv_heads=1)),
    "short": SHORT,
    "moe": Qwen4("qwen4_moe", base=replace(SHORT.base, heads=6, text_only=True, seed=6)),
    "dense": Qwen4("qwen4", gate="silu", base=Hybrid(dtype="F32", tied=True, seed=7)),
}
LENGTHS = {"long": 4200, "short": 80, "moe": 80, "dense": 80}
GUESS_LENGTHS = (2, 25)  # Within the budget: qwarm's MTP rows lie one later, and so do its blocks.


def prompt_ids(count: int, seed: int = 0) -> list[int]:
    """The token that cuts n-grams comes alone, and twice in a row."""
    ids = golden_ids(count + seed)[seed:]
    return [END_TOKEN if i in (20, 40, 41) else token for i, token in enumerate(ids)]


def config_of(m: Qwen4, **settings: object) -> dict[str, Any]:
    root = root_config(m.base)
    text = root.get("text_config", root)
    root["model_type"] = m.kind
    text |= {"model_type": f"{m.kind}_text", "output_gate_type": m.gate, "eos_token_id": END_TOKEN}
    text |= {"hc_count": STREAMS, "hc_lowrank": RANK, "indexer_budget": m.budget}
    text |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
    text |= {"indexer_compress_ratio": 4, "full_attention_interval": 4}
    if m.has_table:
        text |= {"ple_layer_ids": [2], "ple_embed_dim": 16 * m.width, "ngram_vocab_size_base": 200}
        text |= {"ngram_size": 3, "heads_per_ngram": 8, "ple_conv_kernel_size": 4}
        text |= {"split_ngram_parts": SHARDS, "make_ngram_vocab_size_divisible_by": 128}
    text |= settings
    return root


def tensors_of(m: Qwen4) -> dict[str, Floats]:
    """Without the prefix, and with the table as one tensor."""
    rng = np.random.RandomState(m.base.seed + 50)
    hidden, wide = m.base.hidden, STREAMS * m.base.hidden

    def normal(*shape: int, scale: float = 0) -> Floats:
        return ((scale or shape[-1] ** -0.5) * rng.standard_normal(shape)).astype("f4")

    def gate(module: str) -> dict[str, Floats]:
        parts = {"hc_norm": normal(wide, scale=0.2), "input_mix_weight_up": normal(wide, RANK) * 2}
        parts["input_mix_weight_down"] = normal(RANK, wide) * 4
        if "mixer" not in module:
            parts["block_inject_weight"] = normal(STREAMS, wide) * 4
        return {f"{module}.{name}.weight": tensor for name, tensor in parts.items()}

    plain = make_tensors(m.base)
    out = {k: v for k, v in plain.items() if "layernorm" not in k and k != "norm.weight"}
    out |= gate("hyper_connection_mixer")
    for i in range(m.base.layers):
        out |= gate(f"layers.{i}.attn_hyper_connection") | gate(f"layers.{i}.mlp_hyper_connection")
        if i % 4 == 3:
            indexer = f"layers.{i}.self_attn.indexer."
            out[indexer + "index_qk_proj.weight"] = normal(640, hidden)
            out |= {f"{indexer}{x}_layernorm.weight": normal(128, scale=0.2) for x in "qk"}
    if m.has_table:
        parts = {f"norm_{x}": normal(wide, scale=0.2) for x in ("key", "query", "conv")}
        parts |= {
            "key_proj": normal(wide, 16 * m.width),
            "value_proj": normal(hidden, 16 * m.width),
        }
        parts["conv1d"] = normal(wide, 1, 4)
        out |= {f"layers.1.ple.{name}.weight": tensor for name, tensor in parts.items()}
        out[TABLE] = normal(ROWS, m.width, scale=1)
    return out


def mtp_tensors(m: Qwen4) -> dict[str, Floats]:
    """The layer is the attention layer of another seed."""
    other = tensors_of(replace(m, base=replace(m.base, seed=m.base.seed + 100)))
    out = {k.replace("layers.3", "mtp.layers.0"): v for k, v in other.items() if "layers.3." in k}
    out |= {f"mtp.{k}": v for k, v in other.items() if "mixer" in k}
    norm = other["layers.0.attn_hyper_connection.hc_norm.weight"]
    out["mtp.pre_fc_norm_embedding.weight"] = norm[-m.base.hidden :]
    out["mtp.pre_fc_norm_hidden.weight"] = norm
    square = other["layers.0.linear_attn.in_proj_z.weight"].reshape(
        -1, m.base.hidden, m.base.hidden
    )
    return out | {"mtp.fc_embedding.weight": square[0], "mtp.fc_hidden.weight": square[1]}


def constants() -> Tensors:
    return {STEM + k: Packed("I64", np.array(v, "<i8")) for k, v in CONSTANTS.items()}


def as_released(tensors: dict[str, Floats]) -> Tensors:
    """Fused experts, and the table in shards."""
    out: Tensors = {k: v for k, v in fuse_experts(tensors).items() if k != TABLE}
    if TABLE in tensors:
        for i, shard in enumerate(np.split(tensors[TABLE], SHARDS)):
            out[f"{STEM}ngram_embedding.shard_{i}.weight"] = shard
        out |= constants()
    return out


def write(
    folder: Path, m: Qwen4, tensors: Tensors | None = None, mtp: bool = False, **settings: object
) -> Path:
    """`settings` go into the text's config."""
    prefix = "model." if m.base.text_only else "model.language_model."
    named: Tensors = {
        k if k == "lm_head.weight" else prefix + k: v
        for k, v in (tensors or as_released(tensors_of(m))).items()
    }
    if mtp:
        named.update(separate_experts(mtp_tensors(m)))
    return write_folder(folder, replace(m.base, shards=3), named, config_of(m, **settings))


def write_seeing(folder: Path) -> Path:
    return write_seeing_model(folder, text=as_released(tensors_of(SHORT)), config=config_of(SHORT))


def write_fp8_table(folder: Path) -> dict[str, Floats]:
    """Returns the values that the file stands for."""
    values, scale = tensors_of(SHORT), np.array([1 / 64], "f4")
    middles = (FP8_LEVELS[1:] + FP8_LEVELS[:-1]) / 2
    codes = np.searchsorted(middles, np.abs(values[TABLE]) / scale)
    tensors = as_released(values)
    for i, shard in enumerate(np.split((codes + 128 * (values[TABLE] < 0)).astype("u1"), SHARDS)):
        tensors[f"{STEM}ngram_embedding.shard_{i}.weight"] = Packed("F8_E4M3", shard)
    write(folder, SHORT, tensors | {f"{STEM}ngram_embedding.weight_scale": scale})
    return values | {TABLE: np.copysign(FP8_LEVELS[codes] * scale, values[TABLE])}


def is_offset_norm(name: str) -> bool:
    return "norm" in name and "linear_attn" not in name


MLX_DIALECTS = ("mlx-vlm", "shifted", "mlx-lm")


def write_mlx(folder: Path, dialect: str) -> dict[str, Floats]:
    """The table has 4 bits in groups of 32, and the gates 8. Returns the values in the file."""
    values = tensors_of(SHORT)
    packed: dict[str, tuple[Any, Floats, Floats]] = {}
    settings: dict[str, Any] = {"group_size": 64, "bits": 8, "mode": "affine"}
    for name in [k for k in values if k == TABLE or "_weight" in k or "index_qk" in k]:
        group, bits = (32, 4) if name == TABLE else (64, 8)
        words, scales, offsets = packed[name] = to_affine(values[name], group, bits)
        stream = np.unpackbits(words.view("u1"), axis=-1, bitorder="little")
        codes = stream.reshape(*scales.shape, group, bits) @ (1 << np.arange(bits))
        exact = codes.astype("f4") * scales[..., None] + offsets[..., None]
        values[name] = exact.reshape(values[name].shape)
    tensors: Tensors = {} if dialect == "mlx-lm" else constants()
    for name in values.keys() - packed.keys():
        shift = np.float32(dialect != "mlx-vlm" and is_offset_norm(name))
        tensors[name] = (
            values[name].swapaxes(1, 2).copy() if "conv1d" in name else values[name] + shift
        )
    table = packed.pop(TABLE)
    ends = np.cumsum(PRIMES if dialect == "mlx-lm" else [ROWS // SHARDS] * SHARDS)
    spelling = {"mlx-vlm": "shards.", "shifted": "shard_", "mlx-lm": ""}[dialect]
    for i, (first, end) in enumerate(zip([0, *ends], ends, strict=False)):
        module = f"{STEM}ngram_embedding.{spelling}{i}"
        packed[f"{module}.weight"] = (table[0][first:end], table[1][first:end], table[2][first:end])
        settings[mlx_name(module)] = {"group_size": 32, "bits": 4}
    for name in [k for k in packed if "block_inject" in k and dialect == "mlx-lm"]:
        down = name.replace("block_inject_weight", "input_mix_weight_down")
        joined = [np.concatenate(p) for p in zip(packed[down], packed.pop(name), strict=True)]
        packed[down] = (joined[0], joined[1], joined[2])
    for name, (words, scales, offsets) in packed.items():
        module = name.removesuffix(".weight")
        tensors |= {name: Packed("U32", words), f"{module}.scales": scales}
        tensors[f"{module}.biases"] = offsets
    prefix = "language_model." if dialect == "mlx-lm" else ""
    named = {mlx_name(k).removeprefix(prefix): v for k, v in sorted(tensors.items())}
    write_folder(folder, SHORT.base, named, config_of(SHORT) | {"quantization": settings})
    return values


GGUF_NAMES = {
    r"(attn|mlp)_hyper_connection\.(?:hc_|input_mix_weight_|block_)(norm|down|up|inject)\w*": (
        r"hc_\1_\2"
    ),
    r"hc_mlp": "hc_ffn",
    r"mtp\.hyper_connection_mixer\.(?:hc_|input_mix_weight_)": "nextn.hc_head_",
    r"hyper_connection_mixer\.(?:hc_|input_mix_weight_)": "output_hc_",
    r"self_attn\.indexer\.(.)_(?:layer)?": r"indexer.\1_",
    r"ple\.(key|value)_proj": r"ple_\1",
    r"layers\.1\.ple\.ple_embedding\.ngram_embedding": "per_layer_token_embd",
    r"ple\.": "ple_",
}


def gguf_name_of(name: str) -> str:
    renamed = name
    for pattern, replacement in GGUF_NAMES.items():
        renamed = re.sub(pattern, replacement, renamed)
    return gguf_name(name) if renamed == name else renamed.replace("layers.", "blk.")


def as_gguf(m: Qwen4) -> Gguf:
    """In F32, with the MTP layer, as llama.cpp's converter writes it before it joins rows."""
    file, layers = hybrid_gguf(m.base), m.base.layers
    file.keys = {k.replace(file.architecture, "qwen4exp"): v for k, v in file.keys.items()}
    file.architecture, file.tensors = "qwen4exp", {}
    file.set(
        block_count=layers + 1, nextn_predict_layers=1, embedding_length_per_layer_input=m.width
    )
    file.set(hyper_connection__count=STREAMS, hyper_connection__low_rank=RANK)
    file.set(attention__indexer__head_count=4, attention__indexer__key_length=128)
    file.set(attention__indexer__top_k=m.budget, ple__layers=[1], ple__eos_token_id=END_TOKEN)
    file.set(attention__compress_ratios=[0, 0, 0, 4] * (layers // 4) + [4])
    file.set(ple__ngram_size=3, ple__heads_per_ngram=8, ple__conv_kernel=4)
    for key, words in zip(
        ("layer_multipliers", "head_vocab_sizes", "head_offsets"), CONSTANTS.values(), strict=True
    ):
        file.set(**{f"ple__{key}": np.array(words, "<u8")})
    mtp = mtp_tensors(m)
    halves = [mtp.pop(f"mtp.fc_{half}.weight") for half in ("embedding", "hidden")]
    mtp["mtp.fc.weight"] = np.concatenate(halves, 1)
    block = {f"layers.{layers}.{k.removeprefix('mtp.layers.0.')}": v for k, v in mtp.items()}
    for name, seeded in (tensors_of(m) | block).items():
        tensor = -np.exp(seeded) if "A_log" in name else seeded.squeeze()
        tensor = cycle_value_heads(m.base, name, tensor + 1 if is_offset_norm(name) else tensor)
        if "index_qk" in name:
            for part, rows in (("q", tensor[:512]), ("k", tensor[512:])):
                file.tensors[gguf_name_of(name.replace("index_qk", part))] = rows
        else:
            file.tensors[gguf_name_of(name)] = tensor
    return file


GGUF_FUSED = ("hc_attn_down_inject", "hc_ffn_down_inject", "attn_qkv_gate", "ssm_beta_alpha")
TABLE_TYPES = (Type.IQ4_NL, Type.Q4_0, Type.Q8_0, Type.BF16)


def errors_of(server: Server, name: str) -> NDArray[np.float64]:
    want = golden("qwen4")[name]
    return errors(server, want, prompt_ids(len(want["best"]) + 1, want["seed"]))


def check_long(server: Server, tolerance: float = 0.02, outlier_share: float = 0.005) -> None:
    """Rounding can break a near tie between blocks or experts, so a few tokens may be off."""
    error = errors_of(server, "long")
    outliers = (~(error < tolerance)).any(0).sum()
    print(f"largest error {error.max():.4f}, mean {error.mean():.5f}, {outliers} outliers")
    assert outliers <= outlier_share * error.shape[1] and error.mean() < tolerance / 10
    want = golden("qwen4")["decoded"]
    body = {"prompt": prompt_ids(LENGTHS["long"]), "temperature": 0, "logprobs": 0}
    body |= {"max_tokens": len(want["ids"]), "presence_penalty": 0}
    got = server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]
    np.testing.assert_allclose(got, want["logprobs"], atol=tolerance, equal_nan=False)


TableParts = dict[str, Packed]  # The whole table's "weight", "scales" and any "biases".
MANIFEST, RECORDS = "ple-store.json", "ple-q4.rows"


def affine_table(m: Qwen4, bits: int, group: int) -> TableParts:
    words, *floats = to_affine(tensors_of(m)[TABLE], group, bits)
    halves = [Packed("BF16", (x.view("<u4") >> 16).astype("<u2")) for x in floats]
    return {"weight": Packed("U32", words), "scales": halves[0], "biases": halves[1]}


def table_shards(parts: TableParts) -> list[Tensors]:
    module = STEM + "ngram_embedding.shards"
    return [
        {f"{module}.{i}.{k}": Packed(p.dtype, p.values[rows]) for k, p in parts.items()}
        for i, rows in enumerate(np.split(np.arange(ROWS), SHARDS))
    ]


def write_with_table(folder: Path, m: Qwen4, table: list[Tensors], **settings: object) -> Path:
    tensors = {k: v for k, v in as_released(tensors_of(m)).items() if "ngram_embedding" not in k}
    for shard in table:
        tensors |= shard
    return write(folder, m, tensors, mtp=False, **settings)


def write_ranges(folder: Path, parts: TableParts) -> Json:
    """Writes the table into two files, and returns their part of a manifest."""
    shards: list[Json] = [
        {"row_start": i * ROWS // SHARDS, "row_count": ROWS // SHARDS} for i in range(SHARDS)
    ]
    for half in range(2):
        path = folder / f"table-{half}.safetensors"
        tensors = {k: v for shard in table_shards(parts)[half::2] for k, v in shard.items()}
        write_safetensors(path, tensors, "F32")
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        for name in tensors:
            index, key = name.split(".")[-2:]
            offset = start + header[name].pop("data_offsets")[0]
            shards[int(index)][key] = header[name] | {"file": path.name, "offset": offset}
    return {"layout": "safetensors_ranges", "shards": shards}


def write_records(folder: Path, parts: TableParts) -> Json:
    rows = np.hstack([part.values.view("u1") for part in parts.values()])
    rows.tofile(folder / RECORDS)
    return {"layout": "interleaved_q4", "data_file": RECORDS, "row_stride": rows.shape[1]}


def write_manifest(folder: Path, m: Qwen4, parts: TableParts, interleaved: bool) -> Json:
    """Writes the table apart from the model, as mlx-vlm does, and returns the manifest."""
    quantization = {
        "bits": parts["weight"].values.shape[1] * 32 // m.width,
        "group_size": m.width // parts["scales"].values.shape[1],
        "mode": "affine" if "biases" in parts else "nvfp4",
    }
    manifest = {"version": 2, "source_root": ".", "row_width": m.width, "row_count": ROWS}
    manifest |= {"quantization": quantization, "cache_rows": 0}
    manifest |= (write_records if interleaved else write_ranges)(folder, parts)
    (folder / MANIFEST).write_text(json.dumps(manifest))
    return manifest


SMALL = Qwen4(width=32, base=replace(SHORT.base, layers=4, hidden=64, heads=2, kv_heads=1))


def write_split_mtp(folder: Path, m: Qwen4, layer: Tensors | None = None) -> Path:
    """Its config is that of a model with a manifest, which the folder does not have."""
    text = config_of(m, ple_storage={"manifest": MANIFEST})["text_config"]
    return write_split(folder, "qwen4_exp_mtp", text, layer or mtp_tensors(m))


def write_with_manifest(folder: Path, interleaved: bool) -> Json:
    write_with_table(folder, SMALL, [], ple_storage={"manifest": MANIFEST, "cache_rows": 0})
    return write_manifest(folder, SMALL, affine_table(SMALL, 4, 32), interleaved)
