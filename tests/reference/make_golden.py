"""Writes tests/data/golden/*.json from transformers, which is too heavy for `make test`.

pip install torch transformers
PYTHONPATH=tests python tests/reference/make_golden.py
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.models import VARIANTS, golden_ids, small_tokenizer, write_hybrid
from harness.server import ROOT, SMOLLM

TEXT = (
    "A lighthouse keeper writes down the weather every hour, whether or not a ship is near. "
    "On 14 March 1987 the log reads: wind north-west, 35 knots, visibility poor.\n\n"
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    return sum(values) / len(values)\n\nThe capital of Portugal is Lisbon; café, naïve, 東京."
)


def score(model_path: str, ids: list[int], usable: int, name: str) -> None:
    """Each token's log-probability, and that of the likeliest of the `usable` ids in its place."""
    model, info = AutoModelForCausalLM.from_pretrained(
        model_path, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"], info
    with torch.no_grad():
        rows = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    golden = {
        "ids": ids,
        "logprobs": [round(float(row[i]), 4) for row, i in zip(rows, ids[1:], strict=True)],
        "best": [round(float(row[:usable].max()), 4) for row in rows],
    }
    path = ROOT / "tests" / "data" / "golden" / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(golden, separators=(",", ":")) + "\n")


def main() -> None:
    usable = small_tokenizer().get_vocab_size()
    for name, variant in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            score(str(write_hybrid(Path(folder), variant)), golden_ids(), usable, name)
    chat = [
        {"role": "user", "content": "Write a note."},
        {"role": "assistant", "content": TEXT * 4},
    ]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    score(SMOLLM, tokenizer.apply_chat_template(chat, return_dict=False), len(tokenizer), "smollm2")


if __name__ == "__main__":
    main()
