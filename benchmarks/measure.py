"""Time a command from a cold process, and watch the memory of everything that it starts."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


class Measured(NamedTuple):
    seconds: float
    peak_gib: float  # summed PSS, which counts a shared page once
    output: str


def measure(*command: object, statuses: tuple[int, ...] = (0,)) -> Measured:
    """Runs `python COMMAND...`."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=out, stderr=err)
        while process.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_full_info().pss for each in [root, *root.children(recursive=True)]))
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if process.returncode not in statuses:
            sys.exit(f"{command} exited with {process.returncode}:\n{out.read()[-2000:]}{err.read()[-2000:]}")
        return Measured(seconds, peak / 2**30, out.read())
