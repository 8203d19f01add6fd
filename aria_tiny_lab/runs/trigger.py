"""Find the least that shows a fault: take one thing away at a time, and keep it away if the fault stays.

Every trial is a fresh engine on the same device, with only the simplest workload that showed the fault.
"""

from collections.abc import Callable
from dataclasses import replace

from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.processes.ranks import reason_of
from aria_tiny_lab.processes.run_config import RunConfig
from aria_tiny_lab.runs.loop import lead_workload
from aria_tiny_lab.runs.setup import Setup, needs_triton
from aria_tiny_lab.runs.starts import Recorder, Recording
from aria_tiny_lab.runs.workloads import RECIPES
from aria_tiny_lab.verdict import Verdict

_FIRST_POSITIONS = 2  # a fault that spares only these is in how tokens see each other, and needs no length
_PLAIN = ("single", "long")  # in the others, a fault starts wherever its chunk, hit or draft happens to


class Search:
    def __init__(
        self, setup: Setup, report: Report, recording: Recording, judge: Callable[[Recording], Report]
    ) -> None:
        self.setup, self.report, self.judge = setup, report, judge
        self.config, self.workload = setup.config, lead_workload(report)
        self.played = recording.played[self.workload]  # the least run so far that showed the fault
        self.is_confirmed = self.workload == next(iter(recording.traces))  # in an engine that had run nothing else
        self.needs: list[str] = []
        self.notes: list[str] = []
        self.verdict_at_tp_1: Verdict | None = report.verdict if self.config.tp == 1 else None

    def _try(self, what: str, config: RunConfig, workload: str) -> Report | None:
        """Adopts the trial if the fault is still there."""
        try:
            recording = Recorder(self.setup.engine, config, self.setup.material).record([workload])
            trial = self.judge(recording)
        except LabError as error:
            self.notes.append(f"{what} could not be tried: {reason_of(error)}.")
            return None
        if trial.verdict.is_fault and trial.location == self.report.location:
            self.config, self.workload, self.played = config, workload, recording.played[workload]
            self.is_confirmed = True
        return trial

    def _take_away(self, what: str, need: str, **change: object) -> Report | None:
        lesser = replace(self.config, **change)  # type: ignore[arg-type]
        trial = self._try(what, lesser, self.workload)
        if trial and trial.verdict != Verdict.INCONCLUSIVE and self.config is not lesser:
            self.needs.append(need)
        return trial

    def _simplify_workload(self) -> None:
        if self.workload != "single" and "single" not in self.setup.options.wanted:
            self._try("A single request", self.config, "single")
        # An earlier workload's blocks may be what spoilt a later one, so each is tried in an engine of its own.
        for row in self.report.workloads:
            if not self.is_confirmed and row.verdict == self.report.verdict:
                self._try(f"The workload {row.name} alone", self.config, row.name)

    def _try_tp_1(self) -> None:
        trial = self._take_away("TP=1", "needs TP above 1", tp=1, ep=False)
        if trial:
            self.verdict_at_tp_1 = trial.verdict
            shows = "also shows" if trial.verdict.is_fault else "does not show"
            place = f" at {trial.location}" if trial.location else ""
            self.notes.append(f"A fault {shows} at TP=1, which gives: {trial.verdict}{place}.")

    def _simplify_engine(self) -> None:
        if self.config.pp > 1:
            self._take_away("One pipeline stage", "needs pipeline parallelism", pp=1)
        if self.config.ep:
            self._take_away("Sharded experts", "needs expert parallelism", ep=False)
        if self.config.tp > 1 and not self.config.ep:
            self._try_tp_1()
        for name in self.config.engine_args:
            others = {other: kept for other, kept in self.config.engine_args.items() if other != name}
            shown = self.config.as_json()["engine_args"].get(name, "...")  # type: ignore[attr-defined]
            self._take_away(f"Leaving out {name}", f"needs {name}={shown}", engine_args=others)
        if self.config.device == "cpu" and self.config.kernels == "triton" and not needs_triton(self.config):
            self._take_away("PyTorch's stand-ins", "needs vLLM's Triton kernels", kernels="torch")

    def run(self) -> str:
        self._simplify_workload()
        if not self.is_confirmed:
            return f"in the workload {self.workload}, after the earlier ones in the same engine"
        self._simplify_engine()
        first = self.report.cause_numbers.get("first", 0)
        needs_length = first > _FIRST_POSITIONS and self.workload in _PLAIN
        position = [f"from position {first:.0f}"] if needs_length else []
        return "; ".join([RECIPES[self.workload].trigger, *self.needs, *position])
