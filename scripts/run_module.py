"""Run a tool that the build needs, and show its output only if it fails."""

import subprocess
import sys
from pathlib import Path


def run_module(name: str, *arguments: str, folder: Path | None = None) -> None:
    done = subprocess.run([sys.executable, "-m", name, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stdout}{done.stderr}")
