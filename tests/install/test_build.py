"""The build's choices on machines with a GPU, made with stand-ins for NVIDIA's tools."""

import os
import re
import shutil
import subprocess

import pytest

from harness.server import ROOT

CUDA_12_4 = "compute_75 compute_80 compute_86 compute_87 compute_89 compute_90"
CUDA_12_8 = CUDA_12_4 + " compute_100 compute_101 compute_120"


@pytest.mark.parametrize(
    ("gpus", "toolkit", "code"),
    [
        ("120", CUDA_12_4, "compute_80"),
        ("120 90a", CUDA_12_4, "sm_90a compute_80"),
        ("100", CUDA_12_4, "compute_80"),
        ("121", CUDA_12_8, "compute_80"),
        ("120", CUDA_12_8, "sm_120 compute_120"),
        ("90a", CUDA_12_4, "sm_90a compute_90a"),
        ("80;86;120", CUDA_12_4, "sm_80 sm_86 compute_80"),
    ],
    ids=lambda value: value[-11:],
)
def test_a_gpu_that_is_newer_than_the_toolkit_gets_ptx(gpus, toolkit, code, tmp_path):
    (tmp_path / "flags.cmake").write_text(
        f'cmake_minimum_required(VERSION 3.18)\ninclude("{ROOT}/cmake/cuda_archs.cmake")\n'
        f'cuda_gencode_flags(flags "{gpus}" "{toolkit}")\nmessage("${{flags}}")\n'
    )
    done = subprocess.run(["cmake", "-P", tmp_path / "flags.cmake"], capture_output=True, text=True)
    assert re.findall(r"code=([sc]\w+)", done.stderr) == code.split(), done.stderr


def test_install_keeps_cuda_when_sudo_hides_the_gpu(tmp_path):
    def tool(name, script):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def make(*words):
        (tmp_path / "calls").write_text("")
        env = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
        done = subprocess.run(["make", *words], cwd=tmp_path, env=env, capture_output=True)
        assert done.returncode == 0, done.stderr
        return (tmp_path / "calls").read_text(), done.stdout.decode()

    shutil.copy(ROOT / "Makefile", tmp_path)
    tool("scripts/install-packages", "")
    tool("bin/cmake", 'echo "$@" >> calls')
    tool("bin/nvidia-smi", "echo 12.0")
    assert "-DQWARM_CUDA=ON -DQWARM_CUDA_ARCHS=120" in make("install")[0]
    tool("build/qwarm", "")
    (tmp_path / "build" / "CMakeCache.txt").write_text("QWARM_CUDA:BOOL=ON\n")
    tool("bin/nvidia-smi", "exit 127")
    calls, _ = make("install")
    assert "--install" in calls and "QWARM_CUDA" not in calls
    calls, said = make()
    assert "-DQWARM_CUDA=OFF" in calls and "without CUDA" in said
