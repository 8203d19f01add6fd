"""Ranks that a launcher started each write their own rows, beside the place of the whole trace."""

import glob
import re
from pathlib import Path

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.tracing.merge import merge_ranks
from aria_tiny_lab.tracing.trace import Trace

_SUFFIX = re.compile(r"\.rank-\d+-of-(\d+)")


def files_of(path: Path, ranks: int) -> list[Path]:
    return [path.with_name(f"{path.name}.rank-{rank}-of-{ranks}") for rank in range(ranks)]


def _merged(path: Path, ranks: int) -> Trace:
    files = files_of(path, ranks)
    if missing := [file.name for file in files if not file.exists()]:
        raise LabError(f"The trace lacks {', '.join(missing)}. Copy every rank's file into {path.parent}.")
    traces = list(map(Trace.load, files))
    if any(trace.requests != traces[0].requests for trace in traces):
        raise LabError(f"The ranks' files of {path} are from different runs. Remove them, and record again.")
    return merge_ranks(traces)


def load(path: Path) -> Trace:
    """The whole trace: from its own file, or from those of its ranks if there are any."""
    for file in sorted(path.parent.glob(f"{glob.escape(path.name)}.rank-*")):
        if match := _SUFFIX.fullmatch(file.name.removeprefix(path.name)):
            return _merged(path, int(match[1]))
    if _SUFFIX.fullmatch(path.suffix):
        raise LabError(f"{path} holds one rank's rows. Name the whole trace: {path.with_suffix('')}.")
    return Trace.load(path)
