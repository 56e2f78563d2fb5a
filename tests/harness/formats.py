"""One seeded model for each kind of file, and the other program that scores it for the tests."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from harness.gguf_files import ALL_TYPES, hybrid_gguf, llama_gguf
from harness.models import MOE, write_hybrid
from harness.quantized import write_fp8, write_mlx

DENSE = replace(MOE, experts=0, tied=True, seed=4)
TOKENS = 150


def fp8_folder(path: Path, experts: int) -> Path:
    write_fp8(path, replace(MOE, experts=experts, text_only=True))
    return path


# Each writes to a new path, and returns what to load.
FORMATS: dict[str, tuple[str, Callable[[Path], Path]]] = {
    "moe": ("transformers", lambda path: write_hybrid(path, replace(MOE, expert_ffn=64, shards=2))),
    "fp8": ("transformers", lambda path: fp8_folder(path, 0)),
    "fp8_moe": ("transformers", lambda path: fp8_folder(path, MOE.experts)),
    "mlx": ("mlx-lm", lambda path: write_mlx(path, replace(DENSE, dtype="F16"))),
    "mlx_moe": ("mlx-lm", lambda path: write_mlx(path, replace(MOE, expert_ffn=128, shards=2))),
    "gguf": ("llama.cpp", lambda path: hybrid_gguf(DENSE).write(path)),
    "gguf_moe": ("llama.cpp", lambda path: hybrid_gguf(replace(MOE, expert_ffn=64)).write(path)),
    "gguf_llama": ("llama.cpp", lambda path: llama_gguf().write(path)),
    "gguf_mixed": ("llama.cpp", lambda path: hybrid_gguf(DENSE).quantize(ALL_TYPES).write(path)),
}
