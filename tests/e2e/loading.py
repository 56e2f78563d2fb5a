"""What qwarm holds after it has loaded a model, through tests/reference/dump_tensors.c."""

import io
import subprocess
from pathlib import Path

import numpy as np

from harness.server import BINARY, PATIENCE

DUMP = Path(BINARY).with_name("dump_tensors")


def output(*models):
    done = subprocess.run([DUMP, *models], capture_output=True, timeout=PATIENCE, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def tensors_of(model):
    """By Hugging Face's names without a prefix, each as [rows][columns]."""
    stream = io.BytesIO(output(model))
    tensors = {}
    while (line := stream.readline().decode()).startswith("tensor "):
        _, name, rows, cols = line.split()
        values = np.frombuffer(stream.read(4 * int(rows) * int(cols)), "<f4")
        tensors[name] = values.reshape(int(rows), int(cols))
    assert line.startswith("digest "), line
    return tensors


def outcomes(*models):
    """For each model, "digest HEX" or "error MESSAGE"."""
    lines = output(*models, "random:none").split(b"\n")[:-2]
    assert len(lines) == len(models)
    return [line.decode(errors="replace") for line in lines]


def digests(*models):
    lines = outcomes(*models)
    assert all(line.startswith("digest ") for line in lines), lines
    return lines


def assert_same(got, want, name):
    """To the bit, but for the sign of zero. NaN fails."""
    assert np.array_equal(got, want.reshape(got.shape)), name
