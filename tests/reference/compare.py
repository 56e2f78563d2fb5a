"""Scores a text with qwarm and with another program, on the same model files.

It needs the packages of make_golden.py. PROGRAM is transformers, mlx-lm or llama.cpp.
PYTHONPATH=tests python tests/reference/compare.py PROGRAM MODEL [SERVE FLAGS...]
"""

import sys
import tempfile
from bisect import bisect
from pathlib import Path

from scorers import TEXT, score

from harness.scores import errors
from harness.server import Server


def count_tokens(server: Server) -> int:
    """The tokenizer's size. Higher ids are padding, which qwarm never samples."""

    def is_padding(token: int) -> bool:
        return server.request("POST", "/detokenize", {"tokens": [token]})[0] != 200

    return bisect(range(2**22), False, key=is_padding)


def main() -> None:
    program, model, *flags = sys.argv[1:]
    with (
        tempfile.TemporaryDirectory() as cache,
        Server(model, Path(cache), "--quantize", "none", *flags) as server,
    ):
        ids = server.tokens(TEXT)
        error = errors(server, score(program, model, ids, count_tokens(server)))
    print(f"{model}, {len(ids)} tokens: largest {error.max():.4f}, mean {error.mean():.4f}")


if __name__ == "__main__":
    main()
