"""The survey as a table to look a model up in: its verdict, links to its findings, and a command that repeats it."""

import html
import re

import pandas as pd

from aria_tiny_lab.course.page import show_html
from aria_tiny_lab.incidents.survey.blame import blames_of
from aria_tiny_lab.incidents.survey.experiment import CANNOT_RUN
from aria_tiny_lab.incidents.survey.findings import FINDINGS, NAMES, Finding, findings_of
from aria_tiny_lab.incidents.survey.results import Results, Row
from aria_tiny_lab.verdict import Verdict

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


def _anchor(finding: Finding) -> str:
    return "finding-" + finding.undo.replace("_", "-")


def _title(finding: Finding) -> str:
    return re.sub("`(.*?)`", r"<code>\1</code>", html.escape(finding.title))


def finding_heading(finding: Finding) -> None:
    """The heading that the table links to."""
    show_html(f'<h4 id="{_anchor(finding)}">{_title(finding)} ({finding.kind})</h4>', finding.title)


def command_for(config: str, tp: int = 2) -> str:
    return f"aria-lab check aria_tiny_lab/data/survey/{config} --tiny --tp {tp}"


def _verdict(cells: pd.DataFrame | None) -> str:
    """One verdict if all sizes agree, and otherwise each with its sizes."""
    if cells is None:
        return "not run here"
    sizes = cells.groupby("verdict", sort=False)["tp"]
    if len(sizes) == 1:
        return cells["verdict"].iloc[0]
    return "; ".join(f"{verdict} at TP={' and '.join(map(str, tps))}" for verdict, tps in sizes)


def _link(finding: Finding) -> str:
    return f'<a href="#{_anchor(finding)}">{_title(finding)}</a>'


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


def _row(architecture: str, cells: pd.DataFrame | None) -> str:
    verdict = _verdict(cells)
    links = [f"{_link(finding)} ({finding.kind})" for finding in findings_of(architecture)]
    if CANNOT_RUN in verdict:
        links.append('<a href="#cannot-run">Why it cannot run</a>')
    return _table_row(architecture, verdict, links, command_for(architecture))


def directory(cells: pd.DataFrame | None, caption: str) -> None:
    """A row for every committed config. `cells` comes from `survey`, and may hold only some of them, or be None."""
    ran = {} if cells is None else dict(list(cells.groupby("architecture")))
    rows = [_row(architecture, ran.get(architecture)) for architecture in NAMES]
    _show_rows(rows, caption, "\n".join(f"{name}: {_verdict(ran.get(key))}" for key, name in NAMES.items()))


def _explanations(row: Row) -> list[str]:
    if row["verdict"] == Verdict.INCONCLUSIVE:
        return ['<a href="#cannot-run">Why it has no verdict</a>']
    if not row["verdict"].is_fault:
        return []
    links = {finding.title: _link(finding) for finding in FINDINGS}
    return [
        links.get(blame.title, f'<a href="#at-fault">{html.escape(blame.title)}</a>') + f" (at fault: {blame.at_fault})"
        for blame in blames_of(row["architecture"])
    ]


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
