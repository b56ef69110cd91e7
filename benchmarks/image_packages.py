"""Installs what training needs and a PyTorch image lacks, into a folder that the Makefile names.

The wheels of `make gpu-wheels` are used if they are there, for a machine with no network.
"""

import subprocess
import sys
from importlib.util import find_spec

from harness import ROOT, say

NEEDED = ["pydantic", "safetensors", "pyarrow", "pathspec"]
PACKAGES, WHEELS = ROOT / "build" / "gpu-packages", ROOT / ".whl"

if missing := [name for name in NEEDED if not find_spec(name)]:
    say(f"Installing {', '.join(missing)} into {PACKAGES}")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", f"--target={PACKAGES}"]
    offline = ["--no-index", f"--find-links={WHEELS}"] if WHEELS.is_dir() else []
    pins = f"--constraint={ROOT / 'constraints.txt'}"
    subprocess.run([*pip, pins, *offline, *missing], check=True, stdout=sys.stderr)
