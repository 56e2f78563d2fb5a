"""Seeded hybrid models in the released file layout. tests/reference runs the same ones through
transformers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

Floats = NDArray[np.float32]

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONTROLS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"),
    *("<tool_response>", "</tool_response>", "<think>", "</think>"),
]


@dataclass(frozen=True)
class Hybrid:
    layers: int = 4
    hidden: int = 128
    heads: int = 4
    kv_heads: int = 2
    key_heads: int = 2
    value_heads: int = 4
    ffn: int = 192
    vocab: int = 520
    tied: bool = False
    text_only: bool = False  # A flat config and the prefix "model.", and no vision tower.
    shards: int = 1
    dtype: str = "BF16"
    seed: int = 1
    experts: int = 0
    active: int = 0
    expert_ffn: int = 0


VARIANTS = {
    "released": Hybrid(shards=3),
    "text_only": Hybrid(6, 192, 3, 1, 1, 3, 64, tied=True, text_only=True, dtype="F16", seed=2),
}


MOE = Hybrid(hidden=256, heads=2, kv_heads=1, ffn=256, experts=6, active=2, expert_ffn=256, seed=3)


class Packed(NamedTuple):
    """A tensor that is stored as it is, under this type of safetensors."""

    dtype: str
    values: NDArray[Any]


Tensors = dict[str, Floats | Packed]


def make_tokenizer(vocab: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def small_tokenizer() -> Tokenizer:
    letters = "Ġetaoinshrdlcu"
    merges = [("Ċ", "Ċ"), *((a, b) for a in letters for b in letters), ("Ġt", "he"), ("Ã", "©")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokenizer = make_tokenizer({piece: i for i, piece in enumerate(pieces)}, merges)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in CONTROLS])
    return tokenizer


def text_config(m: Hybrid) -> dict[str, Any]:
    mixture = {"num_experts": m.experts, "num_experts_per_tok": m.active}
    mixture |= {"moe_intermediate_size": m.expert_ffn, "shared_expert_intermediate_size": m.ffn}
    return {
        "model_type": "qwen3_5_moe_text" if m.experts else "qwen3_5_text",
        "num_hidden_layers": m.layers,
        "hidden_size": m.hidden,
        **(mixture if m.experts else {"intermediate_size": m.ffn}),
        "vocab_size": m.vocab,
        "num_attention_heads": m.heads,
        "num_key_value_heads": m.kv_heads,
        "head_dim": 256,
        "layer_types": [
            "full_attention" if i % 4 == 3 else "linear_attention" for i in range(m.layers)
        ],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": m.key_heads,
        "linear_num_value_heads": m.value_heads,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "tie_word_embeddings": m.tied,
    }


def make_tensors(m: Hybrid) -> dict[str, Floats]:
    """Without the prefix. Sharp attention and slow decay make distant tokens count."""
    rng = np.random.RandomState(m.seed)  # It draws the same in every version of NumPy.

    def normal(*shape: int, mean: float = 0, scale: float = 0) -> Floats:
        values = mean + (scale or shape[-1] ** -0.5) * rng.standard_normal(shape)
        return values.astype("f4")

    values, channels = 128 * m.value_heads, 128 * (2 * m.key_heads + m.value_heads)
    attention = {
        "q_proj": (m.heads * 512, m.hidden),
        "k_proj": (m.kv_heads * 256, m.hidden),
        "v_proj": (m.kv_heads * 256, m.hidden),
        "o_proj": (m.hidden, m.heads * 256),
    }
    delta = {
        "in_proj_qkv": (channels, m.hidden),
        "in_proj_z": (values, m.hidden),
        "in_proj_a": (m.value_heads, m.hidden),
        "in_proj_b": (m.value_heads, m.hidden),
        "conv1d": (channels, 1, 4),
        "out_proj": (m.hidden, values),
    }
    ffn = "mlp.shared_expert" if m.experts else "mlp"
    out = {"embed_tokens.weight": normal(m.vocab, m.hidden, scale=0.2)}
    out["norm.weight"] = normal(m.hidden, scale=0.2)
    if not m.tied:
        out["lm_head.weight"] = normal(m.vocab, m.hidden, scale=0.2)
    for i in range(m.layers):
        layer = {
            "input_layernorm.weight": normal(m.hidden, scale=0.2),
            "post_attention_layernorm.weight": normal(m.hidden, scale=0.2),
            f"{ffn}.gate_proj.weight": normal(m.ffn, m.hidden),
            f"{ffn}.up_proj.weight": normal(m.ffn, m.hidden),
            f"{ffn}.down_proj.weight": normal(m.hidden, m.ffn),
        }
        if m.experts:
            layer["mlp.gate.weight"] = normal(m.experts, m.hidden)
            layer["mlp.shared_expert_gate.weight"] = normal(1, m.hidden)
            layer["mlp.experts.gate_proj.weight"] = normal(m.experts, m.expert_ffn, m.hidden)
            layer["mlp.experts.up_proj.weight"] = normal(m.experts, m.expert_ffn, m.hidden)
            layer["mlp.experts.down_proj.weight"] = normal(m.experts, m.hidden, m.expert_ffn)
        if i % 4 == 3:
            layer |= {f"self_attn.{k}.weight": normal(*v) for k, v in attention.items()}
            layer["self_attn.q_norm.weight"] = normal(256, mean=3, scale=0.2)
            layer["self_attn.k_norm.weight"] = normal(256, scale=0.2)
        else:
            layer |= {f"linear_attn.{k}.weight": normal(*v) for k, v in delta.items()}
            layer["linear_attn.A_log"] = np.linspace(-8, 1, m.value_heads, dtype="f4")
            layer["linear_attn.dt_bias"] = normal(m.value_heads, scale=0.5)
            layer["linear_attn.norm.weight"] = normal(128, mean=1, scale=0.2)
        out |= {f"layers.{i}.{name}": tensor for name, tensor in layer.items()}
    return out


def encode(tensor: Floats, dtype: str) -> bytes:
    if dtype == "BF16":
        return tensor.view("<u2")[..., 1::2].tobytes()
    return tensor.astype("<f2" if dtype == "F16" else "<f4").tobytes()


def rounded(tensor: Floats, dtype: str) -> Floats:
    """What is left of the values after `encode`."""
    if dtype == "BF16":
        return np.asarray(tensor.view("<u4") & 0xFFFF0000).view(np.float32)
    return tensor.astype("<f2" if dtype == "F16" else "<f4").astype("<f4")


def write_safetensors(path: Path, tensors: Tensors, dtype: str) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, given in tensors.items():
        own = "F32" if name.endswith("A_log") else dtype
        own, tensor = given if isinstance(given, Packed) else (own, given)
        raw = encode(tensor, own) if tensor.dtype == "f4" else tensor.tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": own, "shape": tensor.shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def fuse_experts(tensors: dict[str, Floats]) -> dict[str, Floats]:
    out = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name, down in tensors.items():
        if name.endswith("experts.down_proj.weight"):
            halves = [tensors[name.replace("down", half)] for half in ("gate", "up")]
            out[name.removesuffix(".weight")] = down
            out[name.replace("down_proj.weight", "gate_up_proj")] = np.concatenate(halves, 1)
    return out


def separate_experts(tensors: dict[str, Floats]) -> dict[str, Floats]:
    out = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in sorted(tensors.keys() - out.keys()):
        out |= {name.replace("experts.", f"experts.{i}."): e for i, e in enumerate(tensors[name])}
    return out


def root_config(m: Hybrid) -> dict[str, Any]:
    config = text_config(m)
    kind = config["model_type"].removesuffix("_text")
    nested = {"model_type": kind, "text_config": config, "tie_word_embeddings": m.tied}
    return config if m.text_only else nested


def write_hybrid(
    folder: Path,
    m: Hybrid,
    template: str | None = None,
    own: Tensors | None = None,
    **settings: object,
) -> Path:
    """`own` takes the place of the seeded tensors, and `settings` go into config.json."""
    prefix = "model." if m.text_only else "model.language_model."
    bare = own or fuse_experts(make_tensors(m))
    tensors: Tensors = {k if k.startswith("lm_head") else prefix + k: v for k, v in bare.items()}
    if not m.text_only:
        tensors["model.visual.pos_embed.weight"] = np.ones((3, 5), "f4")
    return write_folder(folder, m, tensors, root_config(m) | settings, template)


def write_folder(
    folder: Path, m: Hybrid, tensors: Tensors, config: dict[str, Any], template: str | None = None
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    small_tokenizer().save(str(folder / "tokenizer.json"))
    names = [f"model-{i + 1:05}-of-{m.shards:05}.safetensors" for i in range(m.shards)]
    shard_of = {tensor: names[i % m.shards] for i, tensor in enumerate(tensors)}
    if m.shards > 1:
        index = {"metadata": {}, "weight_map": shard_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in names:
        part = {k: v for k, v in tensors.items() if shard_of[k] == name}
        write_safetensors(folder / (name if m.shards > 1 else "model.safetensors"), part, m.dtype)
    return folder


def golden_ids(count: int = 2300) -> list[int]:
    """The prompt that the hybrids are scored on."""
    return [int(i) for i in np.random.RandomState(3).randint(0, 400, count)]
