"""Find the release of vLLM in which a model's verdict changed."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from packaging.version import Version

from aria_tiny_lab.diagnosis.prompt import PLACE
from aria_tiny_lab.diagnosis.report import Report
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.processes.ranks import reason_of
from aria_tiny_lab.progress import progress
from aria_tiny_lab.runs.check import check_in
from aria_tiny_lab.runs.honoured import NOT_HONOURED
from aria_tiny_lab.runs.loop import lead_workload
from aria_tiny_lab.runs.options import Options
from aria_tiny_lab.runs.setup import engine_for, require_possible
from aria_tiny_lab.verdict import Verdict
from aria_tiny_lab.vllm_engine import releases

CANNOT_RUN = "cannot run"


@dataclass
class Trial:
    version: str
    verdict: str
    report: Report | None = None
    reason: str | None = None  # why it counts as neither good nor bad

    @property
    def counts(self) -> bool:
        return self.reason is None


@dataclass
class Bisection:
    trials: list[Trial]  # by version
    before: Trial | None = None  # the last with the old verdict
    after: Trial | None = None  # the first with another

    @property
    def skipped_between(self) -> list[str]:
        """The change may be in any of these too."""
        if not (self.before and self.after):
            return []
        return [
            each.version for each in self.trials[self.trials.index(self.before) + 1 : self.trials.index(self.after)]
        ]


def search(versions: Sequence[str], attempt: Callable[[str], Trial]) -> Bisection:
    """Takes the verdict to change only once between the ends. A release that does not count is left out."""
    tried: dict[str, Trial] = {}
    left = list(versions)

    def counts(version: str) -> bool:
        if version not in tried:
            tried[version] = attempt(version)
        if not tried[version].counts:
            left.remove(version)
        return tried[version].counts

    while len(left) > 1 and not (counts(left[0]) and counts(left[-1]) and counts(left[0])):
        pass
    has_changed = len(left) > 1 and tried[left[0]].verdict != tried[left[-1]].verdict
    while has_changed and len(left) > 2:
        middle = len(left) // 2
        if counts(left[middle]):
            is_as_before = tried[left[middle]].verdict == tried[left[0]].verdict
            left[:] = left[middle:] if is_as_before else left[: middle + 1]
    trials = [tried[version] for version in versions if version in tried]
    return Bisection(trials, *(tried[version] for version in left if has_changed))


class _Trials:
    """Once a workload shows the fault, it alone is run, and a release that could not run it does not count."""

    def __init__(self, options: Options, announce: Callable[[str], object]) -> None:
        self.options, self.announce = options, announce
        self.done: list[Trial] = []

    def _narrow(self, workload: str) -> None:
        self.options = replace(
            self.options, workloads=[workload], lora=self.options.lora if workload == "lora" else None
        )
        for trial in self.done:
            judged = (
                [row.name for row in trial.report.workloads if row.verdict != Verdict.INCONCLUSIVE]
                if trial.report
                else []
            )
            if trial.counts and workload not in judged:
                trial.verdict, trial.reason = CANNOT_RUN, f"the workload {workload} did not happen"

    def attempt(self, version: str) -> Trial:
        self.announce(f"vLLM {version}")
        options = replace(self.options, vllm=version)
        with engine_for(options) as engine:  # a release that cannot be fetched is an error, and not a skip
            try:
                report = check_in(engine, options, find_trigger=False)
            except LabError as error:
                return Trial(version, CANNOT_RUN, reason=reason_of(error))
        # What no release could honour is the same in all of them, so it does not stop the search.
        doubts = [finding for finding in report.findings if finding.kind != NOT_HONOURED] if report.doubt else []
        reason = str(doubts[0].sentence).rstrip(".") if doubts else None
        self.done.append(Trial(version, str(report.verdict), report, reason))
        if any(row.verdict.is_fault for row in report.workloads) and report.location != PLACE:
            self._narrow(lead_workload(report))
        return self.done[-1]


def _between(ends: Sequence[str] | None) -> list[str]:
    old, new = map(releases.parse, ends or (str(releases.OLDEST), releases.LATEST))
    if old >= new:
        raise LabError(f"--between takes the older release first, and {old} is not older than {new}.")
    for end in (old, new):
        releases.require_published(end)
    inside = [version for version in releases.published() if old < version < new]
    return list(map(str, [old, *inside, new]))


def _source(version: str, file: str) -> list[str]:
    path = releases.overlay(Version(version)) / file
    return path.read_text("utf-8").splitlines() if path.is_file() else []


def model_diff(before: Trial, after: Trial) -> list[str]:
    """Of the file that held the model's class, in either release."""
    classes = [trial.report.provenance["vllm_class"] for trial in (before, after) if trial.report]
    lines: list[str] = []
    for module in dict.fromkeys(name.rpartition(".")[0] for name in classes):
        file = f"{module.replace('.', '/')}.py"
        old, new = [_source(trial.version, file) for trial in (before, after)]
        lines += difflib.unified_diff(old, new, f"{before.version}/{file}", f"{after.version}/{file}", lineterm="")
    return lines


def bisect(options: Options, ends: Sequence[str] | None = None) -> Bisection:
    if options.vllm is not None or options.python is not None:
        raise LabError("bisect chooses the releases itself. Give --between OLD NEW, and not --vllm or --python.")
    versions = _between(ends)
    require_possible(options)
    with progress(None, "bisect") as bar:
        return search(versions, _Trials(options, bar.set_description_str).attempt)
