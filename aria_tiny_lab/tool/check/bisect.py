"""Find the release of vLLM in which a model's verdict changed."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from packaging.version import Version

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.processes.ranks import reason_of
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.honoured import NOT_HONOURED
from aria_tiny_lab.tool.check.run import engine_for, require_possible
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.verdicts import lead_workload
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.prompt import PLACE
from aria_tiny_lab.tool.report import Report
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


def _next_to_try(left: list[str], tried: dict[str, Trial]) -> str | None:
    """The two ends first, and then the middle. None when there is nothing more to learn."""
    if len(left) < 2:
        return None
    for end in (left[0], left[-1]):
        if end not in tried:
            return end
    if len(left) == 2 or tried[left[0]].verdict == tried[left[-1]].verdict:
        return None
    return left[len(left) // 2]


def _narrowed(left: list[str], tried: dict[str, Trial]) -> list[str]:
    """Drop the releases that do not count, and the half in which the verdict does not change."""
    left = [version for version in left if version not in tried or tried[version].counts]
    for middle, version in enumerate(left[1:-1], 1):
        if version in tried and left[0] in tried:
            is_as_before = tried[version].verdict == tried[left[0]].verdict
            return left[middle:] if is_as_before else left[: middle + 1]
    return left


def search(versions: Sequence[str], attempt: Callable[[str], Trial]) -> Bisection:
    """Takes the verdict to change only once between the ends. A release that does not count is left out."""
    tried: dict[str, Trial] = {}
    left = list(versions)  # the change lies between the first and the last of these
    while (version := _next_to_try(left, tried)) is not None:
        tried[version] = attempt(version)
        left = _narrowed(left, tried)
    trials = [tried[version] for version in versions if version in tried]
    has_changed = len(left) == 2 and tried[left[0]].verdict != tried[left[1]].verdict
    return Bisection(trials, tried[left[0]], tried[left[1]]) if has_changed else Bisection(trials)


class _Trials:
    """Once a workload shows the fault, it alone is run, and a release that could not run it does not count."""

    def __init__(self, settings: Settings, announce: Callable[[str], object]) -> None:
        self.settings, self.announce = settings, announce
        self.done: list[Trial] = []

    def _narrow(self, workload: str) -> None:
        self.settings = replace(
            self.settings, workloads=[workload], lora=self.settings.lora if workload == "lora" else None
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
        settings = replace(self.settings, vllm=version)
        with engine_for(settings) as engine:  # a release that cannot be fetched is an error, and not a skip
            try:
                report = check_in(engine, settings, find_trigger=False)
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


def bisect(settings: Settings, ends: Sequence[str] | None = None) -> Bisection:
    if settings.vllm is not None or settings.python is not None:
        raise LabError("bisect chooses the releases itself. Give --between OLD NEW, and not --vllm or --python.")
    versions = _between(ends)
    require_possible(settings)
    with progress(None, "bisect") as bar:
        return search(versions, _Trials(settings, bar.set_description_str).attempt)
