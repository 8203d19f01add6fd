"""Which of vLLM's architectures compute what transformers computes, at which TP sizes?

Each cell is `check --tiny --workload single` on a committed config, with one engine kept for them all. A cell that
disagrees is run again with its known causes fixed, and counts as explained only if that leaves rounding noise.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pandas as pd
import torch

from aria_tiny_lab.devices import device_name
from aria_tiny_lab.diagnosis.report import Report, Row
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.incidents.survey import fixes
from aria_tiny_lab.incidents.survey.findings import CONFIGS, KINDS, Finding, architectures, findings_of, single_causes
from aria_tiny_lab.models.checkpoint import Model, resolve
from aria_tiny_lab.models.quiet import quiet_transformers
from aria_tiny_lab.models.tiny import SEED, tiny_checkpoint
from aria_tiny_lab.processes.ranks import reason_of
from aria_tiny_lab.progress import progress
from aria_tiny_lab.runs.loop import is_fallback, judge_workloads, load_reference, record_workloads
from aria_tiny_lab.runs.workloads import MAX_TOKENS
from aria_tiny_lab.verdict import Verdict
from aria_tiny_lab.versions import provenance
from aria_tiny_lab.vllm_engine.engine import LiveVllm, VllmEngine

CANNOT_RUN, UNEXPLAINED = "cannot run", "unexplained"
_COLUMNS = "architecture tp verdict location cause error vllm_class fallback reason undone kind site"


@contextmanager
def _one_thread() -> Iterator[None]:
    """On models this small a thread pool only spins, and takes a core from the ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cannot_run(error: LabError) -> Row:
    return {"verdict": CANNOT_RUN, "reason": reason_of(error), "kind": CANNOT_RUN}


def _check(live: LiveVllm, reference: Model) -> Report:
    return judge_workloads(reference, record_workloads(live, ["single"]))


def _summary(report: Report) -> Row:
    vllm_class, faults = report.provenance["vllm_class"], report.table[report.table["status"] == "fault"]
    return {
        "verdict": str(report.verdict),
        "location": report.location,
        "site": report.site,
        "cause": report.cause,
        "error": faults["error"].iloc[0] if len(faults) else report.table["error"].max(),
        "vllm_class": vllm_class,
        "fallback": is_fallback(vllm_class),
    }


def _with_fixes(live: LiveVllm, reference: Model, known: list[Finding]) -> Row:
    if not known:
        return {"kind": UNEXPLAINED}
    try:
        live.apply(fixes.apply_fixes, names=[finding.undo for finding in known])
        verdict = _check(live, reference).verdict
    except LabError as error:
        return {"undone": CANNOT_RUN, "reason": reason_of(error), "kind": UNEXPLAINED}
    gravest = min((finding.kind for finding in known), key=KINDS.index)
    return {"undone": str(verdict), "kind": gravest if verdict == Verdict.NOISE else UNEXPLAINED}


def _cell(live: LiveVllm, reference: Model, known: list[Finding]) -> Row:
    """One start serves both runs, since the fixes are made on the live model."""
    report = _check(live, reference)
    if report.verdict == Verdict.NOISE:
        return _summary(report) | {"kind": str(report.verdict)}
    return _summary(report) | _with_fixes(live, reference, known)


def _cells(engine: VllmEngine, name: str, tps: Sequence[int], folder: Path) -> Iterator[Row]:
    try:
        checkpoint, _ = tiny_checkpoint(resolve(CONFIGS / name), max(tps), folder)
        config = engine.configure(checkpoint, max(tps), torch.float32, MAX_TOKENS)
        reference = load_reference(config)
    except LabError as error:
        yield from [_cannot_run(error)] * len(tps)
        return
    for tp in tps:
        try:
            with engine.launch(replace(config, tp=tp)) as live:
                cell = _cell(live, reference, findings_of(name))
        except LabError as error:
            cell = _cannot_run(error)
        yield cell


def survey(engine: VllmEngine, names: Sequence[str] | None = None, tps: Sequence[int] = (1, 2, 4)) -> pd.DataFrame:
    """One row for each architecture and TP, in float32. `attrs` holds the provenance and notes.

    `error` is the relative error at the first faulty place, or the largest anywhere if there is none. `undone` is the
    verdict with the known causes fixed. `kind` sums the cell up, and `reason` says why something could not run.
    """
    names = architectures() if names is None else names
    if unknown := [name for name in names if name not in architectures() + single_causes()]:
        raise LabError(f"The survey has no config for {unknown[0]!r}. It has: {', '.join(architectures())}.")
    if not names or not tps or min(tps) < 1:
        raise LabError("The survey needs at least one architecture, and TP sizes of 1 or more.")
    rows: list[Row] = []
    device = engine.device(max(tps))
    engine.host(device, torch.float32)  # it imports vLLM meanwhile
    bar = progress(names, "survey", unit="architecture")
    for name in bar:
        bar.set_description(name)
        with _one_thread(), quiet_transformers(), tempfile.TemporaryDirectory(prefix="aria-lab-") as folder:
            for tp, cell in zip(tps, _cells(engine, name, tps, Path(folder)), strict=True):
                rows.append({"architecture": name, "tp": tp} | cell)

    table = pd.DataFrame(rows, columns=_COLUMNS.split())
    table["fallback"] = table["fallback"].eq(True)
    about = provenance(device_name(device), "tiny stand-ins with random weights", "float32", SEED, engine.kernels)
    table.attrs = {"provenance": about, "notes": engine.notes}
    return table
