"""Writes tests/data/golden/vision.json from transformers.

pip install torch torchvision transformers accelerate gguf pillow
PYTHONPATH=tests python tests/reference/make_vision_golden.py
"""

import hashlib
import json
import tempfile
from pathlib import Path

import torch
from transformers import Qwen2VLImageProcessor, Qwen3_5ForConditionalGeneration

from harness.server import ROOT
from harness.vision import (
    CASES,
    PROCESSOR,
    REPLY,
    RESIZED,
    picture,
    vision_tokenizer,
    write_seeing_model,
)

PAD = "<|image_pad|>"


def score_case(model, processor, parts):
    """The log-probability of each token of the reply, and of the likeliest one in its place."""
    tokenizer = vision_tokenizer()
    pixels = processor([picture(*p) for p in parts if not isinstance(p, str)], return_tensors="pt")
    pads = (PAD * (int(grid.prod()) // 4) for grid in pixels["image_grid_thw"])
    text = "".join(
        p if isinstance(p, str) else f"<|vision_start|>{next(pads)}<|vision_end|>" for p in parts
    )
    turn = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    prompt, reply = tokenizer.encode(turn).ids, tokenizer.encode(REPLY).ids
    ids = torch.tensor([prompt + reply])
    kinds = (ids == tokenizer.token_to_id(PAD)).int()
    with torch.no_grad():
        logits = model(ids, mm_token_type_ids=kinds, use_cache=False, **pixels).logits[0]
    rows = logits[len(prompt) - 1 : -1].double().log_softmax(-1)
    return {
        "prompt_tokens": len(prompt),
        "logprobs": [round(float(row[i]), 4) for row, i in zip(rows, reply, strict=True)],
        "best": [round(float(row[: tokenizer.get_vocab_size()].max()), 4) for row in rows],
    }


def resized(processor, size):
    """The width, the height and a hash of the RGB bytes, from the processor's patches."""
    out = processor([picture(*size)], return_tensors="pt", do_normalize=False, do_rescale=False)
    _, rows, cols = map(int, out["image_grid_thw"][0])
    patches = out["pixel_values"].reshape(rows // 2, cols // 2, 2, 2, 3, 2, 16, 16)[..., 0, :, :]
    rgb = patches.permute(0, 2, 5, 1, 3, 6, 4).to(torch.uint8).numpy().tobytes()
    return [16 * cols, 16 * rows, hashlib.sha256(rgb).hexdigest()[:16]]


def main():
    processor = Qwen2VLImageProcessor(**PROCESSOR)
    with tempfile.TemporaryDirectory() as folder:
        model, info = Qwen3_5ForConditionalGeneration.from_pretrained(
            write_seeing_model(Path(folder)), dtype=torch.float32, output_loading_info=True
        )
        assert not info["missing_keys"] and not info["unexpected_keys"], info
        golden = {name: score_case(model, processor, parts) for name, parts in CASES.items()}
    golden["resized"] = [resized(processor, size) for size in RESIZED]
    path = ROOT / "tests" / "data" / "golden" / "vision.json"
    path.write_text(json.dumps(golden, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
