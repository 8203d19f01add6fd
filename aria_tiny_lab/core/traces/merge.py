"""One trace from the files that an engine's ranks wrote.

Ranks that a launcher started each write their own file, beside the place of the whole trace.
"""

import glob
import math
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.traces.rows import LOGITS, Key
from aria_tiny_lab.core.traces.sites import Join, Site
from aria_tiny_lab.core.traces.trace import Trace

_SUFFIX = re.compile(r"\.rank-\d+-of-(\d+)")


def join_of(site: Site, key: Key) -> Join:
    return site.input_join if key.part.startswith("in") else site.output_join


def _gap(first: Tensor, other: Tensor) -> float:
    """The largest relative distance between their rows. It is infinite if a value is finite in only one."""
    if first.shape != other.shape or not torch.equal(first.isfinite(), other.isfinite()):
        return math.inf
    first, other = (values.double().nan_to_num(0, 0, 0) for values in (first, other))
    sizes = first.flatten(1).norm(dim=1)
    return ((other - first).flatten(1).norm(dim=1) / sizes.clamp_min(sizes.median() + 1e-30)).max().item()


def _merge_stage(traces: Sequence[Trace]) -> Trace:
    """Rank 0's trace with the other ranks' shards, and with how far they are from it in what should be whole."""
    merged, sites = traces[0], {site.label: site for site in traces[0].sites}
    for key, shards in merged.rows.items():
        others = [trace.rows[key][0] for trace in traces[1:] if key in trace.rows]
        if key.label in sites and join_of(sites[key.label], key) != Join.WHOLE:
            shards += others
            continue
        first = shards[0].values
        gaps = [_gap(first, other.values) for other in others if not torch.equal(first, other.values)]
        if key != LOGITS and len(others) < len(traces) - 1:  # only rank 0 keeps the logits
            gaps.append(math.inf)
        if gaps:
            merged.rank_gaps[key] = max(gaps)
    return merged


def merge_ranks(traces: Sequence[Trace]) -> Trace:
    """`traces` are in the order of the ranks. Each pipeline stage has its own layers, and the last has the logits."""
    by_stage = groupby(traces, lambda trace: trace.provenance.get("stage", 0))
    merged, *later = (_merge_stage(list(of_a_stage)) for _, of_a_stage in by_stage)
    for stage in later:
        known = {site.label for site in merged.sites}  # a tied embedding is in the last stage too
        merged.sites += [site for site in stage.sites if site.label not in known]
        merged.rows |= stage.rows
        merged.rank_gaps |= stage.rank_gaps
        merged.uneven += stage.uneven
    merged.provenance |= ran_in(traces) | {"ranks": len(traces)}
    return merged


def ran_in(traces: Iterable[Trace]) -> dict[str, list[str]]:
    """The kernels that were interpreted, and the ops that were stood in for, in any of the traces."""
    names: dict[str, set[str]] = {}
    for trace in traces:
        for kind in trace.provenance.keys() & {"interpreted", "stood_in"}:
            names.setdefault(kind, set()).update(trace.provenance[kind])
    return {kind: sorted(names[kind]) for kind in sorted(names)}


def collect(files: Sequence[Path]) -> Trace:
    """Merge the ranks' files, in the order of the ranks, and remove them."""
    trace = merge_ranks([Trace.load(file) for file in files])
    for file in files:
        file.unlink()
    return trace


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


def load_ranks(path: Path) -> Trace:
    """The whole trace: from its own file, or from those of its ranks if there are any."""
    for file in sorted(path.parent.glob(f"{glob.escape(path.name)}.rank-*")):
        if match := _SUFFIX.fullmatch(file.name.removeprefix(path.name)):
            return _merged(path, int(match[1]))
    if _SUFFIX.fullmatch(path.suffix):
        raise LabError(f"{path} holds one rank's rows. Name the whole trace: {path.with_suffix('')}.")
    return Trace.load(path)
