"""Seeded pictures, and a seeded model with a vision tower in each file format.
tests/reference/make_vision_golden.py runs the same ones through transformers."""

import base64
import io
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from PIL import Image
from tokenizers import AddedToken, Tokenizer

from harness.models import (
    Floats,
    Hybrid,
    Tensors,
    make_tensors,
    root_config,
    rounded,
    small_tokenizer,
    write_folder,
)
from harness.server import Json, Server

MODEL = Hybrid(shards=2, seed=11)
MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
BLOCKS, WIDTH, HEADS, FFN, TABLE_SIDE = 2, 144, 2, 208, 48
PROCESSOR = {
    "size": {"shortest_edge": 16 * 1024, "longest_edge": 96 * 1024},
    **{"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2},
    **{"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
}
REPLY = "the old man and the sea, in three lines of code"

# The parts of one user message: text, or a picture's width and height.
CASES: dict[str, list[str | tuple[int, int]]] = {
    "as it is": ["What is this? ", (288, 160)],
    "enlarged": [(70, 45), " And this?"],
    "shrunk": [(400, 731), "Read it."],
    "several": ["Compare", (160, 128), (96, 224), " with ", (333, 100), "now."],
}
# Sizes whose resized pixels are compared with torchvision's.
RESIZED = [(70, 45), (400, 731), (333, 100), (80, 240), (112, 300), (1000, 9), (1, 1)]


def picture(width: int, height: int, seed: int = 0, channels: int = 3) -> Image.Image:
    """Coloured blocks with some noise, so that both edges and detail count."""
    rng = np.random.RandomState([width, height, seed])
    blocks = rng.randint(0, 256, (height // 11 + 1, width // 13 + 1, channels))
    values = blocks.repeat(11, 0).repeat(13, 1)[:height, :width]
    return Image.fromarray((values + rng.randint(-20, 21, values.shape)).clip(0, 255).astype("u1"))


def encoded(image: Image.Image, kind: str = "PNG", **settings: Any) -> bytes:
    out = io.BytesIO()
    image.save(out, kind, **settings)
    return out.getvalue()


def data_url(file: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(file).decode()


def image_part(file: bytes) -> Json:
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def case_message(name: str) -> Json:
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else image_part(encoded(picture(*part)))
        for part in CASES[name]
    ]
    return {"role": "user", "content": parts}


def vision_tokenizer() -> Tokenizer:
    tokenizer = small_tokenizer()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in MARKERS])
    return tokenizer


def text_tensors() -> dict[str, Floats]:
    """Queries are largest in the fastest rotary pairs, so that a wrong position shows."""
    tensors = make_tensors(MODEL)
    norm = tensors["layers.3.self_attn.q_norm.weight"]
    norm[:] = 0
    norm[:8] = norm[32:40] = 14
    return tensors


def tower_tensors(
    seed: int = 0, blocks: int = BLOCKS, width: int = WIDTH, ffn: int = FFN
) -> dict[str, Floats]:
    """In Hugging Face's layout, without the prefix. The values fit bfloat16."""
    rng = np.random.RandomState(100 + seed)
    shapes: dict[str, tuple[int, ...]] = {"patch_embed.proj": (width, 3, 2, 16, 16)}
    for i in range(blocks):
        block: dict[str, tuple[int, ...]] = {"norm1": (width,), "norm2": (width,)}
        block |= {"attn.qkv": (3 * width, width), "attn.proj": (width, width)}
        block |= {"mlp.linear_fc1": (ffn, width), "mlp.linear_fc2": (width, ffn)}
        shapes |= {f"blocks.{i}.{name}": shape for name, shape in block.items()}
    shapes |= {"merger.norm": (width,), "merger.linear_fc1": (4 * width, 4 * width)}
    shapes |= {"merger.linear_fc2": (MODEL.hidden, 4 * width)}
    out = {"pos_embed.weight": 0.5 * rng.standard_normal((TABLE_SIDE**2, width))}
    for name, shape in shapes.items():
        noise = rng.standard_normal(shape)
        out[f"{name}.weight"] = 1 + 0.2 * noise if len(shape) == 1 else noise / noise[0].size ** 0.5
        out[f"{name}.bias"] = 0.2 * rng.standard_normal(shape[0])
    return {name: rounded(values.astype("f4"), "BF16") for name, values in out.items()}


def write_seeing_model(
    folder: Path,
    tower: Tensors | None = None,
    prefix: str = "model.visual.",
    template: str = "",
    text: Tensors | None = None,
    config: Json | None = None,
) -> Path:
    """`text` and `config` are those of another language model."""
    tensors: Tensors = {
        name if name.startswith("lm_head") else f"model.language_model.{name}": tensor
        for name, tensor in (text or text_tensors()).items()
    }
    tensors |= {prefix + name: tensor for name, tensor in (tower or tower_tensors()).items()}
    tokenizer = vision_tokenizer()
    keys = ("vision_start_token_id", "vision_end_token_id", "image_token_id")
    config = (config or root_config(MODEL)) | dict(
        zip(keys, map(tokenizer.token_to_id, MARKERS), strict=True)
    )
    config["vision_config"] = {
        **{"depth": BLOCKS, "hidden_size": WIDTH, "num_heads": HEADS, "intermediate_size": FFN},
        **{"out_hidden_size": MODEL.hidden, "num_position_embeddings": TABLE_SIDE**2},
        **{"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2},
    }
    write_folder(folder, MODEL, tensors, config, template or None)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return folder


def write_mmproj(
    path: Path, tensors: dict[str, Floats], heads: int, kind: Type = Type.F16, **more: int
) -> Path:
    """As llama.cpp's converter does. Matrices get `kind` where their width allows it."""
    blocks = sum(name.endswith("norm1.weight") for name in tensors)
    ffn, width = tensors["blocks.0.mlp.linear_fc1.weight"].shape
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("qwen3vl_merger")
    writer.add_vision_use_gelu(True)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    sizes = {"block_count": blocks, "embedding_length": width, "feed_forward_length": ffn}
    sizes |= {"attention.head_count": heads, "image_size": 16 * TABLE_SIDE, "patch_size": 16}
    sizes |= {"spatial_merge_size": 2, "projection_dim": len(tensors["merger.linear_fc2.bias"])}
    for key, size in (sizes | more).items():
        writer.add_uint32(f"clip.vision.{key}", size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, blocks)
    own = {"patch_embed.proj": "v.patch_embd", "merger.norm": "v.post_ln"}
    own |= {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for name, tensor in tensors.items():
        stem, ending = name.rsplit(".", 1)
        renamed = f"{own.get(stem) or names.get_name('visual.' + stem)}.{ending}"
        if tensor.ndim == 5:
            writer.add_tensor(renamed, tensor[:, :, 0].astype("f2"))
            writer.add_tensor(renamed + ".1", tensor[:, :, 1].astype("f2"))
        elif tensor.ndim == 2 and stem != "pos_embed":
            used = Type.F16 if tensor.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
            writer.add_tensor(renamed, gguf.quantize(tensor, used), raw_dtype=used)
        else:
            writer.add_tensor(renamed, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def case_errors(server: Server, name: str, want: Json) -> NDArray[np.float64]:
    """How far the log-probabilities of the forced reply are from those of transformers."""
    settings = {"logprobs": True, "top_logprobs": 1, "qwarm_force": {"text": REPLY}}
    answer = server.chat(
        [case_message(name)], chat_template_kwargs={"enable_thinking": False}, **settings
    )
    assert answer["usage"]["prompt_tokens"] == want["prompt_tokens"]
    tokens = answer["choices"][0]["logprobs"]["content"][: len(want["best"])]
    got = [[t["logprob"] for t in tokens], [t["top_logprobs"][0]["logprob"] for t in tokens]]
    return np.abs(
        np.array(got, np.float64) - np.array([want["logprobs"], want["best"]], np.float64)
    )
