"""A full build of the book with its models cached, and then an unchanged rebuild. `--jobs 1` runs chapters singly."""

import re
import shutil
import sys
from pathlib import Path

from measure import measure

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    shutil.rmtree(ROOT / "_build" / ".jupyter_cache", ignore_errors=True)
    full, again = (measure(ROOT / "scripts" / "build_book.py", *sys.argv[1:]) for _ in range(2))
    print(*re.findall(r"(?m)^(?:Running \d|\[\d+/).*", full.output), sep="\n")
    print(f"full build: {full.seconds / 60:.1f} min, peak PSS {full.peak_gib:.1f} GiB")
    print(f"unchanged rebuild: {again.seconds:.0f} s, ratio {again.seconds / full.seconds:.3f}")
