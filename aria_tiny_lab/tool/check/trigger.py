"""Find the least that shows a fault: take one thing away at a time, and keep it away if the fault stays.

Every trial is a fresh engine on the same device, with only the simplest workload that showed the fault.
"""

from dataclasses import replace

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.core.processes.ranks import reason_of
from aria_tiny_lab.core.progress import phase
from aria_tiny_lab.tool.check.run import Run, needs_triton
from aria_tiny_lab.tool.check.verdicts import Least, judge_workloads, lead_workload
from aria_tiny_lab.tool.check.workloads import RECIPES
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.report import Report

_FIRST_POSITIONS = 2  # a fault that spares only these is in how tokens see each other, and needs no length


class _Search:
    """`config` and `workload` are the least run so far that showed the fault."""

    def __init__(self, run: Run, report: Report) -> None:
        self.run, self.report = run, report
        self.config, self.workload = run.config, lead_workload(report)
        self.is_confirmed = self.workload == report.workloads[0].name  # in an engine that had run nothing else
        self.needs: list[str] = []
        self.notes: list[str] = []
        self.verdict_at_tp_1: Verdict | None = report.verdict if self.config.tp == 1 else None

    def _try(self, what: str, config: RunConfig, workload: str) -> Report | None:
        """Adopts the trial if the fault is still there."""
        try:
            with phase(f"Looking for the trigger. {what}"):
                recording = replace(self.run, config=config).record([workload])
                trial = judge_workloads(self.run.reference(), recording.traces, self.run.settings.required)
        except LabError as error:
            self.notes.append(f"{what} could not be tried: {reason_of(error)}.")
            return None
        if trial.verdict.is_fault and trial.location == self.report.location:
            self.config, self.workload, self.is_confirmed = config, workload, True
        return trial

    def _take_away(self, what: str, need: str, **change: object) -> Report | None:
        lesser = replace(self.config, **change)  # type: ignore[arg-type]
        trial = self._try(what, lesser, self.workload)
        if trial and trial.verdict != Verdict.INCONCLUSIVE and self.config is not lesser:
            self.needs.append(need)
        return trial

    def _simplify_workload(self) -> None:
        if self.workload != "single" and "single" not in self.run.settings.wanted:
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
        has_stand_ins = not needs_triton(self.config.checkpoint, self.config.engine_args)
        if self.config.device == "cpu" and self.config.kernels == "triton" and has_stand_ins:
            self._take_away("PyTorch's stand-ins", "needs vLLM's Triton kernels", kernels="torch")

    def trigger(self) -> str:
        self._simplify_workload()
        if not self.is_confirmed:
            return f"in the workload {self.workload}, after the earlier ones in the same engine"
        self._simplify_engine()
        first = self.report.cause_numbers.get("first", 0)
        needs_length = first > _FIRST_POSITIONS and RECIPES[self.workload].is_one_sequence
        position = [f"from position {first:.0f}"] if needs_length else []
        return "; ".join([RECIPES[self.workload].trigger, *self.needs, *position])


def least_trigger(run: Run, report: Report) -> Least:
    search = _Search(run, report)
    trigger = search.trigger()
    return Least(search.config, search.workload, search.verdict_at_tp_1, trigger, search.notes)
