"""Makes a random model's routing as uneven as a real one's, by scaling the rows of its routers."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
from bench.random_gguf import Shape, deviation_of, random_floats, tensor_offsets, tensors
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

SIMULATED_TOKENS = 2000


def row_scales(experts: int, exponent: float) -> NDArray[np.float64]:
    """A power law, with a root mean square of 1. An exponent of 0 is even routing."""
    scales = np.arange(1.0, experts + 1) ** -exponent
    return scales / float(np.sqrt(np.mean(scales**2)))


def lru_hit_rate(choices: list[list[int]], slots: int) -> float:
    """Of one layer, from each token's experts. The first tenth of the tokens fills the cache."""
    cache: OrderedDict[int, None] = OrderedDict()
    hits = []
    for chosen in choices:
        hits.append(sum(expert in cache for expert in chosen) / len(chosen))
        for expert in chosen:
            cache[expert] = None
            cache.move_to_end(expert)
        while len(cache) > slots:
            cache.popitem(last=False)
    return float(np.mean(hits[len(hits) // 10 :]))


def calibrate(s: Shape, share: float, wanted: float) -> tuple[float, float]:
    """The exponent at which an LRU cache of this share of the experts has the wanted hit rate, and
    its simulated rate. A random router's logits are independent and normal."""
    logits = np.random.default_rng(0).standard_normal((SIMULATED_TOKENS, s.experts))
    low, high = 0.0, 2.0
    for _ in range(9):
        exponent = (low + high) / 2
        scaled = logits * row_scales(s.experts, exponent)
        choices = np.argpartition(-scaled, s.active)[:, : s.active].tolist()
        rate = lru_hit_rate(choices, round(share * s.experts))
        low, high = (exponent, high) if rate < wanted else (low, exponent)
    return exponent, rate


def write_routers(path: Path, s: Shape, types: dict[str, Type], exponent: float) -> None:
    """In place. Each layer favours other experts."""
    offsets = tensor_offsets(path, s, types)
    rng = np.random.default_rng(0)
    with path.open("r+b") as file:
        for name, dims in tensors(s).items():
            if name.endswith("ffn_gate_inp.weight"):
                rows = random_floats(name, dims, types[name], deviation_of(s, name, dims))
                rows *= rng.permutation(row_scales(s.experts, exponent))[:, None]
                file.seek(offsets[name])
                file.write(rows.tobytes())
