"""`check --tiny` on every architecture that a release of vLLM shares with transformers, from one import of vLLM."""

import re
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from aria_tiny_lab.devices import device_name
from aria_tiny_lab.diagnosis.report import Report, Row
from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.incidents.survey.blame import Control, control_of
from aria_tiny_lab.incidents.survey.fixes import apply_fixes
from aria_tiny_lab.incidents.survey.registry import Architecture
from aria_tiny_lab.incidents.survey.subjects import config_folder, engine_args_for
from aria_tiny_lab.models.quiet import quiet_transformers
from aria_tiny_lab.models.tiny import SEED
from aria_tiny_lab.processes.ranks import reason_of
from aria_tiny_lab.processes.run_config import RunConfig
from aria_tiny_lab.runs.check import check_in
from aria_tiny_lab.runs.loop import is_fallback
from aria_tiny_lab.runs.options import Options
from aria_tiny_lab.verdict import Verdict
from aria_tiny_lab.versions import provenance
from aria_tiny_lab.vllm_engine.engine import LiveVllm, VllmEngine

_PRELOAD = (f"{__package__}.preload",)

_FOLDERS = re.compile(r"(?<![\w.:/])(/[\w.+-]+)+/")


class _TimeIsUp(KeyboardInterrupt):
    """As an interruption, it passes every handler of errors, and ends the ranks' host, which may be mid-message."""


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _TimeIsUp

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _TimeIsUp:
        raise LabError(f"It did not finish in {seconds:g} s.") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _cpu_seconds() -> float:
    """Of this process and all that it has started, living or not."""
    this, total = psutil.Process(), 0.0
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            used = process.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return total


def _portable(reason: str) -> str:
    """Without this machine's folders, since results are passed on."""
    return _FOLDERS.sub("", reason)


def _summary(report: Report) -> Row:
    faults = report.table[report.table["status"] == "fault"] if len(report.table) else report.table
    vllm_class = report.provenance["vllm_class"]
    return {
        "verdict": str(report.verdict),
        "location": report.site,
        "cause": report.cause,
        "error": float(faults["error"].iloc[0]) if len(faults) else None,
        "reason": _portable(str(report.doubt.sentence)) if report.doubt else None,
        "vllm_class": vllm_class,
        "transformers_backend": is_fallback(vllm_class),
        "workloads": {each.name: str(each.verdict) for each in report.workloads},
        "left_out": {name: _portable(why) for name, why in report.coverage.workloads_left_out.items()},
    }


class SurveyEngine(VllmEngine):
    def __init__(self, options: Options) -> None:
        arguments, kernels = options.engine_args, options.kernels
        super().__init__(arguments, _PRELOAD, vllm=options.vllm, python=options.python, kernels=kernels)
        self.fixes: list[str] = []  # made on the live model after every start

    @contextmanager
    def launch(self, config: RunConfig) -> Iterator[LiveVllm]:
        with super().launch(config) as live:
            if self.fixes:
                live.apply(apply_fixes, names=self.fixes)
            yield live


def _outcome(
    engine: SurveyEngine, options: Options, architecture: Architecture, timeout: float, control: Control
) -> Row:
    engine.fixes = control.fixes
    engine.arguments = engine_args_for(architecture) | options.engine_args
    try:
        with _within(timeout), quiet_transformers(), tempfile.TemporaryDirectory(prefix="aria-lab-") as scratch:
            options = replace(options, model=config_folder(architecture, Path(scratch), control.changes))
            return _summary(check_in(engine, options, find_trigger=False))
    except Exception as error:  # whatever one model does, the others still get their turn
        reason = reason_of(error) if isinstance(error, LabError) else one_line(error)
        return {"verdict": str(Verdict.INCONCLUSIVE), "reason": _portable(reason)}


def settings_of(engine: VllmEngine, options: Options) -> dict[str, object]:
    """The provenance, with every option that can change a verdict."""
    device = device_name(engine.device(options.tp * options.pp))
    about = provenance(
        device, "tiny stand-ins with random weights", str(options.dtype) if options.dtype else None, SEED
    )
    about["versions"] |= engine.versions
    about |= {"tp": options.tp, "ep": options.ep, "pp": options.pp, "kernel_kind": options.kernels}
    return about | {"workloads": options.wanted, "asked": options.asked, "engine_args": options.engine_args}


def survey_row(engine: SurveyEngine, options: Options, architecture: Architecture, timeout: float) -> Row:
    """A fault with known causes is checked again without them, since one cause can hide another."""
    started, cpu_before = time.monotonic(), _cpu_seconds()
    outcome = _outcome(engine, options, architecture, timeout, Control())
    if Verdict(outcome["verdict"]).is_fault and (control := control_of(architecture.name)):
        outcome["control"] = _outcome(engine, options, architecture, timeout, control)
    cost = {
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(max(_cpu_seconds() - cpu_before, 0), 1),
    }
    return {"architecture": architecture.name, "kind": architecture.kind} | outcome | cost
