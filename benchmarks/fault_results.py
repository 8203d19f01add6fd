"""The saved results of the real faults, and what they add up to."""

import json
import re

from fault_case import FOLDER, SIDES, Case, Fields, Side

from aria_tiny_lab.core.files import atomic_path
from aria_tiny_lab.tool.findings import Verdict

FILE = FOLDER / "results.json"
PAGE = FOLDER.parents[1] / "book" / "real_faults.md"
_START, _END = "<!-- written by real_faults.py -->", "<!-- end -->"
DID_NOT_RUN = "did not run"
_FAULTS = [verdict for verdict in Verdict if verdict.is_fault]
_MODULE = re.compile(r"\S*[._]\S*")
_THREADS = "https://github.com/vllm-project/vllm/issues"  # which leads to a pull request too


def _saved() -> dict[str, dict[str, Fields]]:
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def result(case: Case, side: str) -> Fields | None:
    """None if that side has not run since the case last changed."""
    saved = _saved().get(case.name, {}).get(side)
    return saved if saved and saved["digest"] == case.digest(side) else None


def save(case: Case, side: str, measured: Fields) -> None:
    saved = _saved()
    saved.setdefault(case.name, {})[side] = measured | {"digest": case.digest(side)}
    with atomic_path(FILE) as path:
        path.write_text(json.dumps(saved, indent=1, sort_keys=True) + "\n")


def verdict(case: Case, side: str) -> str:
    return (result(case, side) or {}).get("verdict", DID_NOT_RUN)


def is_recreated(case: Case) -> bool:
    return verdict(case, "faulty") in _FAULTS and verdict(case, "fixed") == Verdict.NOISE


def summary(cases: list[Case]) -> str:
    recreated = [case for case in cases if is_recreated(case)]
    triggers = {case.trigger for case in recreated}
    in_wheels = sum(case.is_in_wheels for case in recreated)
    dates = sorted({saved["date"] for case in cases for side in SIDES if (saved := result(case, side))})
    return (
        f"Found where they existed and clean once fixed: {len(recreated)} of {len(cases)} cases. "
        f"Triggers among them: {len(triggers)}. In unmodified wheels: {in_wheels}. Measured on {', '.join(dates)}."
    )


def _release(side: Side) -> str:
    return f"{side.vllm}, edited" if side.edits else side.vllm


def _finding(case: Case) -> str:
    saved = result(case, "faulty") or {}
    place = " at " + _MODULE.sub(r"`\g<0>`", saved["location"]) if saved.get("location") else ""
    unseen = saved.get("workloads", {}).get("single") == Verdict.NOISE
    return verdict(case, "faulty") + place + (", with `single` clean" if unseen else "")


def table(cases: list[Case]) -> str:
    """In Markdown, with the cases that fall short last."""
    lines = ["| Fault | Trigger | With the fault | With the fix |", "|---|---|---|---|"]
    for case in sorted(cases, key=lambda case: (not is_recreated(case), case.trigger.lower(), case.name)):
        link = f" ([#{case.thread}]({_THREADS}/{case.thread}))" if case.thread else ""
        faulty = f"{_release(case.faulty)}: {_finding(case)}"
        fixed = f"{_release(case.fixed)}: {verdict(case, 'fixed')}"
        lines.append(f"| {case.fault}{link} | {case.trigger} | {faulty} | {fixed} |")
    return "\n".join(lines)


def page_with(cases: list[Case]) -> str:
    """The book's page, with its results brought up to date."""
    before, _, rest = PAGE.read_text().partition(_START)
    after = rest.partition(_END)[2]
    return before + "\n\n".join([_START, summary(cases), table(cases), _END]) + after
