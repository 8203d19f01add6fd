"""Tables that sum up a run of `aria-lab survey`."""

import html
from collections import Counter

import pandas as pd

from aria_tiny_lab.errors import one_line
from aria_tiny_lab.incidents.survey.blame import BLAMES, Blame
from aria_tiny_lab.incidents.survey.results import Results, Row, group_of
from aria_tiny_lab.verdict import Verdict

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


def _test_of(blame: Blame, rows: list[Row]) -> str:
    if not (blame.control or blame.fix):
        return "No control ran: we only read the source."
    clean = sum(bool(row["control"]) and row["control"]["verdict"] == Verdict.NOISE for row in rows)
    what = "with that code fixed" if blame.fix else f"with {', '.join(blame.control)} changed"
    return f"Control: {clean} of {len(rows)} give rounding noise {what}."


def blame_table(*runs: Results) -> pd.DataFrame:
    """Each known cause of a fault in these runs. A fault that has none comes last."""
    faulty = {name: row for run in reversed(runs) for name, row in run.rows.items() if row["verdict"].is_fault}
    lines = []
    for blame in BLAMES:
        if names := [name for name in blame.architectures if name in faulty]:
            test = _test_of(blame, [faulty[name] for name in names])
            cause = f"{blame.title.replace('`', '')} ({', '.join(names)})"
            lines.append((cause, blame.at_fault, f"{blame.how} {test}"))
    for name in sorted(faulty.keys() - {name for blame in BLAMES for name in blame.architectures}):
        lines.append((name, "unknown", f"It starts at {faulty[name]['location']}."))
    return pd.DataFrame(lines, columns=["cause", "at fault", "how we know"])


def reason_table(run: Results) -> pd.DataFrame:
    rows = [row for row in run.rows.values() if row["verdict"] == Verdict.INCONCLUSIVE]
    lines = [(f"{row['architecture']} ({row['kind']})", one_line(row["reason"], _REASON_CHARACTERS)) for row in rows]
    return pd.DataFrame(lines, columns=["architecture", "what stopped it"])
