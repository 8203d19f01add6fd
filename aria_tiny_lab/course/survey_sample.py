"""A survey of some stored configs at several TP sizes, as a table and as a matrix."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.core.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, literal, new_figure
from aria_tiny_lab.tool.check.bisect import CANNOT_RUN
from aria_tiny_lab.tool.check.scope import is_fallback
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.report import Row
from aria_tiny_lab.tool.survey.architectures import Architecture, stored_types
from aria_tiny_lab.tool.survey.findings import KINDS, cited_in, single_causes
from aria_tiny_lab.tool.survey.survey import Outcome, check_architecture, survey_provenance
from aria_tiny_lab.vllm_engine.engine import VllmEngine

UNEXPLAINED = "unexplained"
_COLUMNS = "architecture tp verdict location cause error vllm_class fallback reason undone kind site"
_MARKS = {  # each kind has a shape of its own, so colour is never needed
    "rounding noise": ("o", BLUE, 4),
    "upstream bug": ("X", RED, 10),
    "ignored option": ("s", ORANGE, 7),
    "deliberate difference": ("D", GREEN, 7),
    "cannot tell": ("^", PURPLE, 8),
    UNEXPLAINED: ("$?$", "black", 10),
    CANNOT_RUN: ("_", GREY, 9),
}


@contextmanager
def _one_thread() -> Iterator[None]:
    """On models this small a thread pool only spins, and takes a core from the ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _verdict_of(outcome: Outcome) -> str:
    return str(outcome.report.verdict) if outcome.report else CANNOT_RUN


def _kind(name: str, outcome: Outcome) -> str:
    """A disagreement is named for a known cause only if the control gives rounding noise."""
    if _verdict_of(outcome) in (Verdict.NOISE, CANNOT_RUN):
        return _verdict_of(outcome)
    kinds = [cause.kind for cause in cited_in(name)]
    is_explained = outcome.control and _verdict_of(outcome.control) == Verdict.NOISE
    return next((kind for kind in KINDS if kind in kinds and is_explained), UNEXPLAINED)


def _cell(name: str, outcome: Outcome) -> Row:
    report, control = outcome.report, outcome.control
    cell: Row = {"verdict": _verdict_of(outcome), "kind": _kind(name, outcome), "reason": (control or outcome).reason}
    if report is None:
        return cell
    faults = [row["error"] for row in report.rows if row["status"] == "fault"]
    return cell | {
        "location": report.location,
        "site": report.site,
        "cause": report.cause,
        "error": faults[0] if faults else report.table["error"].max(),
        "vllm_class": report.provenance["vllm_class"],
        "fallback": is_fallback(report.provenance["vllm_class"]),
        "undone": control and _verdict_of(control),
    }


def survey(engine: VllmEngine, names: Sequence[str] | None = None, tps: Sequence[int] = (1, 2, 4)) -> pd.DataFrame:
    """One row for each architecture and TP, on one short request in float32. `attrs` holds the provenance and notes.

    `error` is the relative error at the first faulty place, or the largest anywhere if there is none. `undone` is the
    verdict with the known causes fixed. `kind` sums the cell up, and `reason` says why something could not run.
    """
    names = stored_types() if names is None else names
    if unknown := [name for name in names if name not in stored_types() + single_causes()]:
        raise LabError(f"The survey has no config for {unknown[0]!r}. It has: {', '.join(stored_types())}.")
    if not names or not tps or min(tps) < 1:
        raise LabError("The survey needs at least one architecture, and TP sizes of 1 or more.")
    settings = Settings("", max(tps), dtype="float32", tiny=True, workloads=["single"], kernels=engine.kernel_kind)
    rows: list[Row] = []
    bar = progress(names, "survey", unit="architecture")
    for name in bar:
        bar.set_description(name)
        with _one_thread():
            outcomes = check_architecture(engine, settings, Architecture(name), tps)
        rows += [{"architecture": name, "tp": tp} | _cell(name, each) for tp, each in zip(tps, outcomes, strict=True)]
    table = pd.DataFrame(rows, columns=_COLUMNS.split())
    table["fallback"] = table["fallback"].eq(True)
    table.attrs = {
        "provenance": survey_provenance(engine, settings) | {"kernels": engine.kernels},
        "notes": engine.notes,
    }
    return table


def _style(kind: str) -> dict:
    marker, colour, size = _MARKS[kind]
    return {"marker": marker, "color": colour, "markersize": size, "linestyle": ""}


def matrix(table: pd.DataFrame) -> Figure:
    """`table` comes from `survey`. A star marks what ran in vLLM's Transformers backend."""
    kinds = table.pivot(index="architecture", columns="tp", values="kind")
    starred = set(table.loc[table["fallback"], "architecture"])
    half = math.ceil(len(kinds) / 2)
    figure, axes = new_figure(2, 1.4 + 0.22 * half)
    for ax, part in zip(axes, (kinds.iloc[:half], kinds.iloc[half:]), strict=True):
        for y, row in enumerate(part.itertuples(index=False)):
            for x, kind in enumerate(row):
                ax.plot(x, y, **_style(kind))
        ax.set_yticks(range(len(part)), [literal(name) + "*" * (name in starred) for name in part.index])
        ax.set_xticks(range(len(part.columns)), part.columns)
        ax.set(xlim=(-0.5, len(part.columns) - 0.5), ylim=(half - 0.5, -0.5))
        ax.set_title("TP size", fontsize=10)
        ax.tick_params(length=0, labeltop=True, labelbottom=False)
        ax.spines[:].set_visible(False)
        ax.grid(False, axis="x")
    shown = [Line2D([], [], label=kind, **_style(kind)) for kind in _MARKS if kind in set(table["kind"])]
    figure.legend(handles=shown, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("vLLM against transformers, on tiny stand-ins (measured)", fontsize=10)
    return figure
