"""Measure the book's dated results again, all or those named, and save them in aria_tiny_lab/data/dated."""

import datetime
import subprocess
import sys

from aria_tiny_lab.core.versions import version_of
from aria_tiny_lab.course.bench import SUBJECTS, history_rows
from aria_tiny_lab.course.dated import Dated
from aria_tiny_lab.course.llama_cpp import ask_three_ways, find_server
from aria_tiny_lab.vllm_engine import releases


def llama_cpp_replies() -> tuple[str, object]:
    replies = ask_three_ways()
    said = subprocess.run([str(find_server()), "--version"], capture_output=True, text=True).stderr
    version = said.partition("version: ")[2].splitlines()[0]
    return f"SmolLM2 in llama.cpp {version}, in float16 on the CPU", replies


def histories() -> tuple[str, object]:
    rows = []
    for release in map(str, releases.published()):
        rows += history_rows(release, SUBJECTS)
        print(*rows[-len(SUBJECTS) :], sep="\n", flush=True)
    versions = f"torch {version_of('torch')} and transformers {version_of('transformers')}"
    return f"stand-ins in float32 on the CPU, with {versions} under every release", rows


MEASURES = {"llama_cpp_replies": llama_cpp_replies, "histories": histories}

if __name__ == "__main__":
    for name in sys.argv[1:] or MEASURES:
        Dated(datetime.date.today().isoformat(), *MEASURES[name]()).save(name)
