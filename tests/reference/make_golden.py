"""Writes tests/data/golden/NAME.json from programs that are too heavy for `make test`.

pip install torch transformers accelerate gguf 'mlx[cpu]' mlx-lm llama-cpp-python
PYTHONPATH=tests python tests/reference/make_golden.py [NAME...]
"""

import json
import sys
import tempfile
from pathlib import Path

from scorers import score, smollm2_ids

from harness.formats import FORMATS, TOKENS
from harness.models import VARIANTS, golden_ids, small_tokenizer, write_hybrid
from harness.server import ROOT, SMOLLM


def score_model(name: str, path: Path) -> dict:
    usable = small_tokenizer().get_vocab_size()
    if name in VARIANTS:
        return score("transformers", write_hybrid(path, VARIANTS[name]), golden_ids(), usable)
    if name in FORMATS:
        program, write = FORMATS[name]
        return score(program, write(path), golden_ids(TOKENS), usable)
    return score("transformers", {"smollm2": SMOLLM}[name], smollm2_ids())


def main() -> None:
    for name in sys.argv[1:] or [*VARIANTS, *FORMATS, "smollm2"]:
        with tempfile.TemporaryDirectory() as folder:
            golden = score_model(name, Path(folder, "model"))
        path = ROOT / "tests" / "data" / "golden" / f"{name}.json"
        path.write_text(json.dumps(golden, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
