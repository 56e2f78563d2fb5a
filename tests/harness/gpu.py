"""Whether there is an NVIDIA GPU to test on."""

import shutil
import subprocess

HAS_GPU = bool(shutil.which("nvidia-smi")) and not subprocess.run(["nvidia-smi"]).returncode
