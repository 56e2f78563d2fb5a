"""qwarm's MLX back end beside mlx-lm, one after the other, on the same model and the same device.

Run it with a Python that has mlx-lm and the MLX version that qwarm was built with:
build/mlx/venv/bin/python bench/against_mlx_lm.py MODEL

MODEL is a hub name, a folder or random:SHAPE. Both sides decode greedily, quantise a file of floats
to 8 bits, and reach a depth by filling their KV with made-up rows. An inexact restore fails it.
"""

import argparse
import importlib
import json
import math
import os
import random
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BUILD = Path(os.environ.get("QWARM_BINARY", Path(__file__).parents[1] / "build/mlx/qwarm")).parent
WARM_TOKENS = 8
GROUP = 64
# Without Metal, mlx-lm runs DeltaNet token by token, and a whole chunk would take many seconds.
LOOP_PREFILL = 128

Json = dict[str, Any]


def module(name: str) -> Any:
    return importlib.import_module(name)


def run_qwarm(args: argparse.Namespace) -> Iterator[Json]:
    """The model's description, and then a result for each depth."""
    counts = [f"--{name}={getattr(args, name)}" for name in ("depth", "prefill", "decode")]
    command = [BUILD / "bench_mlx", args.model, "--backend=mlx", "--draft=none", *counts]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        yield from map(json.loads, process.stdout)
    if process.returncode:
        raise SystemExit(f"bench_mlx ended with status {process.returncode}")


def random_model(config: Json) -> Any:
    """As qwarm's random:SHAPE has it: 4 bits with experts, and otherwise 8."""
    mx, nn = module("mlx.core"), module("mlx.nn")
    qwen = module("mlx_lm.models.qwen3_5")
    rope = {"type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    config = config | {"linear_key_head_dim": 128, "rope_parameters": rope}
    model = qwen.Model(qwen.ModelArgs("qwen3_5", config))
    bits = 4 if config["num_experts"] else 8
    nn.quantize(model, GROUP, bits)

    def draw(path: str, planned: Any) -> Any:
        """The planned array is never evaluated: as floats, the model would not fit."""
        *outer, last = planned.shape
        if planned.dtype == mx.uint32:
            drawn = mx.random.randint(0, 256, (*outer, 4 * last), mx.uint8).view(mx.uint32)
        elif path.endswith((".scales", ".biases")):
            step = math.sqrt(12 / (last * GROUP)) / 2**bits
            value = step if path.endswith(".scales") else -step * (2**bits - 1) / 2
            drawn = mx.full(planned.shape, value, mx.bfloat16)
        else:
            drawn = planned if path.endswith("A_log") else planned.astype(mx.bfloat16)
        mx.eval(drawn)
        return drawn

    model.update(module("mlx.utils").tree_map_with_path(draw, model.parameters()))
    model.eval()
    return model


def load_peer(name: str, config: Json) -> Any:
    mx, utils = module("mlx.core"), module("mlx_lm.utils")
    if name.startswith("random:"):
        model = random_model(config)
    else:
        model = (utils.load_model(Path(name)) if Path(name).is_dir() else utils.load(name))[0]
        module("mlx.nn").quantize(model, GROUP, 8)  # It skips what is quantised already.
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)
    if mx.metal.is_available():
        mx.set_wired_limit(mx.device_info()["max_recommended_working_set_size"])
    mx.eval(model.parameters())
    mx.clear_cache()
    return model


def cache_at(model: Any, depth: int) -> Any:
    mx = module("mlx.core")
    cache = module("mlx_lm.models.cache").make_prompt_cache(model)
    if depth == 0:
        return cache
    model(mx.array([[0]]), cache=cache)
    for layer in cache:
        if hasattr(layer, "keys"):
            batch, heads, _, dim = layer.keys.shape
            rows = (mx.random.normal((batch, heads, depth, dim), layer.keys.dtype) for _ in "kv")
            layer.state = (*rows, depth)
    mx.eval([layer.state for layer in cache])
    return cache


def time_peer(model: Any, vocab: int, depth: int, prefill: int, decode: int) -> Json:
    """The first round compiles the kernels. mlx-lm decodes a prompt's last token."""
    mx, generate = module("mlx.core"), module("mlx_lm.generate").generate_step
    prompt = mx.array(random.Random(1).choices(range(vocab), k=prefill + 1))
    progress: dict[int, float] = {}

    def note(done: int, total: int) -> None:
        progress[done] = time.perf_counter()

    for steps in (1, WARM_TOKENS + decode + 1):
        settings = {"prompt_cache": cache_at(model, depth), "prompt_progress_callback": note}
        mx.reset_peak_memory()
        tokens = generate(prompt, model, max_tokens=steps + 1, **settings)
        times = [time.perf_counter() for _ in tokens][:steps]  # The last starts no further step.
        mx.synchronize()
    return {
        "depth": depth,
        "prefill": prefill / (progress[prefill] - progress[0]),
        "decode": decode / (times[-1] - times[WARM_TOKENS]),
        "peak_bytes": mx.get_peak_memory(),
    }


def show(name: str, result: Json, ours: Json | None = None) -> None:
    line = (
        f"{name:34} {result['depth']:7} {result['prefill']:9.1f} {result['decode']:8.1f} "
        f"{result['peak_bytes'] / 2**30:8.2f}"
    )
    if ours:
        prefill, decode = (ours[key] / result[key] for key in ("prefill", "decode"))
        line += f"  qwarm: {prefill:.2f}x prefill, {decode:.2f}x decode"
    print(line, flush=True)


def show_qwarm(result: Json) -> None:
    show("qwarm", result)
    print(
        f"  the device idles up to {result['idle_ms']:.2f} ms a token; when no token is the "
        f"likeliest, {result['missed_idle_ms']:.2f} ms at {result['missed_decode']:.1f} tokens/s; "
        f"a restore is {'exact' if result['restore_is_exact'] else 'NOT EXACT'}",
        flush=True,
    )


def compare_with_peer(args: argparse.Namespace, config: Json, results: list[Json]) -> None:
    mx, delta = module("mlx.core"), module("mlx_lm.models.gated_delta")
    model = load_peer(args.model, config)

    def time_all(name: str, prefill: int) -> None:
        for ours in results:
            theirs = time_peer(model, config["vocab_size"], ours["depth"], prefill, args.decode)
            show(name, theirs, ours)

    if mx.metal.is_available():
        time_all("mlx-lm", args.prefill)
        return
    # The fair peer comes first: it gets the kernel that qwarm uses, as it has its own on Metal.
    loop, delta.gated_delta_ops = delta.gated_delta_ops, fused_delta
    time_all("mlx-lm with MLX's DeltaNet kernel", args.prefill)
    delta.gated_delta_ops = loop
    prefill = min(args.prefill, LOOP_PREFILL)
    time_all(f"mlx-lm as it is, {prefill}-token prefill", prefill)


def fused_delta(q: Any, k: Any, v: Any, decay: Any, strength: Any, state: Any, mask: Any) -> Any:
    mx = module("mlx.core")
    gates = (x.astype(mx.float32) for x in (decay, strength))
    return mx.fast.gated_delta_update(q, k, v, *gates, state, mask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=65536, help="besides depth 0")
    parser.add_argument("--prefill", type=int, default=2048)
    parser.add_argument("--decode", type=int, default=64)
    args = parser.parse_args()
    lines = run_qwarm(args)
    about = next(lines)
    print(
        f"{args.model} on MLX's {about['device']}, which has "
        f"{'a' if about['fuses_attention'] else 'no'} fused kernel for its prefill's attention\n"
        f"{'':34} {'depth':>7} {'prefill/s':>9} {'decode/s':>8} {'peak GiB':>8}",
        flush=True,
    )
    results = []
    for result in lines:
        show_qwarm(result)
        results.append(result)
    if args.model.startswith("random:") or not re.search(r":|\.gguf$", args.model, re.IGNORECASE):
        compare_with_peer(args, about["config"], results)
    else:
        print("mlx-lm does not read GGUF files")
    if not all(result["restore_is_exact"] for result in results):
        raise SystemExit("a restore changed the logits")


if __name__ == "__main__":
    main()
