"""seeds.py FOLDER writes FOLDER/TARGET/seeds for each target, and the models that some need."""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf

from agent import call_text
from harness.gguf_files import ALL_TYPES, hybrid_gguf, llama_gguf
from harness.models import Hybrid, root_config, write_hybrid
from harness.quantized import write_fp8, write_mlx
from harness.qwen4 import write_with_manifest
from harness.server import ROOT
from random_schemas import jumble

SMALL = Hybrid(4, 64, 1, 1, 1, 2, 64, experts=2, active=1, expert_ffn=64)
WIDE = Hybrid(1, 256, 1, 1, 1, 2, 256)
ROUTES = ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions"]
ROUTES += ["/v1/messages/count_tokens", "/tokenize", "/detokenize", "/apply-template"]
ROUTES += ["/api/chat", "/api/generate", "/infill", "/completion"]
CASES = [json.loads(line) for line in (ROOT / "tests/data/cases.jsonl").read_text().splitlines()]


def safetensors(model: Path) -> Iterator[bytes]:
    for write in (write_mlx, write_fp8, write_hybrid):
        write(model, SMALL)
        data = (model / "model.safetensors").read_bytes()
        yield data[8 : 8 + int.from_bytes(data[:8], "little")]


def gguf_headers(model: Path) -> Iterator[bytes]:
    model.mkdir(parents=True, exist_ok=True)
    for file in (hybrid_gguf(SMALL), hybrid_gguf(WIDE).quantize(ALL_TYPES), llama_gguf()):
        path = file.write(model / "model.gguf")
        yield path.read_bytes()[: gguf.GGUFReader(path).data_offset]


def config(model: Path) -> Iterator[bytes]:
    write_hybrid(model, SMALL)
    more = {
        "temperature": 0.5,
        "top_k": 3,
        "chat_template": "<think> <tool_call> preserve_thinking",
    }
    yield json.dumps(root_config(SMALL) | more).encode()
    yield json.dumps(root_config(SMALL)["text_config"]).encode()


def manifest(model: Path) -> Iterator[bytes]:
    for interleaved in (False, True):
        yield json.dumps(write_with_manifest(model, interleaved)).encode()


def tokenizer(model: Path) -> Iterator[bytes]:
    described = json.loads((write_hybrid(model, SMALL) / "tokenizer.json").read_text())
    yield json.dumps(described, ensure_ascii=False, separators=(",", ":")).encode()


def checkpoint(_: Path) -> Iterator[bytes]:
    """The input lists changes to a checkpoint, and this one makes none."""
    yield from (bytes(1600), bytes(1601))


def request(_: Path) -> Iterator[bytes]:
    bodies = [
        (case["path"], case["body"])
        for case in CASES
        if case.get("path") in ROUTES and "body" in case
    ]
    call = {"id": "a", "function": {"name": "read", "arguments": '{"path": 1}'}}
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    history += [{"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "x"}]}]
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    chat = {
        "messages": history,
        "tools": [{"type": "function", "function": {"name": "read", "parameters": schema}}],
    }
    chat |= {"qwarm_force": {"text": call_text(path="a"), "reasoning": "b"}, "stream": True}
    items = [{"type": "function_call", "call_id": "a", "name": "read", "arguments": "{}"}]
    items += [
        {"type": "function_call_output", "call_id": "a", "output": "x"},
        {"type": "reasoning"},
    ]
    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "read"}]}]
    bodies += [(ROUTES[0], chat), (ROUTES[7], chat), (ROUTES[4], {"messages": history[:1]})]
    bodies += [(ROUTES[2], {"input": history[:1] + items, "tools": tools, "stream": True})]
    bodies += [
        (ROUTES[2], {"input": "a", "text": {"format": {"type": "json_schema", "schema": schema}}})
    ]
    bodies += [(ROUTES[3], {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 2, "stop": ["a"]})]
    bodies += [
        (ROUTES[5], {"content": "é", "with_pieces": True}),
        (ROUTES[6], {"tokens": [1, 300]}),
    ]
    options = {"options": {"num_predict": 4, "stop": ["a"]}, "top_logprobs": 1}
    files = [{"filename": "a.c", "text": "b"}]
    infill = {"input_prefix": "a\n", "prompt": "b", "input_suffix": "c", "input_extra": files}
    bodies += [
        ("/api/chat", chat | options),
        ("/api/generate", {"prompt": "a", "system": "b", "format": "json", **options}),
        ("/api/generate", {"prompt": "a", "context": [1, 97, 1702], "images": ["AA=="]}),
        ("/api/generate", {"prompt": "a", "suffix": "b", "stream": False}),
        ("/infill", infill | {"n_indent": 2, "response_fields": ["timings/prompt_n"]}),
        ("/completion", {"prompt": "<|fim_prefix|><|fim_suffix|><|fim_middle|>", "stream": True}),
    ]
    for path, body in bodies:
        yield bytes([ROUTES.index(path)]) + json.dumps(body).encode()


def reply(_: Path) -> Iterator[bytes]:
    long = call_text(path="é" * 200, limit=3, whole="True")
    yield f"Text.\n\n{long}\n{call_text('other')}".encode()
    yield (call_text(list='[1, {"a": null}]', any='{"b": 1e3}') + " STOP more").encode()
    yield b'<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'


def schema(_: Path) -> Iterator[bytes]:
    for seed in range(40):
        yield json.dumps(jumble(random.Random(seed))).encode()


TARGETS = {
    f.__name__: f
    for f in (safetensors, config, manifest, tokenizer, checkpoint, request, reply, schema)
}
TARGETS["gguf"] = gguf_headers


def write_seeds(folder: Path, target: str) -> list[Path]:
    (folder / target / "seeds").mkdir(parents=True, exist_ok=True)
    paths = []
    for number, seed in enumerate(TARGETS[target](folder / target / "model")):
        paths.append(folder / target / "seeds" / str(number))
        paths[-1].write_bytes(seed)
    return paths


if __name__ == "__main__":
    for name in TARGETS:
        write_seeds(Path(sys.argv[1]), name)
