"""One seeded model for each kind of file, and the other program that scores it for the tests."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.gguf_files import ALL_TYPES, hybrid_gguf, llama_gguf
from harness.models import MOE, text_config, write_hybrid
from harness.quantized import write_fp8, write_mlx

DENSE = replace(MOE, experts=0, tied=True, seed=4)
TOKENS = 150


def fp8_folder(path: Path, experts: int) -> Path:
    write_fp8(path, replace(MOE, experts=experts, text_only=True))
    return path


# A short trained context puts YaRN's ramp among the pairs that turn within TOKENS.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TUNED_YARN = YARN | {"beta_fast": 4, "beta_slow": 0.5, "attention_factor": 1.3, "truncate": False}


def rope_folder(path: Path, rope: dict[str, object]) -> Path:
    config = text_config(DENSE)
    config["max_position_embeddings"] = 64
    config["rope_parameters"] |= rope
    return write_hybrid(path, DENSE, text_config=config)


# Each writes to a new path, and returns what to load.
FORMATS: dict[str, tuple[str, Callable[[Path], Path]]] = {
    "moe": ("transformers", lambda path: write_hybrid(path, replace(MOE, expert_ffn=64, shards=2))),
    "fp8": ("transformers", lambda path: fp8_folder(path, 0)),
    "fp8_moe": ("transformers", lambda path: fp8_folder(path, MOE.experts)),
    "yarn": ("transformers", lambda path: rope_folder(path, YARN)),
    "tuned_yarn": ("transformers", lambda path: rope_folder(path, TUNED_YARN)),
    "mlx": ("mlx-lm", lambda path: write_mlx(path, replace(DENSE, dtype="F16"))),
    "mlx_moe": ("mlx-lm", lambda path: write_mlx(path, replace(MOE, expert_ffn=128, shards=2))),
    "gguf": ("llama.cpp", lambda path: hybrid_gguf(DENSE).write(path)),
    "gguf_moe": ("llama.cpp", lambda path: hybrid_gguf(replace(MOE, expert_ffn=64)).write(path)),
    "gguf_llama": ("llama.cpp", lambda path: llama_gguf().write(path)),
    "gguf_mixed": ("llama.cpp", lambda path: hybrid_gguf(DENSE).quantize(ALL_TYPES).write(path)),
}
