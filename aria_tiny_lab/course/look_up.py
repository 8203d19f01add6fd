"""The table in which a reader looks up a model: for each architecture, the gravest verdict of any saved survey."""

import html
import re
import tomllib
from dataclasses import dataclass

from transformers.models.auto import modeling_auto

from aria_tiny_lab.course.page import show_html
from aria_tiny_lab.course.survey_pages import finding_anchor, finding_title, reason_anchor
from aria_tiny_lab.tool.findings import BY_GRAVITY, Verdict
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.survey.findings import cited_in, seen_in
from aria_tiny_lab.tool.survey.results import Results

NAMES: dict[str, str] = tomllib.loads((CONFIGS / "names.toml").read_text("utf-8"))
_CLASSES = (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_HEADERS = ("architecture", "gravest verdict", "findings", "to see it")
_STYLE = """<style>
.lab-directory table :is(td, th) { text-align: left; vertical-align: top; max-width: none; }
.lab-directory td:first-child { overflow-wrap: anywhere; min-width: 7rem; }
.lab-directory tr[hidden] { display: none !important; }
.lab-directory .lab-table { max-height: 30rem; overflow: auto; }
.lab-directory pre { user-select: all; }
.lab-directory pre span { white-space: nowrap; }
</style>"""


@dataclass(frozen=True)
class Entry:
    """What one run says of one architecture."""

    architecture: str
    run: Results

    @property
    def verdict(self) -> Verdict:
        return self.run.rows[self.architecture]["verdict"]

    @property
    def release(self) -> str:
        return self.run.settings["versions"]["vllm"]

    @property
    def command(self) -> str:
        """It names the first workload that gave this verdict."""
        tried = self.run.rows[self.architecture]["workloads"]
        workload = next((name for name, verdict in tried.items() if verdict == self.verdict), "single")
        options = f"--vllm {self.release} --tp {self.run.settings['tp']} --workload {workload}"
        return f"aria-lab survey {self.architecture} {options}"


def entries_of(architecture: str, runs: list[Results]) -> list[Entry]:
    """The gravest comes first. Among equals, the order of the runs is kept."""
    entries = [Entry(architecture, run) for run in runs if architecture in run.rows]
    return sorted(entries, key=lambda entry: BY_GRAVITY.index(entry.verdict), reverse=True)


def _verdict_cell(entries: list[Entry]) -> str:
    gravest = entries[0]
    text = f"{gravest.verdict} in vLLM {gravest.release}"
    if gravest.run.rows[gravest.architecture]["transformers_backend"]:
        text += ", which runs it in the Transformers backend"
    in_others = [entry for entry in entries if entry.release != gravest.release]
    if in_others and in_others[0].verdict != gravest.verdict:
        text += f" ({in_others[0].verdict} in {in_others[0].release})"
    return html.escape(text)


def _findings_cell(entries: list[Entry]) -> str:
    architecture = entries[0].architecture
    if entries[0].verdict == Verdict.INCONCLUSIVE:
        return f'<a href="#{html.escape(reason_anchor(architecture))}">Why it has no verdict</a>'
    if not entries[0].verdict.is_fault:
        return "none"
    causes = {cause.title: cause for cause in [*seen_in(architecture), *cited_in(architecture)]}
    links = [
        f'<a href="#{finding_anchor(cause)}">{finding_title(cause)}</a> (at fault: {cause.at_fault})'
        for cause in causes.values()
    ]
    return "<br>".join(links) or "The cause is not known."


def _command_cell(command: str) -> str:
    unbroken = " ".join(f"<span>{html.escape(word)}</span>" for word in command.split())
    return f'<div class="highlight"><pre>{unbroken}</pre></div>'


def _names_of(architecture: str) -> list[str]:
    """Its everyday names, its type, and the classes that a config.json may name."""
    classes = [known[architecture] for known in _CLASSES if architecture in known]
    return [*NAMES.get(architecture, architecture).split(", "), architecture, *classes]


def _table_row(entries: list[Entry]) -> str:
    architecture = entries[0].architecture
    name = f"<b>{html.escape(NAMES.get(architecture, architecture))}</b>"
    findings = _findings_cell(entries)
    columns = name, _verdict_cell(entries), findings, _command_cell(entries[0].command)
    cells = [f'<td data-label="{header}">{text}</td>' for header, text in zip(_HEADERS, columns, strict=True)]
    names = html.escape("|".join(_names_of(architecture)))
    words = html.escape(f"{entries[0].verdict}|{re.sub('<.*?>', '', findings)}")
    anchor = html.escape(f"model-{architecture}")
    return f'<tr id="{anchor}" data-names="{names}" data-words="{words}">{" ".join(cells)}</tr>'


def run_directory(run: Results, caption: str, *more: Results) -> None:
    """A row for every architecture in any of these runs of `aria-lab survey`."""
    runs = [run, *more]
    found = [entries_of(name, runs) for name in sorted({name for each in runs for name in each.rows})]
    head = " ".join(f"<th>{header}</th>" for header in _HEADERS)
    # The script is in an attribute, where it runs in JupyterLab as it does in the book.
    script = html.escape((CONFIGS / "filter.js").read_text("utf-8"))
    markup = f"""{_STYLE}<figure class="lab-directory">
<label>Filter <input type="search" placeholder="a model or a verdict" autocomplete="off" oninput="{script}">
<output>{len(found)} of {len(found)}</output></label>
<div class="lab-table" tabindex="0"><table class="lab-wordy">
<thead><tr>{head}</tr></thead><tbody>{"".join(map(_table_row, found))}</tbody></table></div>
<figcaption>{caption}</figcaption></figure>"""
    show_html(markup, "\n".join(f"{gravest.architecture}: {gravest.verdict}" for gravest, *_ in found))
