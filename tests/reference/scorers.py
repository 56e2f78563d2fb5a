"""Logits from other programs, as [token][id]. Each is imported only when it is used."""

from pathlib import Path
from unittest import mock

import numpy as np

from harness.models import small_tokenizer
from harness.server import SMOLLM

TEXT = (
    "A lighthouse keeper writes down the weather every hour, whether or not a ship is near. "
    "On 14 March 1987 the log reads: wind north-west, 35 knots, visibility poor.\n\n"
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    return sum(values) / len(values)\n\nThe capital of Portugal is Lisbon; café, naïve, 東京."
)


def smollm2_ids():
    from transformers import AutoTokenizer

    chat = [
        {"role": "user", "content": "Write a note."},
        {"role": "assistant", "content": TEXT * 4},
    ]
    return AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(chat, return_dict=False)


def transformers_logits(path, ids):
    import torch
    from transformers import AutoModelForCausalLM

    # Without a GPU, transformers turns FP8 into floats as it loads.
    model, info = AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"], info
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def mlx_logits(path, ids):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    mx.disable_compile()
    model, _ = load_model(Path(path))
    model.set_dtype(mx.float32)  # In bf16 its own rounding would hide ours.
    return np.array(model(mx.array([ids]))[0])


def mlx_vlm_logits(path, ids):
    import mlx.core as mx
    from mlx_vlm.utils import load_model

    mx.disable_compile()
    model = load_model(Path(path))
    model.set_dtype(mx.float32)
    return np.array(model.language_model(mx.array([ids])).logits[0])


def convert_to_mlx(original, path, dtype="float32"):
    from mlx_vlm.convert import convert as mlx_convert
    from mlx_vlm.utils import load_config, load_model

    # The seeded tokenizer makes no processor, which the weights do not need.
    parts = (load_model(original), load_config(original), mock.Mock())
    with mock.patch.dict(mlx_convert.__globals__, fetch_from_hub=lambda *_, **__: parts):
        mlx_convert(str(original), str(path), quantize=True, q_bits=4, dtype=dtype)
    small_tokenizer().save(str(path / "tokenizer.json"))
    return path


def llama_logits(path, ids):
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=len(ids), n_batch=len(ids), logits_all=True, verbose=False)
    model.eval(ids)
    return model.scores[: len(ids)].copy()


SCORERS = {"transformers": transformers_logits, "mlx-lm": mlx_logits, "llama.cpp": llama_logits}
SCORERS["mlx-vlm"] = mlx_vlm_logits


def log_softmax(logits):
    shifted = logits.astype("f8") - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def score(program, path, ids, usable=None):
    """Each token's log-probability, and that of the likeliest of the `usable` ids in its place."""
    rows = log_softmax(SCORERS[program](path, ids)[:-1])
    return {
        "ids": ids,
        "logprobs": [round(float(row[i]), 4) for row, i in zip(rows, ids[1:], strict=True)],
        "best": [round(float(row[:usable].max()), 4) for row in rows],
    }
