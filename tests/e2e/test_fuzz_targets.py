"""The fuzzers' targets, on their seeds, on seeded changes to those, and on what once broke them."""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from fuzz.seeds import TARGETS, write_seeds
from harness.server import BINARY, PATIENCE, ROOT

NUMBERS = b"0", b"1", b"-1", b"64", b"4294967296", b"18446744073709551615", b"1e30", b"null", b"[]"


def changed(rng, data):
    numbers = list(re.finditer(rb"\d+", data))
    if numbers and rng.random() < 0.5:
        start, end = rng.choice(numbers).span()
        return data[:start] + rng.choice(NUMBERS) + data[end:]
    at = rng.randrange(len(data))
    return data[:at] + rng.randbytes(1) + data[at + rng.choice([1, 1, 1, 0, 9]) :]


@pytest.mark.parametrize("target", TARGETS)
def test_target(target, tmp_path):
    inputs = write_seeds(tmp_path, target)
    rng, seeds = random.Random(1), [path.read_bytes() for path in inputs]
    for number in range(150):
        inputs.append(tmp_path / f"changed {number}")
        inputs[-1].write_bytes(changed(rng, rng.choice(seeds)))
    inputs += sorted(ROOT.glob(f"tests/data/fuzz/{target}-*"))
    env = os.environ | {"QWARM_FUZZ_TARGET": target, "QWARM_FUZZ_FOLDER": str(tmp_path)}
    command = [Path(BINARY).with_name("fuzz"), *inputs]
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, errors="replace", timeout=PATIENCE
    )
    assert done.returncode == 0, (done.stdout.splitlines()[-1], done.stderr[-3000:])
    assert len(done.stdout.splitlines()) == len(inputs)
