"""The saved results of the real faults, and what they add up to."""

import json

from fault_case import FOLDER, SIDES, Case, Fields

from aria_tiny_lab.files import atomic_path
from aria_tiny_lab.verdict import Verdict

FILE = FOLDER / "results.json"
DID_NOT_RUN = "did not run"
_FAULTS = [verdict for verdict in Verdict if verdict.is_fault]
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
    return (
        f"Of {len(cases)} faults tried, {len(recreated)} are found where they existed and clean once fixed. "
        f"They have {len(triggers)} triggers, and {in_wheels} run in unmodified wheels."
    )


def _cell(case: Case, side: str) -> str:
    release = getattr(case, side)
    label = f"{release.vllm}, fix reversed" if release.edits else release.vllm
    place = (result(case, side) or {}).get("location")
    return f"{label}: {verdict(case, side)}" + (f" at `{place}`" if place else "")


def table(cases: list[Case]) -> str:
    """In Markdown, with the cases that fall short last."""
    lines = ["| Fault | Trigger | With the fault | With the fix |", "|---|---|---|---|"]
    for case in sorted(cases, key=lambda case: (not is_recreated(case), case.trigger.lower(), case.name)):
        link = f" ([#{case.thread}]({_THREADS}/{case.thread}))" if case.thread else ""
        cells = [case.fault + link, case.trigger, *(_cell(case, side) for side in SIDES)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
