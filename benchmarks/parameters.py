"""Change every visible parameter of every chapter, or of those given by number, and print what each chapter says."""

import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))

from playing import CHANGES, play

if __name__ == "__main__":
    for number in map(int, sys.argv[1:] or CHANGES):
        for changes, text in zip(CHANGES[number], play(number), strict=True):
            print(f"chapter {number} ran to its end with {changes}")
            for sentence in re.findall(r"(?m)^(?:With these values|These values).*", text):
                print("   ", sentence, flush=True)
