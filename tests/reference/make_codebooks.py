"""Writes src/model/codebooks.inc from the grids of the gguf package.

python tests/reference/make_codebooks.py
"""

from pathlib import Path

import numpy as np
from gguf import quants

HEAD = """\
/* The codebooks of GGUF's IQ types, as entries of codebook.h. The values are part of the format,
 * which llama.cpp defines. tests/reference/make_codebooks.py took them from the gguf package. */
"""
SHIFTS = np.array([0, 8, 4, 12, 2, 10, 6, 14])  # Of each column's field in an entry.


def main() -> None:
    text = HEAD
    for name in ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"):
        kind = getattr(quants, name)
        kind.init_grid()
        fields = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape))
        entries = [f"0x{entry:04x}," for entry in (fields << SHIFTS[: fields.shape[1]]).sum(1)]
        text += f"\n/* {name} */\n"
        text += "".join(" ".join(entries[i : i + 12]) + "\n" for i in range(0, len(entries), 12))
    (Path(__file__).parents[2] / "src" / "model" / "codebooks.inc").write_text(text)


if __name__ == "__main__":
    main()
