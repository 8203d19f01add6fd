"""A saved survey on the page: tables that sum it up, and a table to look a model up in."""

import html
import re
import tomllib
from collections import Counter

import pandas as pd

from aria_tiny_lab.core.errors import one_line
from aria_tiny_lab.course.page import show_html
from aria_tiny_lab.tool.findings import Verdict
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.survey.findings import FINDINGS, KnownCause, seen_in
from aria_tiny_lab.tool.survey.results import Results, Row, group_of

NAMES: dict[str, str] = tomllib.loads((CONFIGS / "names.toml").read_text("utf-8"))
_REASON_CHARACTERS = 130

_HEADERS = ("architecture", "verdict", "findings", "to repeat it")
# Case and punctuation do not count, so that "deepseek v3" finds "DeepSeek-V3".
_FILTER = (
    "const bare=text=>text.toLowerCase().replace(/[^a-z0-9]/g,''),box=this.closest('figure');"
    "const rows=[...box.querySelectorAll('tbody tr')];"
    "rows.forEach(row=>row.hidden=!bare(row.dataset.words).includes(bare(this.value)));"
    "box.querySelector('output').value=rows.filter(row=>!row.hidden).length+' of '+rows.length"
)
_STYLE = """<style>
.lab-directory table :is(td, th) { text-align: left; vertical-align: top; max-width: none; }
.lab-directory tr[hidden] { display: none !important; }
.lab-directory .lab-table { max-height: 30rem; overflow: auto; }
.lab-directory pre { user-select: all; }
.lab-directory pre span { white-space: nowrap; }
</style>"""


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
        return "No control ran: we only read the source."
    clean = sum(bool(row["control"]) and row["control"]["verdict"] == Verdict.NOISE for row in rows)
    what = f"with {', '.join(blame.control)} changed" if blame.control else "with that code fixed"
    return f"Control: {clean} of {len(rows)} give rounding noise {what}."


def blame_table(*runs: Results) -> pd.DataFrame:
    """Each known cause of a fault in these runs. A fault that has none comes last."""
    faulty = {name: row for run in reversed(runs) for name, row in run.rows.items() if row["verdict"].is_fault}
    lines = []
    for blame in FINDINGS:
        if names := [name for name in blame.architectures if name in faulty]:
            test = _test_of(blame, [faulty[name] for name in names])
            cause = f"{blame.title.replace('`', '')} ({', '.join(names)})"
            lines.append((cause, blame.at_fault, f"{blame.story.replace('`', '')} {test}"))
    for name in sorted(faulty.keys() - {name for blame in FINDINGS for name in blame.architectures}):
        lines.append((name, "unknown", f"It starts at {faulty[name]['location']}."))
    return pd.DataFrame(lines, columns=["cause", "at fault", "how we know"])


def reason_table(run: Results) -> pd.DataFrame:
    rows = [row for row in run.rows.values() if row["verdict"] == Verdict.INCONCLUSIVE]
    lines = [(f"{row['architecture']} ({row['kind']})", one_line(row["reason"], _REASON_CHARACTERS)) for row in rows]
    return pd.DataFrame(lines, columns=["architecture", "what stopped it"])


def _anchor(finding: KnownCause) -> str:
    return "finding-" + str(finding.fix).replace("_", "-")


def _title(finding: KnownCause) -> str:
    return re.sub("`(.*?)`", r"<code>\1</code>", html.escape(finding.title))


def finding_heading(finding: KnownCause) -> None:
    """The heading that the table links to."""
    show_html(f'<h4 id="{_anchor(finding)}">{_title(finding)} ({finding.kind})</h4>', finding.title)


def command_for(config: str, tp: int = 2) -> str:
    return f"aria-lab check aria_tiny_lab/data/survey/{config} --tiny --tp {tp}"


def _link(finding: KnownCause) -> str:
    anchor = _anchor(finding) if finding.places else "at-fault"
    return f'<a href="#{anchor}">{_title(finding)}</a>'


def _table_row(architecture: str, verdict: str, findings: list[str], command: str) -> str:
    """`findings` are HTML."""
    name = NAMES.get(architecture, architecture)
    words = " ".join([name, architecture, verdict, *(re.sub("<.*?>", "", finding) for finding in findings)])
    unbroken = " ".join(f"<span>{html.escape(word)}</span>" for word in command.split())
    boxed = f'<div class="highlight"><pre>{unbroken}</pre></div>'
    columns = f"<b>{html.escape(name)}</b>", html.escape(verdict), "<br>".join(findings) or "none", boxed
    cells = [f'<td data-label="{header}">{text}</td>' for header, text in zip(_HEADERS, columns, strict=True)]
    return f'<tr data-words="{html.escape(words)}">{" ".join(cells)}</tr>'


def _show_rows(rows: list[str], caption: str, plain: str) -> None:
    head = " ".join(f"<th>{header}</th>" for header in _HEADERS)
    markup = f"""{_STYLE}<figure class="lab-directory">
<label>Filter <input type="search" placeholder="a model or a verdict" autocomplete="off" oninput="{_FILTER}">
<output>{len(rows)} of {len(rows)}</output></label>
<div class="lab-table" tabindex="0"><table class="lab-wordy">
<thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table></div>
<figcaption>{caption}</figcaption></figure>"""
    show_html(markup, plain)


def _explanations(row: Row) -> list[str]:
    if row["verdict"] == Verdict.INCONCLUSIVE:
        return ['<a href="#cannot-run">Why it has no verdict</a>']
    if not row["verdict"].is_fault:
        return []
    return [f"{_link(cause)} (at fault: {cause.at_fault})" for cause in seen_in(row["architecture"])]


def run_directory(run: Results, caption: str) -> None:
    """A row for every architecture in a run of `aria-lab survey`."""
    options = f"--vllm {run.settings['versions']['vllm']} --workload {' '.join(run.settings['workloads'])}"
    rows, plain = [], []
    for architecture, row in sorted(run.rows.items()):
        verdict = row["verdict"] + ", in the Transformers backend" * bool(row["transformers_backend"])
        command = f"aria-lab survey {architecture} {options}"
        rows.append(_table_row(architecture, verdict, _explanations(row), command))
        plain.append(f"{architecture}: {verdict}")
    _show_rows(rows, caption, "\n".join(plain))
