"""A saved survey on the page: the tables that sum it up, and its findings."""

import html
import re
from collections import Counter

import pandas as pd

from aria_tiny_lab.core.errors import one_line
from aria_tiny_lab.course.page import ANCHORS, show_html
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.survey.findings import FINDINGS, KnownCause
from aria_tiny_lab.tool.survey.results import Results, Row, group_of

_REASON_CHARACTERS = 130


def origin_of(run: Results) -> str:
    """For a caption."""
    versions, dates = run.settings["versions"], sorted({row["date"] for row in run.rows.values()})
    return html.escape(
        f"Measured on {' and '.join(dates)}, and not in this build: stand-ins in vLLM {versions['vllm']} against "
        f"transformers {versions['transformers']}, at TP={run.settings['tp']}, on {run.settings['device']}."
    )


def count_table(run: Results) -> pd.DataFrame:
    rows = run.rows.values()
    groups = pd.Series([group_of(row) for row in rows], name="architectures")
    return pd.crosstab(groups, pd.Series([str(row["verdict"]) for row in rows], name="verdict"))


def workload_table(run: Results) -> pd.DataFrame:
    """Where a control ran, it is counted in place of the config with known causes."""
    outcomes = [row["control"] or row for row in run.rows.values()]
    counts: dict[str, Counter[str]] = {name: Counter() for name in run.settings["workloads"]}
    for outcome in outcomes:
        skipped = dict.fromkeys(outcome.get("left_out", ()), "skipped")
        for name, verdict in (skipped | outcome.get("workloads", {})).items():
            counts[name][verdict] += 1
    return pd.DataFrame(counts).T.fillna(0).astype(int).rename_axis("workload")


def _test_of(blame: KnownCause, rows: list[Row]) -> str:
    if not (blame.control or blame.fix):
        return "The survey itself ran no control for this cause."
    clean = sum(bool(row["control"]) and row["control"]["verdict"] == Verdict.NOISE for row in rows)
    what = f"with {', '.join(blame.control)} changed" if blame.control else "with that code fixed"
    return f"Control: {clean} of {len(rows)} give rounding noise {what}."


def blame_table(*runs: Results) -> pd.DataFrame:
    """Each known cause of a fault in these runs. A fault that has none comes last."""
    faulty = {name: row for run in reversed(runs) for name, row in run.rows.items() if row["verdict"].is_fault}
    lines, anchors = [], {}
    for blame in FINDINGS:
        if names := [name for name in blame.architectures if name in faulty]:
            test = _test_of(blame, [faulty[name] for name in names])
            cause = f"{blame.title.replace('`', '')} ({', '.join(names)})"
            anchors[cause] = _cause_anchor(blame)
            lines.append((cause, blame.at_fault, f"{blame.story.replace('`', '')} {test}"))
    for name in sorted(faulty.keys() - {name for blame in FINDINGS for name in blame.architectures}):
        lines.append((name, "unknown", f"It starts at {faulty[name]['location']}."))
    frame = pd.DataFrame(lines, columns=["cause", "at fault", "how we know"])
    frame.attrs[ANCHORS] = anchors
    return frame


def reason_table(*runs: Results) -> pd.DataFrame:
    """Each architecture that has no verdict in one of these runs, with the reason from the first such run."""
    stopped = {
        name: row for run in reversed(runs) for name, row in run.rows.items() if row["verdict"] == Verdict.INCONCLUSIVE
    }
    lines, anchors = [], {}
    for name, row in sorted(stopped.items()):
        label = f"{name} ({row['kind']})"
        anchors[label] = reason_anchor(name)
        lines.append((label, one_line(row["reason"], _REASON_CHARACTERS)))
    frame = pd.DataFrame(lines, columns=["architecture", "what stopped it"])
    frame.attrs[ANCHORS] = anchors
    return frame


def finding_anchor(finding: KnownCause) -> str:
    """Of its entry if the book's release has it, and otherwise of its row among the causes."""
    return "finding-" + str(finding.fix).replace("_", "-") if finding.places else _cause_anchor(finding)


def _cause_anchor(finding: KnownCause) -> str:
    return "cause-" + "-".join(re.findall("[a-z0-9]+", finding.title.lower()))


def reason_anchor(architecture: str) -> str:
    return f"stopped-{architecture}"


def finding_title(finding: KnownCause) -> str:
    return re.sub("`(.*?)`", r"<code>\1</code>", html.escape(finding.title))


def finding_heading(finding: KnownCause) -> None:
    """The heading that the table links to."""
    show_html(f'<h4 id="{finding_anchor(finding)}">{finding_title(finding)} ({finding.kind})</h4>', finding.title)


def command_for(config: str, tp: int = 2) -> str:
    return f"aria-lab check aria_tiny_lab/data/survey/{config} --tiny --tp {tp}"
