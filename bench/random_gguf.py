"""GGUF files of random weights at Qwen's shapes, written block by block without quantising."""

import itertools
import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

Dims = tuple[int, ...]
Bytes = NDArray[np.uint8]

CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = [f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")]


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    value_heads: int
    ffn: int
    experts: int = 0
    vocab: int = 248320
    kv_heads: int = 2
    tied: bool = True
    stream_rank: int = 0  # Above 0, it is a Qwen4.
    active: int = 8  # Experts for each token.
    table_head_rows: int = 500_009  # A twentieth of Qwen4-35B's.

    def thin(self) -> "Shape":
        """The cheapest model with the same KV and state."""
        if self.stream_rank:  # llama.cpp has no dense one, and ties the table's width to `hidden`.
            return replace(self, hidden=512, heads=self.kv_heads, ffn=256, experts=8, vocab=512)
        return replace(self, hidden=256, heads=self.kv_heads, ffn=256, experts=0, vocab=512)


SHAPES = {
    "0.8B": Shape(24, 1024, 8, 16, 3584),
    "35B-A3B:8": Shape(8, 2048, 16, 32, 512, 256, tied=False),
    "35B-A3B": Shape(40, 2048, 16, 32, 512, 256, tied=False),
    "122B-A10B": Shape(48, 3072, 32, 64, 1024, 256, tied=False),
    "Qwen4-35B-A3B:8": Shape(8, 2048, 16, 32, 512, 256, tied=False, stream_rank=256),
    "Qwen4-35B-A3B": Shape(40, 2048, 16, 32, 512, 256, tied=False, stream_rank=256),
    "Flash-Next": Shape(48, 2560, 24, 48, 640, 512, tied=False, stream_rank=320, active=10),
    "27B": Shape(64, 5120, 24, 48, 17408, kv_heads=4, tied=False),
    "27B:8": Shape(8, 5120, 24, 48, 17408, kv_heads=4, tied=False),
}
STREAMS, TABLE_HEADS = 4, 16
# The deviation of a block's values under a scale of 1.
SPREADS = {Type.Q4_0: 4.6, Type.Q4_K: 168, Type.Q5_K: 337, Type.Q6_K: 1367, Type.Q8_0: 74}
SPREADS |= {Type.Q5_0: 9.2, Type.IQ4_NL: 68, Type.IQ2_S: 52, Type.IQ3_XXS: 140, Type.IQ3_S: 140}
SPREADS |= {Type.Q3_K: 43}
ALIGNMENT, PIECE_BYTES = 32, 8 << 20


def gate_tensors(s: Shape, stem: str) -> dict[str, Dims]:
    wide, rank = STREAMS * s.hidden, s.stream_rank
    return {f"{stem}_norm": (wide,), f"{stem}_down": (rank, wide), f"{stem}_up": (wide, rank)}


def qwen4_layer_tensors(s: Shape, attends: bool) -> dict[str, Dims]:
    found = gate_tensors(s, "hc_attn") | gate_tensors(s, "hc_ffn")
    found |= dict.fromkeys(("hc_attn_inject", "hc_ffn_inject"), (STREAMS, STREAMS * s.hidden))
    if attends:
        found |= {"indexer.q_proj": (512, s.hidden), "indexer.k_proj": (128, s.hidden)}
        found |= {"indexer.q_norm": (128,), "indexer.k_norm": (128,)}
    return found


def qwen4_tensors(s: Shape) -> dict[str, Dims]:
    d, wide = s.hidden, STREAMS * s.hidden
    found = gate_tensors(s, "output_hc")
    found["per_layer_token_embd"] = (TABLE_HEADS * s.table_head_rows, d // TABLE_HEADS)
    found |= {"blk.1.ple_key": (wide, d), "blk.1.ple_value": (d, d), "blk.1.ple_conv1d": (wide, 4)}
    found |= {f"blk.1.ple_norm_{part}": (wide,) for part in ("key", "query", "conv")}
    return {name + ".weight": dims for name, dims in found.items()}


def layer_tensors(s: Shape, attends: bool) -> dict[str, Dims]:
    d, values = s.hidden, 128 * s.value_heads
    found: dict[str, Dims] = {"attn_norm": (d,), "post_attention_norm": (d,)}
    if s.stream_rank:
        found = qwen4_layer_tensors(s, attends)
    if attends:
        kv = (256 * s.kv_heads, d)
        found |= {"attn_q": (512 * s.heads, d), "attn_k": kv, "attn_v": kv}
        found |= {"attn_output": (d, 256 * s.heads), "attn_q_norm": (256,), "attn_k_norm": (256,)}
    else:
        found |= {"attn_qkv": (4096 + values, d), "attn_gate": (values, d), "ssm_out": (d, values)}
        found |= {"ssm_alpha": (s.value_heads, d), "ssm_beta": (s.value_heads, d)}
        found |= {"ssm_conv1d": (4096 + values, 4), "ssm_norm": (128,)}
    ffn: dict[str, Dims] = {"ffn_gate": (s.ffn, d), "ffn_up": (s.ffn, d), "ffn_down": (d, s.ffn)}
    if s.experts:
        found |= {name + "_exps": (s.experts, *dims) for name, dims in ffn.items()}
        found |= {"ffn_gate_inp": (s.experts, d), "ffn_gate_inp_shexp": (d,)}
    found |= {name + ("_shexp" if s.experts else ""): dims for name, dims in ffn.items()}
    found = {name + ".weight": dims for name, dims in found.items()}
    return found if attends else found | dict.fromkeys(("ssm_a", "ssm_dt.bias"), (s.value_heads,))


def tensors(s: Shape) -> dict[str, Dims]:
    found: dict[str, Dims] = {"token_embd.weight": (s.vocab, s.hidden)}
    found |= qwen4_tensors(s) if s.stream_rank else {"output_norm.weight": (s.hidden,)}
    if not s.tied:
        found["output.weight"] = (s.vocab, s.hidden)
    for i in range(s.layers):
        found |= {f"blk.{i}.{name}": dims for name, dims in layer_tensors(s, i % 4 == 3).items()}
    return found


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Every byte, then pairs and triples of them: as many tokens and merges as a real one has."""
    letters = sorted(ByteLevel.alphabet())
    pairs = (a + b for a, b in itertools.product(letters, repeat=2))
    joinable = itertools.product(itertools.chain(letters, pairs), letters)
    merges = list(itertools.islice(joinable, size - len(letters + CONTROLS + MARKERS)))
    plain = letters + [a + b for a, b in merges]
    kinds = [gguf.TokenType.NORMAL] * len(plain) + [gguf.TokenType.CONTROL] * len(CONTROLS)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35")
    writer.add_token_list(plain + CONTROLS + MARKERS)
    writer.add_token_types(kinds + [gguf.TokenType.USER_DEFINED] * len(MARKERS))
    writer.add_token_merges([f"{a} {b}" for a, b in merges])
    writer.add_eos_token_id(len(plain) + CONTROLS.index("<|im_end|>"))


def add_qwen4_keys(writer: gguf.GGUFWriter, s: Shape) -> None:
    sizes = {"hyper_connection.count": STREAMS, "hyper_connection.low_rank": s.stream_rank}
    sizes |= {"attention.indexer.head_count": 4, "attention.indexer.key_length": 128}
    sizes |= {"attention.indexer.top_k": 2048, "ple.eos_token_id": 0, "ple.conv_kernel": 4}
    sizes |= {"ple.ngram_size": 3, "ple.heads_per_ngram": TABLE_HEADS // 2}
    sizes["embedding_length_per_layer_input"] = s.hidden // TABLE_HEADS
    for key, value in sizes.items():
        writer.add_uint32(f"qwen4exp.{key}", value)
    writer.add_array("qwen4exp.attention.compress_ratios", [0, 0, 0, 4] * (s.layers // 4))
    writer.add_array("qwen4exp.ple.layers", [1])
    constants = {
        "layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
        "head_vocab_sizes": [s.table_head_rows] * TABLE_HEADS,
        "head_offsets": [s.table_head_rows * head for head in range(TABLE_HEADS)],
    }
    kinds = gguf.GGUFValueType
    for key, words in constants.items():
        writer.add_key_value(f"qwen4exp.ple.{key}", words, kinds.ARRAY, kinds.UINT64)


def start_file(path: Path, s: Shape, types: dict[str, Type]) -> gguf.GGUFWriter:
    """Writes all but the tensors' data."""
    architecture = "qwen4exp" if s.stream_rank else "qwen35moe" if s.experts else "qwen35"
    writer = gguf.GGUFWriter(path, architecture)
    if s.stream_rank:
        add_qwen4_keys(writer, s)
    sizes = {"block_count": s.layers, "context_length": 262144, "embedding_length": s.hidden}
    sizes |= {"full_attention_interval": 4, "rope.dimension_count": 64, "ssm.conv_kernel": 4}
    sizes |= {"attention.head_count": s.heads, "attention.head_count_kv": s.kv_heads}
    sizes |= {"attention.key_length": 256, "attention.value_length": 256, "ssm.state_size": 128}
    sizes |= {"ssm.group_count": 16, "ssm.time_step_rank": s.value_heads}
    sizes |= {"ssm.inner_size": 128 * s.value_heads}
    if s.experts:
        sizes |= {"expert_count": s.experts, "expert_used_count": s.active}
        sizes |= {"expert_feed_forward_length": s.ffn, "expert_shared_feed_forward_length": s.ffn}
    else:
        sizes["feed_forward_length"] = s.ffn
    for key, value in sizes.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_array(f"{architecture}.rope.dimension_sections", [11, 11, 10, 0])
    add_tokenizer(writer, s.vocab)
    for name, dims in tensors(s).items():
        size = stored_bytes(dims, types[name])
        writer.add_tensor_info(name, dims, np.dtype(np.float32), size, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer


def stored_bytes(dims: Dims, kind: Type) -> int:
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(dims) // block_values * block_bytes


def padded_bytes(dims: Dims, kind: Type) -> int:
    return gguf.GGUFWriter.ggml_pad(stored_bytes(dims, kind), ALIGNMENT)


def write_sparse_file(path: Path, s: Shape, types: dict[str, Type]) -> None:
    """Every tensor is a hole."""
    start_file(path, s, types).close()
    data_bytes = sum(padded_bytes(dims, types[name]) for name, dims in tensors(s).items())
    os.truncate(path, gguf.GGUFWriter.ggml_pad(path.stat().st_size, ALIGNMENT) + data_bytes)


def tensor_offsets(path: Path, s: Shape, types: dict[str, Type]) -> dict[str, int]:
    """Counted back from the file's end: gguf's reader takes many seconds over the vocabulary."""
    sizes = [padded_bytes(dims, types[name]) for name, dims in tensors(s).items()]
    offsets = itertools.accumulate(sizes[:-1], initial=path.stat().st_size - sum(sizes))
    return dict(zip(tensors(s), offsets, strict=True))


def stock_types(llama: Path, s: Shape, mix: str) -> dict[str, Type]:
    """The types that llama-quantize chooses, from a dry run on a sparse file of zeros."""
    types = dict.fromkeys(tensors(s), Type.F32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sparse.gguf"
        write_sparse_file(path, replace(s, vocab=512), types)
        command = [str(llama / "llama-quantize"), "--dry-run", str(path), mix]
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        log = subprocess.run(command, capture_output=True, text=True, env=env, timeout=60).stderr
    chosen = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* MiB \((\w+)\)$", log, re.MULTILINE)
    assert chosen, log
    return types | {name: Type[kind.upper()] for name, kind in chosen}


def halves(values: NDArray[np.float64]) -> Bytes:
    return values.astype(np.float16).view(np.uint8).reshape(-1, 2)


def random_blocks(rng: np.random.Generator, kind: Type, count: int, deviation: float) -> Bytes:
    """Uniform codes under scales of either sign, so that the values have no mean."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    words = rng.bit_generator.random_raw(count * size // 8 + 1)
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    scales = rng.choice(np.array([-1.1, -0.9, 0.9, 1.1]) * deviation / SPREADS[kind], count)
    at = size - 2 if kind in (Type.Q3_K, Type.Q6_K) else 0
    blocks[:, at : at + 2] = halves(scales)
    if kind in (Type.Q4_K, Type.Q5_K):
        # Each span's minimum has the factor of its scale, and lies half the range away.
        blocks[:, 2:4] = halves(scales * (7.5 if kind == Type.Q4_K else 15.5))
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = blocks[:, 12:16] % 16 * 17
    sample = gguf.dequantize(blocks[:512], kind) / deviation
    assert abs(sample.mean()) < 0.1 and 0.8 < sample.std() < 1.2, kind
    return blocks


def random_floats(name: str, dims: Dims, kind: Type, deviation: float) -> NDArray[np.floating]:
    """The name is the seed."""
    rng = np.random.default_rng(list(name.encode()))
    values = rng.standard_normal(dims) * deviation
    if "norm" in name:
        values += 1
    if name.endswith("ssm_a"):
        values = -np.exp(rng.uniform(-6, 0, dims))
    return values.astype({Type.F32: np.float32, Type.F16: np.float16}[kind])


def deviation_of(s: Shape, name: str, dims: Dims) -> float:
    # An embedding that outweighs all the layers' updates keeps tokens apart in every layer, so
    # they spread evenly over the experts.
    is_strong = name == "token_embd.weight" and not s.tied
    return 4 * math.sqrt(s.layers) if is_strong else 1 / math.sqrt(dims[-1])


def fill_file(path: Path, s: Shape, types: dict[str, Type]) -> None:
    """Through a mapping, since writes to one file take turns. Quantised tensors are pieces of a
    pool of blocks from random offsets, but no two tokens share a row of the embedding or head."""
    file = np.asarray(np.memmap(path, np.uint8, "r+"))
    offsets = tensor_offsets(path, s, types)
    pools: dict[tuple[Type, float], Bytes] = {}
    rng = np.random.default_rng(0)

    def pieces() -> Iterator[tuple[str, Dims, int, int]]:
        for name, dims in tensors(s).items():
            kind, deviation = types[name], deviation_of(s, name, dims)
            size, (block_values, block_bytes) = (
                stored_bytes(dims, kind),
                gguf.GGML_QUANT_SIZES[kind],
            )
            step = PIECE_BYTES // block_bytes * block_bytes if block_values > 1 else size
            if block_values > 1 and dims[0] != s.vocab and (kind, deviation) not in pools:
                pool = random_blocks(rng, kind, 2 * step // block_bytes, deviation)
                pools[kind, deviation] = pool
            for at in range(0, size, step):
                yield name, dims, offsets[name] + at, min(step, size - at)

    def fill(piece: tuple[str, Dims, int, int]) -> None:
        name, dims, at, size = piece
        kind, deviation = types[name], deviation_of(s, name, dims)
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        own_rng = np.random.default_rng(at)
        if block_values == 1:
            data = random_floats(name, dims, kind, deviation).view(np.uint8)
        elif dims[0] == s.vocab:
            data = random_blocks(own_rng, kind, size // block_bytes, deviation)
        else:
            pool = pools[kind, deviation]
            data = pool[own_rng.integers(len(pool) // 2) :]
        file[at : at + size] = data.reshape(-1)[:size]

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(fill, pieces()))


def write_file(path: Path, s: Shape, types: dict[str, Type]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    write_sparse_file(partial, s, types)
    if (size := partial.stat().st_size) > shutil.disk_usage(path.parent).free:
        partial.unlink()
        raise OSError(f"{path.parent} has no room for {size / 1e9:.1f} GB")
    fill_file(partial, s, types)
    with partial.open("rb") as file:
        os.fsync(file.fileno())  # Or the write-back would disturb what is timed next.
    return partial.rename(path)


def ensure_file(llama: Path, folder: Path, name: str, s: Shape, mix: str) -> Path:
    """The file of this name and mix of types in the folder, which is written if it is absent."""
    path = folder / f"{name.replace(':', '-')}-{mix}.gguf"
    return path if path.exists() else write_file(path, s, stock_types(llama, s, mix))
