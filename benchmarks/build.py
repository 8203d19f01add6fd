"""A full build of the book with its models cached, and then an unchanged rebuild."""

import re
import shutil
from pathlib import Path

from measure import measure

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    shutil.rmtree(ROOT / "_build" / ".jupyter_cache", ignore_errors=True)
    full, again = measure(ROOT / "scripts" / "build_book.py"), measure(ROOT / "scripts" / "build_book.py")
    for name, seconds in re.findall(r"(\w+)\.ipynb: Executed notebook in ([\d.]+)", full.output):
        print(f"  {name}: {float(seconds):.0f} s")
    print(f"full build: {full.seconds / 60:.1f} min, peak PSS {full.peak_gib:.1f} GiB")
    print(f"unchanged rebuild: {again.seconds:.0f} s, ratio {again.seconds / full.seconds:.3f}")
