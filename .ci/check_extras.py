"""Resolve each combination of extras that the manual prescribes, without installing it."""

import subprocess
import sys

COMBINATIONS = ["gpu", "gpu-cuda12", "gpu,torch", "gpu,jax", "gpu,test,bench"]

for extras in COMBINATIONS:
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "-"]
    subprocess.run(command, input=f".[{extras}]".encode(), stdout=subprocess.DEVNULL, check=True)
    print(f"Resolved .[{extras}]")
