"""The seeded models as GGUF files, written with the gguf package."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from tokenizers import Tokenizer

from harness.models import Floats, Hybrid, make_tensors, rounded, small_tokenizer
from harness.quantized import is_offset_norm

# Where a block has its binary16 scale, and its offset or minimum.
SCALES_AT: dict[Type, tuple[int, ...]] = {
    **dict.fromkeys((Type.Q4_0, Type.Q5_0, Type.Q8_0, Type.IQ4_NL, Type.IQ4_XS), (0,)),
    **dict.fromkeys((Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K), (0, 2)),
    **{Type.Q2_K: (80, 82), Type.Q3_K: (108,), Type.Q6_K: (208,)},
}
ALL_TYPES = [*SCALES_AT, Type.F32, Type.F16, Type.BF16]
# The golden scores of a mixed file depend on ALL_TYPES, so these have a list of their own.
LOW_BIT_TYPES = [
    *(Type.IQ1_S, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S),
    *(Type.TQ1_0, Type.TQ2_0, Type.IQ1_M, Type.MXFP4, Type.NVFP4),
]
SCALES_AT |= dict.fromkeys(LOW_BIT_TYPES[:6], (0,)) | {Type.TQ1_0: (52,), Type.TQ2_0: (64,)}

NAMES = {
    **{"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"},
    **{"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"},
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    **{"self_attn.o_proj": "attn_output", "linear_attn.out_proj": "ssm_out"},
    **{"linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate"},
    **{"linear_attn.in_proj_a": "ssm_alpha", "linear_attn.in_proj_b": "ssm_beta"},
    **{"linear_attn.conv1d": "ssm_conv1d", "linear_attn.norm": "ssm_norm"},
    **{"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"},
    **{"mlp.gate": "ffn_gate_inp", "mlp.shared_expert_gate": "ffn_gate_inp_shexp"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    **{"mtp.fc": "nextn.eh_proj", "mtp.norm": "nextn.shared_head_norm"},
    **{"mtp.pre_fc_norm_embedding": "nextn.enorm", "mtp.pre_fc_norm_hidden": "nextn.hnorm"},
}
# Tensors that hold the rows of several, in this order.
FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    **{f"hc_{x}_down_inject": (f"hc_{x}_down", f"hc_{x}_inject") for x in ("attn", "ffn")},
}


def gguf_name(name: str) -> str:
    parts = re.fullmatch(r"(?:layers(\.\d+\.))?(.*?)(\.weight)?", name)
    assert parts
    return ("blk" + parts[1] if parts[1] else "") + NAMES[parts[2]] + (parts[3] or "")


def cycle_value_heads(m: Hybrid, name: str, tensor: Floats) -> Floats:
    if "linear_attn" not in name or "norm" in name:
        return tensor
    axis = 1 if "out_proj" in name else 0
    first = 256 * m.key_heads if "qkv" in name or "conv" in name else 0
    heads = np.arange(first, tensor.shape[axis]).reshape(m.key_heads, -1)
    order = heads.reshape(m.key_heads, m.value_heads // m.key_heads, -1).swapaxes(0, 1)
    return tensor.take(np.concatenate([np.arange(first), order.ravel()]), axis)


def with_small_scales(blocks: NDArray[np.uint8], kind: Type) -> NDArray[np.uint8]:
    """For the types that have no plain binary16 scale."""
    if kind == Type.MXFP4:
        blocks[:, 0] = 120 + blocks[:, 0] % 4
    elif kind == Type.NVFP4:
        blocks[:, :4] %= 24
    else:  # IQ1_M has the top of its scale, with the sign, in its last nibble.
        blocks[:, -1] = blocks[:, -1] & 0x8F | 0x10
    return blocks


def random_blocks(shape: tuple[int, ...], kind: Type, seed: int) -> NDArray[np.uint8]:
    """Random bytes, but for scales that give values without a mean and of the usual size."""
    rng = np.random.RandomState(seed)
    cols, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.randint(0, 256, (int(np.prod(shape)) // cols, size), "u1")
    if kind not in SCALES_AT:
        return with_small_scales(blocks, kind).reshape(*shape[:-1], -1)

    def with_scales(rows: NDArray[np.uint8], *scales: Any) -> NDArray[np.uint8]:
        for at, scale in zip(SCALES_AT[kind], scales, strict=False):
            rows[:, at : at + 2] = np.full(len(rows), scale, "<f2")[:, None].view("u1")
        return rows

    def sample(*scales: float) -> Floats:
        return gguf.dequantize(with_scales(blocks[:200].copy(), *scales), kind).astype("f8")

    offset = 0.0
    if len(SCALES_AT[kind]) == 2:
        offset = round(-float(sample(1, 0).mean() / sample(0, 1).mean()), 2)
    step = float(f"{shape[-1] ** -0.5 / float(sample(1, offset).std()):.2g}")
    steps = step * rng.uniform(0.7, 1.3, len(blocks)) * rng.choice([-1, 1], len(blocks))
    return with_scales(blocks, steps, steps * offset).reshape(*shape[:-1], -1)


class Gguf:
    """A file's keys and tensors, for a test to change before it writes them."""

    def __init__(self, architecture: str, m: Hybrid):
        self.architecture = architecture
        self.keys: dict[str, Any] = {}
        self.tensors: dict[str, NDArray[Any]] = {}
        self.types: dict[str, Type] = {}  # Of the tensors that are bytes.
        self.vocab = m.vocab
        self.set_tokenizer(small_tokenizer(), "qwen35")
        self.set(block_count=m.layers, embedding_length=m.hidden, context_length=262144)
        self.set(attention__head_count=m.heads, attention__head_count_kv=m.kv_heads)
        self.set(attention__layer_norm_rms_epsilon=1e-6, rope__freq_base=1e7)

    def set(self, **settings: object) -> None:
        """The architecture's own keys, with two underscores for a dot."""
        for name, value in settings.items():
            self.keys[f"{self.architecture}.{name.replace('__', '.')}"] = value

    def set_tokenizer(self, tokenizer: Tokenizer, rules: str) -> None:
        added = tokenizer.get_added_tokens_decoder()
        size = tokenizer.get_vocab_size()
        tokens = [tokenizer.id_to_token(i) or f"[PAD{i}]" for i in range(self.vocab)]
        kinds = [1 if i not in added else 3 if "|" in tokens[i] else 4 for i in range(size)]
        merges = json.loads(tokenizer.to_str())["model"]["merges"]
        values = {"model": "gpt2", "pre": rules, "tokens": tokens}
        values["token_type"] = kinds + [5] * (self.vocab - size)  # type: ignore[assignment]
        values["merges"] = [" ".join(merge) for merge in merges]
        self.keys |= {f"tokenizer.ggml.{name}": value for name, value in values.items()}
        self.keys["tokenizer.ggml.eos_token_id"] = tokenizer.token_to_id("<|im_end|>")

    def fuse(self, *fused_names: str) -> None:
        """Makes these tensors of FUSED, in this order, in every layer that has their parts."""
        for fused in fused_names:
            parts = FUSED[fused]
            for last in [name for name in self.tensors if f".{parts[-1]}." in name]:
                names = [last.replace(parts[-1], part) for part in parts]
                joined = np.concatenate([self.tensors.pop(name) for name in names], -2)
                self.tensors[last.replace(parts[-1], fused)] = joined
                if last in self.types:
                    self.types[last.replace(parts[-1], fused)] = self.types[last]

    def add_mtp(self, layers: int, tensors: Mapping[str, Floats]) -> "Gguf":
        """Adds an MTP layer as the block after a model's `layers`."""
        self.set(block_count=layers + 1, nextn_predict_layers=1)
        for name, tensor in tensors.items():
            name = name.replace("mtp.layers.0.", "")
            values = tensor + 1 if "norm" in name else tensor.squeeze()
            self.tensors[gguf_name(f"layers.{layers}.{name}")] = values
        return self

    def quantize(self, kinds: Sequence[Type]) -> "Gguf":
        """The matrices take these types in turn. Blocks are random, and not the seeded values."""
        turns = cycle(kinds)
        for seed, (name, tensor) in enumerate(self.tensors.items()):
            if tensor.ndim > 1 and "conv" not in name and "gate_inp" not in name:
                kind = self.types[name] = next(turns)
                self.tensors[name] = (
                    random_blocks(tensor.shape, kind, seed)
                    if gguf.GGML_QUANT_SIZES[kind][0] > 1
                    else gguf.quantize(tensor, kind)
                )
        return self

    def write(self, path: Path, tensors_per_part: int = 0) -> Path:
        """Returns the first part."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_per_part)
        for key, value in self.keys.items():
            if isinstance(value, np.ndarray):
                kinds = gguf.GGUFValueType
                writer.add_key_value(key, value.tolist(), kinds.ARRAY, kinds.UINT64)
                continue
            unsigned = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
        writer.data_alignment = self.keys.get("general.alignment", 32)
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, np.ascontiguousarray(tensor), raw_dtype=self.types.get(name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def hybrid_gguf(m: Hybrid, reordered: bool = True) -> Gguf:
    """In F32, with the very values of write_hybrid's files."""
    file = Gguf("qwen35moe" if m.experts else "qwen35", m)
    file.set(attention__key_length=256, attention__value_length=256, full_attention_interval=4)
    file.set(rope__dimension_count=64, rope__dimension_sections=[11, 11, 10, 0])
    file.set(ssm__conv_kernel=4, ssm__state_size=128, ssm__group_count=m.key_heads)
    file.set(ssm__time_step_rank=m.value_heads, ssm__inner_size=128 * m.value_heads)
    if m.experts:
        file.set(expert_count=m.experts, expert_used_count=m.active)
        file.set(expert_feed_forward_length=m.expert_ffn, expert_shared_feed_forward_length=m.ffn)
    else:
        file.set(feed_forward_length=m.ffn)
    for name, seeded in make_tensors(m).items():
        tensor = -np.exp(seeded) if "A_log" in name else rounded(seeded, m.dtype).squeeze()
        tensor = tensor + 1 if is_offset_norm(name) else tensor
        file.tensors[gguf_name(name)] = cycle_value_heads(m, name, tensor) if reordered else tensor
    return file


def llama_gguf(vocab: int = 520) -> Gguf:
    m = Hybrid(layers=2, hidden=192, heads=3, kv_heads=1, vocab=vocab)
    file = Gguf("llama", m)
    file.set(feed_forward_length=m.ffn, rope__dimension_count=64, rope__freq_base=1e4)
    rng = np.random.RandomState(4)
    rows: Mapping[str, int] = {"attn_k": 64, "attn_v": 64}
    file.tensors["token_embd.weight"] = rng.normal(0, 0.1, (vocab, m.hidden)).astype("f4")
    file.tensors["output_norm.weight"] = rng.normal(1, 0.2, m.hidden).astype("f4")
    for i in range(m.layers):
        for name in ("attn_norm", "ffn_norm"):
            file.tensors[f"blk.{i}.{name}.weight"] = rng.normal(1, 0.2, m.hidden).astype("f4")
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            shape = (rows.get(name, m.hidden), m.hidden)
            file.tensors[f"blk.{i}.{name}.weight"] = rng.normal(0, 0.1, shape).astype("f4")
    return file
