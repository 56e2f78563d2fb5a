"""Prefill and decode on the 0.8B shape at 4 bits, in turns with llama.cpp. Weights are random.

PYTHONPATH=tests build/venv/bin/python bench/against_llama.py LLAMA_CPP_BIN_FOLDER
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

from harness.server import ROOT, Json

LAYERS, HIDDEN, FFN, VOCAB = 24, 1024, 3584, 248320
ROUNDS = 3


def tensor_shapes() -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (VOCAB, HIDDEN), "output_norm": (HIDDEN,)}
    common = {"attn_norm": (HIDDEN,), "post_attention_norm": (HIDDEN,), "ffn_down": (HIDDEN, FFN)}
    common |= {"ffn_gate": (FFN, HIDDEN), "ffn_up": (FFN, HIDDEN)}
    attention = {"attn_q": (4096, HIDDEN), "attn_k": (512, HIDDEN), "attn_v": (512, HIDDEN)}
    attention_rest = {"attn_output": (HIDDEN, 2048), "attn_q_norm": (256,), "attn_k_norm": (256,)}
    delta = {"attn_qkv": (6144, HIDDEN), "attn_gate": (2048, HIDDEN), "ssm_out": (HIDDEN, 2048)}
    delta |= {"ssm_alpha": (16, HIDDEN), "ssm_beta": (16, HIDDEN), "ssm_conv1d": (6144, 4)}
    delta_rest = {"ssm_norm": (128,), "ssm_a": (16,), "ssm_dt.bias": (16,)}
    for i in range(LAYERS):
        mixer = {**attention, **attention_rest} if i % 4 == 3 else {**delta, **delta_rest}
        shapes |= {f"blk.{i}.{name}": shape for name, shape in {**common, **mixer}.items()}
    return shapes


def write_f16(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen35")
    sizes = {
        **{"block_count": LAYERS, "context_length": 262144, "embedding_length": HIDDEN},
        **{"feed_forward_length": FFN, "full_attention_interval": 4, "vocab_size": VOCAB},
        **{"attention.head_count": 8, "attention.head_count_kv": 2, "rope.dimension_count": 64},
        **{"attention.key_length": 256, "attention.value_length": 256, "ssm.conv_kernel": 4},
        **{"ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 16},
        "ssm.inner_size": 2048,
    }
    for key, value in sizes.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_array("qwen35.rope.dimension_sections", [11, 11, 10, 0])
    writer.add_tokenizer_model("none")
    rng = np.random.default_rng(0)
    for name, shape in tensor_shapes().items():
        values = rng.standard_normal(shape, dtype=np.float32) * shape[-1] ** -0.5
        values = (
            values + 1 if "norm" in name else -np.abs(values) if name.endswith("_a") else values
        )
        kind = "f2" if len(shape) == 2 and "conv" not in name else "f4"
        writer.add_tensor(
            name if name.endswith(("_a", "bias")) else name + ".weight", values.astype(kind)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def compare(llama: Path, model: Path, depth: int) -> None:
    speeds: dict[str, list[tuple[float, float]]] = {}
    runs: list[Json] = []
    for _ in range(ROUNDS):
        ours = json.loads(output(ROOT / "build" / "bench_speed", "0.8B", 4, depth))
        runs.append(ours)
        speeds.setdefault(f"qwarm, {ours['kernels']}", []).append((ours["prefill"], ours["decode"]))
        for repack in (1, 0):
            flags = f"-p 512 -n 64 -r 1 -o json -d {depth} -t {ours['threads']} --repack {repack}"
            rows = json.loads(output(llama / "llama-bench", "-m", model, *flags.split()))
            speeds.setdefault(f"llama.cpp, repack {repack}", []).append(
                (rows[0]["avg_ts"], rows[1]["avg_ts"])
            )
    bandwidth = max(run["read_bytes_per_second"] for run in runs)
    print(
        f"depth {depth}: memory reads at {bandwidth / 1e9:.1f} GB/s, which bounds decode at "
        f"{bandwidth / runs[0]['decode_bytes']:.1f} tokens/s"
    )
    for name, pairs in speeds.items():
        prefill, decode = (statistics.median(column) for column in zip(*pairs, strict=True))
        print(f"  {name:22} prefill {prefill:6.1f}  decode {decode:5.1f} tokens/s", flush=True)


def main() -> None:
    llama = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        wide, model = Path(folder, "f16.gguf"), Path(folder, "q4_0.gguf")
        write_f16(wide)
        output(llama / "llama-quantize", wide, model, "Q4_0")
        print(f"llama.cpp's Q4_0 file has {model.stat().st_size / 1e6:.0f} MB")
        for depth in sys.argv[2:] or ["0"]:
            compare(llama, model, int(depth))


if __name__ == "__main__":
    main()
