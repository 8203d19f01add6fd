"""`check --tiny` on one architecture after another, from one import of vLLM.

A fault with known causes is checked again without them, as its *control*, since one cause can hide another.
"""

import re
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from weakref import WeakSet

import psutil
from packaging.version import Version

from aria_tiny_lab.core.devices import device_name
from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.processes.ranks import reason_of
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.versions import provenance
from aria_tiny_lab.tool.check.run import Run, prepared
from aria_tiny_lab.tool.check.scope import is_fallback
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.verdicts import Recorded, report_on
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.report import Report, Row
from aria_tiny_lab.tool.survey.architectures import Architecture, Fields, config_folder, engine_args_for
from aria_tiny_lab.tool.survey.findings import Control, control_of
from aria_tiny_lab.tool.survey.fixes import apply_fixes
from aria_tiny_lab.tool.tiny.tiny import SEED
from aria_tiny_lab.vllm_engine.engine import TESTED, LiveVllm, VllmEngine
from aria_tiny_lab.vllm_engine.recording import Plan, Recording
from aria_tiny_lab.vllm_engine.releases import is_release

PRELOAD = (f"{__package__}.preload",)
TIMEOUT = 600  # seconds
_FIXED = "fixed "  # in front of the name of a workload that is played to the fixed model
_FOLDERS = re.compile(r"(?<![\w.:/])(/[\w.+-]+)+/")


@dataclass(frozen=True)
class Outcome:
    report: Report | None = None
    reason: str | None = None  # why there is no report
    control: "Outcome | None" = None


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


def _attempt(check: Callable[[], Outcome], timeout: float) -> Outcome:
    try:
        with _within(timeout), quiet_transformers():
            return check()
    except Exception as error:  # whatever one model does, the others still get their turn
        return Outcome(reason=_portable(reason_of(error) if isinstance(error, LabError) else one_line(error)))


def _with_fixes(plans: Sequence[Plan], fixes: Sequence[str]) -> list[Plan]:
    """The same plans, played after the live model is fixed.

    They can follow the plain ones in one start. But a start loads an adapter only once, so a workload that starts
    apart does so again.
    """
    fixed: WeakSet[LiveVllm] = WeakSet()

    def after_fixing(plan: Plan) -> Plan:
        def play(live: LiveVllm) -> Trace:
            if live not in fixed:
                live.apply(apply_fixes, names=fixes)
                fixed.add(live)
            return plan.play(live)

        return replace(
            plan, name=_FIXED + plan.name, play=play, start=plan.start and _FIXED + plan.start, is_essential=False
        )

    return list(map(after_fixing, plans))


def _judged(run: Run, recording: Recording, prefix: str, unplanned: dict[str, LabError]) -> Outcome:
    """For the workloads whose names have that prefix."""

    def part(by_name: dict) -> dict:
        return {name: by_name[prefix + name] for name in run.settings.wanted if prefix + name in by_name}

    own = Recording(part(recording.traces), unplanned | part(recording.skipped), part(recording.crashed))
    return Outcome(report_on(Recorded.of(run, own), run.reference()))


class _Subject:
    """One architecture. Each config of it is made into a tiny model once, for the largest TP size."""

    def __init__(self, engine: VllmEngine, settings: Settings, architecture: Architecture, stack: ExitStack) -> None:
        self.engine, self.settings, self.architecture, self.stack = engine, settings, architecture, stack
        self._runs: dict[str, Run] = {}

    def _run(self, changes: Fields, tp: int) -> Run:
        if str(changes) not in self._runs:
            scratch = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="aria-lab-")))
            settings = replace(self.settings, model=config_folder(self.architecture, scratch, changes))
            preparing = prepared(self.engine, settings, engine_args_for(self.architecture))
            self._runs[str(changes)] = self.stack.enter_context(preparing)
        run = self._runs[str(changes)]
        return replace(run, settings=replace(run.settings, tp=tp), config=replace(run.config, tp=tp))

    def _with_another_config(self, control: Control, tp: int) -> Outcome:
        run = self._run(control.changes, tp)
        plans, unplanned = run.plans()
        return _judged(run, run.record_plans(_with_fixes(plans, control.fixes), {}), _FIXED, unplanned)

    def check(self, tp: int, timeout: float) -> Outcome:
        is_the_books = is_release(self.engine.runtime.version, Version(TESTED))
        control = control_of(self.architecture.name, is_the_books)
        run_control = partial(self._with_another_config, control, tp) if control else None

        def as_released() -> Outcome:
            nonlocal run_control
            run = self._run({}, tp)
            plans, unplanned = run.plans()
            fixed = _with_fixes(plans, control.fixes) if control and not control.changes else []
            recording = run.record_plans(plans + fixed, unplanned)
            if fixed:
                run_control = partial(_judged, run, recording, _FIXED, unplanned)
            return _judged(run, recording, "", unplanned)

        outcome = _attempt(as_released, timeout)
        if run_control and outcome.report and outcome.report.verdict.is_fault:
            return replace(outcome, control=_attempt(run_control, timeout))
        return outcome


def check_architecture(
    engine: VllmEngine, settings: Settings, architecture: Architecture, tps: Sequence[int], timeout: float = TIMEOUT
) -> list[Outcome]:
    """One for each TP size. Nothing that the model does is raised."""
    with ExitStack() as stack:
        subject = _Subject(engine, replace(settings, tp=max(tps)), architecture, stack)
        return [subject.check(tp, timeout) for tp in tps]


def _as_row(outcome: Outcome) -> Row:
    report = outcome.report
    if report is None:
        return {"verdict": str(Verdict.INCONCLUSIVE), "reason": outcome.reason}
    vllm_class = report.provenance["vllm_class"]
    row = {
        "verdict": str(report.verdict),
        "location": report.site,
        "cause": report.cause,
        "error": next((row["error"] for row in report.rows if row["status"] == "fault"), None),
        "reason": _portable(str(report.doubt.sentence)) if report.doubt else None,
        "vllm_class": vllm_class,
        "transformers_backend": is_fallback(vllm_class),
        "workloads": {each.name: str(each.verdict) for each in report.workloads},
        "left_out": {name: _portable(why) for name, why in report.coverage.workloads_left_out.items()},
    }
    return row | {"control": _as_row(outcome.control)} if outcome.control else row


def survey_row(engine: VllmEngine, settings: Settings, architecture: Architecture, timeout: float) -> Row:
    """As a results file holds it."""
    started, cpu_before = time.monotonic(), _cpu_seconds()
    (outcome,) = check_architecture(engine, settings, architecture, [settings.tp], timeout)
    cost = {
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(max(_cpu_seconds() - cpu_before, 0), 1),
    }
    return {"architecture": architecture.name, "kind": architecture.kind} | _as_row(outcome) | cost


def survey_provenance(engine: VllmEngine, settings: Settings) -> dict[str, object]:
    """With every setting that can change a verdict."""
    device, dtype = (
        device_name(engine.device(settings.tp * settings.pp)),
        str(settings.dtype) if settings.dtype else None,
    )
    about = provenance(device, "tiny stand-ins with random weights", dtype, SEED)
    about["versions"] |= engine.versions
    about |= {"tp": settings.tp, "ep": settings.ep, "pp": settings.pp, "kernel_kind": settings.kernels}
    return about | {"workloads": settings.wanted, "asked": settings.asked, "engine_args": settings.engine_args}
