"""Which of vLLM's architectures compute what transformers computes, at which TP sizes?

Each cell is `check --tiny` on a committed config, with one engine kept for them all. A cell that disagrees is run
again with its known causes undone, and counts as explained only if that leaves rounding noise. One cause can hide
another, so an architecture with several has a further config for each, in a folder named for its mend.
"""

import re
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from aria_tiny_lab.diagnosis.check import TOKENS, is_fallback, load_reference, sample_trace
from aria_tiny_lab.diagnosis.diagnose import diagnose
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.engines.vllm import VllmEngine
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.experiments import survey_mends
from aria_tiny_lab.files import DATA
from aria_tiny_lab.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.models.quiet import quiet_transformers
from aria_tiny_lab.models.shrink import tiny_checkpoint
from aria_tiny_lab.progress import progress
from aria_tiny_lab.provenance import device_name, provenance
from aria_tiny_lab.verdict import Verdict

CONFIGS = DATA / "survey"
CONTROL, CANNOT_RUN, UNEXPLAINED = "aria", "cannot run", "unexplained"
KINDS = ("upstream bug", "deliberate difference", "cannot tell", "ignored option")  # a cell takes the first it has
_COLUMNS = "architecture tp verdict location cause error vllm_class fallback reason undone kind"


@dataclass(frozen=True)
class Finding:
    """A cause, followed to its source. findings.toml describes the fields."""

    title: str
    kind: str
    undo: str
    code: str
    story: str
    published: str
    places: dict[str, tuple[str, int, str]]

    def config(self, architecture: str) -> str:
        """The name of the config in which this is the only cause."""
        return f"{architecture}/{self.undo}" if len(findings_of(architecture)) > 1 else architecture

    def source_line(self, architecture: str) -> str:
        """The cited line as the installed vLLM has it, read without importing vLLM. Empty if there is none."""
        file, line, _ = self.places[architecture]
        path = Path(str(metadata.distribution("vllm").locate_file(f"vllm/model_executor/{file}")))
        return "".join(path.read_text("utf-8").splitlines()[line - 1 : line]).strip() if path.exists() else ""


_KNOWN = tomllib.loads((CONFIGS / "findings.toml").read_text("utf-8"))
NAMES: dict[str, str] = tomllib.loads((CONFIGS / "names.toml").read_text("utf-8"))
NEWEST: str = _KNOWN["newest"]
FINDINGS = [Finding(**fields) for fields in _KNOWN["finding"]]


def architectures() -> list[str]:
    return sorted(path.parent.name for path in CONFIGS.glob("*/config.json"))


def single_causes() -> list[str]:
    """The further configs, such as "olmoe/clip_qkv"."""
    return sorted(path.parent.relative_to(CONFIGS).as_posix() for path in CONFIGS.glob("*/*/config.json"))


def findings_of(name: str) -> list[Finding]:
    architecture, _, only = name.partition("/")
    return [finding for finding in FINDINGS if architecture in finding.places and only in ("", finding.undo)]


@contextmanager
def _one_thread() -> Iterator[None]:
    """On models this small a thread pool only spins, and takes a core from the ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _reason(error: LabError) -> str:
    """Without the log's path, or the number of whichever rank spoke first."""
    return re.sub(r"^Rank \d+ failed: ", "", str(error).partition("\n")[0])


def _summary(report: Report) -> dict[str, Any]:
    ran, faults = report.provenance["vllm_class"], report.table[report.table["status"] == "fault"]
    error = faults["error"].iloc[0] if len(faults) else report.table["error"].max()
    found = {"verdict": str(report.verdict), "location": report.location, "cause": report.cause, "error": error}
    return found | {"vllm_class": ran, "fallback": is_fallback(ran)}


def _cell(engine: VllmEngine, checkpoint: Checkpoint, reference: Any, tp: int, known: list[Finding]) -> dict[str, Any]:
    """One start serves both runs: the causes are undone on the live model."""
    cell: dict[str, Any] = {}
    try:
        with engine.start(checkpoint, tp, torch.float32, TOKENS) as running:
            cell |= _summary(diagnose(reference, sample_trace(running, checkpoint)))
            if cell["verdict"] == Verdict.NOISE:
                return cell | {"kind": cell["verdict"]}
            if known:
                running.apply(partial(survey_mends.undo, [finding.undo for finding in known]))
                cell["undone"] = str(diagnose(reference, sample_trace(running, checkpoint)).verdict)
    except LabError as error:
        if not cell:
            raise
        cell |= {"undone": CANNOT_RUN, "reason": _reason(error)}
    explained = cell.get("undone") == Verdict.NOISE
    return cell | {"kind": min((finding.kind for finding in known), key=KINDS.index) if explained else UNEXPLAINED}


def _rows(engine: VllmEngine, name: str, tps: Sequence[int]) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="aria-lab-") as folder:

        @cache
        def subject() -> tuple[Checkpoint, Any]:
            checkpoint, _ = tiny_checkpoint(resolve(CONFIGS / name), max(tps), Path(folder))
            return checkpoint, load_reference(checkpoint, torch.float32)

        for tp in tps:
            try:
                cell = _cell(engine, *subject(), tp, findings_of(name))
            except LabError as error:
                cell = {"verdict": CANNOT_RUN, "reason": _reason(error), "kind": CANNOT_RUN}
            yield {"architecture": name, "tp": tp} | cell


def survey(engine: VllmEngine, names: Sequence[str] | None = None, tps: Sequence[int] = (1, 2, 4)) -> pd.DataFrame:
    """One row for each architecture and TP, in float32. `attrs` holds the provenance and notes.

    `error` is the relative error at the first faulty place, or the largest anywhere if there is none. `undone` is the
    verdict with the known causes undone. `kind` sums the cell up, and `reason` says why something could not run.
    """
    names = architectures() if names is None else names
    if unknown := [name for name in names if name not in architectures() + single_causes()]:
        raise LabError(f"The survey has no config for {unknown[0]!r}. It has: {', '.join(architectures())}.")
    if not names or not tps or min(tps) < 1:
        raise LabError("The survey needs at least one architecture, and TP sizes of 1 or more.")
    rows: list[dict[str, Any]] = []
    device = engine.device(max(tps))
    engine.host(device, torch.float32)  # it imports vLLM meanwhile
    with engine.on_one_device(tps), _one_thread(), quiet_transformers():
        for name in (bar := progress(names, "survey", unit="architecture")):
            bar.set_description(name)
            rows += _rows(engine, name, tps)

    table = pd.DataFrame(rows, columns=_COLUMNS.split())
    table["fallback"] = table["fallback"].eq(True)
    about = provenance(device_name(device), "tiny stand-ins with random weights", "float32", 0, engine.kernels)
    table.attrs = {"provenance": about, "notes": engine.notes}
    return table
