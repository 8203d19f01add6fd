"""What a chapter puts on its page. It looks the same in JupyterLab and in the book, and needs no network.

Captions are ours and may hold HTML. Tables may hold a model's text, so they are escaped. A claim that fails stops a
build. In a learner's kernel it says what no longer holds, and the chapter goes on.
"""

import base64
import html
import inspect
import os
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import starmap, zip_longest
from pathlib import Path
from types import TracebackType
from typing import Any

import pandas as pd
from huggingface_hub.utils import disable_progress_bars, logging as hub_logging
from IPython import get_ipython
from IPython.display import Markdown, display
from matplotlib.figure import Figure

from aria_tiny_lab.core.devices import gpu_count
from aria_tiny_lab.core.errors import LabError, one_line, printable
from aria_tiny_lab.core.style import image_tag, png
from aria_tiny_lab.vllm_engine.engine import why_not

_LONGEST_FIGURE, _SENTENCE = 36, 50  # characters
_COLUMNS_ON_A_PHONE = 2  # of sentences
_TABLE_STYLE = """<style>
.lab-table table.dataframe :is(td, th) { text-align: left; max-width: none; }
.lab-table table.dataframe td.lab-figure { white-space: nowrap; }
.lab-table table.dataframe tr.lab-highlight td { background: #e69f0055; font-weight: 700; }
</style>"""

STRICT = "ARIA_LAB_STRICT"
ANCHORS = "anchors"  # in a table's `attrs`: for the text of a row's first cell, the name by which links reach that row


# The hub's bars and its advice would stay in the page.
disable_progress_bars()
hub_logging.set_verbosity_error()


def show_html(markup: str, plain: str, name: str | None = None, **more: str) -> None:
    glued = {"scrapbook": {"name": name, "mime_prefix": ""}} if name else {}
    display({"text/html": markup, "text/plain": plain, **more}, raw=True, metadata=glued)


def say(text: str) -> None:
    """A paragraph of Markdown whose numbers were computed. Never pass it a model's or a user's text."""
    display(Markdown(inspect.cleandoc(text)))


def note(text: str) -> None:
    """Plain text, set apart."""
    show_html(f'<p class="lab-note"><em>{html.escape(printable(text))}</em></p>', text)


@contextmanager
def optional(what: str, required: bool = False) -> Iterator[None]:
    """A further series, such as a real checkpoint. If it cannot run or disagrees, the page says so and goes on."""
    try:
        yield
    except Exception as error:  # a real kernel or a large model can fail in any way
        if required:
            raise
        reason = str(error).partition("\n")[0].replace(str(Path.home()), "~")
        if isinstance(error, AssertionError):
            note(f"Here, {what} does not agree with this chapter. {reason}")
        else:
            why = reason if isinstance(error, LabError) else f"It raised {type(error).__name__}: {reason}"
            note(f"Not run here: {what}. {why}")


def in_vllm(what: str) -> AbstractContextManager[None]:
    """vLLM is held to the chapter's claims where it has been tested, which is one release on a CPU."""
    return optional(what, required=not why_not() and not gpu_count())


def source(*definitions: Any) -> None:
    """The package's own code, so that what the page shows is what ran."""
    code = "\n\n".join(textwrap.dedent(inspect.getsource(definition)) for definition in definitions)
    display(Markdown(f"```python\n{code}```"))


def _cell(value: Any) -> str:
    if value is None or value is pd.NA or value != value:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:z.4g}"
    return printable(str(value))


def _breakable(text: str) -> str:
    """A name may break after a dot, and garbage anywhere. The mark is a character that `printable` spells out."""
    text = re.sub(r"(?<=\w[._])(?=[a-zA-Z_]\w{3})", "\u200b", text) if len(text) > 24 else text
    return re.sub(r"([^\s\u200b]{20})(?=[^\s\u200b]{4})", "\\1\u200b", text)


def _table_cell(column: object, text: str) -> str:
    """Figures stay together, such as a rate and its interval. Words may wrap."""
    label = f'data-label="{html.escape(str(column))}"'
    if not re.search("[a-zA-Z]{2}", text) and len(text) < _LONGEST_FIGURE:
        return f'<td {label} class="lab-figure">{html.escape(text)}</td>'
    words = html.escape(_breakable(text)).replace("\u200b", "<wbr>")
    return f"<td {label}>{words}</td>"


def _table_row(texts: pd.Series, highlighted: bool, anchors: dict[str, str]) -> str:
    attributes = ' class="lab-highlight"' if highlighted else ""
    if anchor := anchors.get(texts.iloc[0]):
        attributes += f' id="{html.escape(anchor)}"'
    return f"<tr{attributes}>" + " ".join(starmap(_table_cell, texts.items())) + "</tr>"


def _is_wordy(cells: pd.DataFrame) -> bool:
    """Then a phone shows each row as a card, with its cells one under another."""
    return len(cells.columns) > _COLUMNS_ON_A_PHONE and any(len(text) > _SENTENCE for text in cells.to_numpy().flat)


def table(
    frame: pd.DataFrame, caption: str, formats: dict[Any, str] | None = None, highlight: Sequence[bool] = ()
) -> None:
    """The caption says what the table shows, and whether it is measured, emulated or published.

    A named index is shown. `highlight` says of each row whether it should stand out.
    """
    anchors = frame.attrs.get(ANCHORS, {})
    frame = frame.reset_index(drop=not any(frame.index.names)).rename_axis(columns=None)
    cells = frame.astype(object).map(_cell)
    for column, pattern in (formats or {}).items():
        cells[column] = [pattern.format(value) if _cell(value) else "" for value in frame[column]]
    head = " ".join(f"<th>{html.escape(str(name))}</th>" for name in cells.columns)
    rows = [row for _, row in cells.iterrows()]
    body = "\n".join(_table_row(row, marked, anchors) for row, marked in zip_longest(rows, highlight))
    kind = "dataframe lab-wordy" if _is_wordy(cells) else "dataframe"
    grid = f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    # The two "ignore" classes keep dollars in a model's text from being typeset.
    box = f'<div class="lab-table tex2jax_ignore mathjax_ignore" style="overflow-x:auto" tabindex="0">{grid}</div>'
    show_html(f"{_TABLE_STYLE}<figure>{box}<figcaption>{caption}</figcaption></figure>", cells.to_string(index=False))


def show(figure: Figure, caption: str, alt: str, name: str | None = None) -> None:
    """With a `name`, other pages of the book can show the figure too."""
    markup = f"<figure>{image_tag(figure, alt)}<figcaption>{caption}</figcaption></figure>"
    show_html(markup, alt, name, **{"image/png": base64.b64encode(png(figure, 70)).decode()})


def choices(question: str, answers: dict[str, str]) -> None:
    """A question that a published page can answer: each choice opens to show its reply."""
    parts = (
        f"<details><summary>{html.escape(a)}</summary><p>{html.escape(b)}</p></details>" for a, b in answers.items()
    )
    show_html(f'<div class="lab-choices"><p>{html.escape(question)}</p>{"".join(parts)}</div>', question)


def range_input(label: str, frames: dict[str, str], start: int = 0) -> str:
    """A control that shows one of several pieces of HTML. They are made beforehand: a published page has no kernel."""
    values = [html.escape(value) for value in frames]
    pieces = "".join(
        f'<div data-value="{value}"{" hidden" * (index != start)}>{markup}</div>'
        for index, (value, markup) in enumerate(zip(values, frames.values(), strict=True))
    )
    script = (
        "const box=this.closest('figure');box.querySelectorAll('[data-value]').forEach((frame,i)=>{"
        "frame.hidden=i!=this.value;if(!frame.hidden)box.querySelector('output').value=frame.dataset.value})"
    )
    control = (
        f'<input type="range" min="0" max="{len(values) - 1}" value="{start}" autocomplete="off" oninput="{script}">'
    )
    return f"<label>{html.escape(label)} {control} <output>{values[start]}</output></label>{pieces}"


def slider(label: str, frames: dict[Any, Figure], caption: str, alt: str, start: int = 0) -> None:
    """A range input over figures."""
    images = {str(value): image_tag(figure, f"{alt} ({label}: {value})", 100) for value, figure in frames.items()}
    control = range_input(label, images, start)
    show_html(f'<figure class="lab-slider">{control}<figcaption>{caption}</figcaption></figure>', alt)


def _is_strict() -> bool:
    return os.environ.get(STRICT) == "1"


@contextmanager
def claim(sentence: str) -> Iterator[None]:
    """Holds the assertions behind `sentence`, and after them any prose that rests on it."""
    try:
        yield
    except (AssertionError, LookupError) as error:
        if _is_strict():
            raise AssertionError(f"The claim that {sentence} fails. {error}".strip()) from error
        if isinstance(error, AssertionError):
            note(f"With these values, it no longer holds that {sentence}.")
        else:
            note(f"These values leave out a run that is needed to show that {sentence}.")


def _explain(shell: Any, kind: type, error: Exception, frames: TracebackType, **_: Any) -> None:
    sys.last_type, sys.last_value, sys.last_traceback = kind, error, frames  # what %tb and %debug read
    if isinstance(error, LabError):
        note(one_line(str(error), 800))
        return
    in_cells = [frame for frame in traceback.extract_tb(frames) if shell.compile.format_code_name(frame.filename)]
    where = f" at “{in_cells[-1].line}”" if in_cells else ""
    advice = "Run the cells above first, or check the name." if isinstance(error, NameError) else ""
    note(f"This cell stopped{where}, with {one_line(error).rstrip('.')}. {advice} For more, run %tb in a new cell.")


@dataclass
class _Interruptions:
    """An interrupted cell leaves its results unset, or at their old values, and the next cell would use those."""

    unfinished: str | None = None  # the code of the last cell that ran, if it was interrupted

    def before_cell(self, cell: Any) -> None:
        if self.unfinished not in (None, cell.raw_cell):
            note("The last cell that you ran was interrupted, and did not finish. Run it again if this one needs it.")

    def after_cell(self, result: Any) -> None:
        interrupted = isinstance(result.error_in_exec, KeyboardInterrupt)
        self.unfinished = result.info.raw_cell if interrupted else None


_interruptions = _Interruptions()


def explain_errors() -> None:
    """In a learner's kernel, a cell that fails says why in a sentence. It still stops Run All."""
    if not _is_strict():
        shell = get_ipython()
        shell.set_custom_exc((Exception,), _explain)
        shell.events.register("pre_run_cell", _interruptions.before_cell)
        shell.events.register("post_run_cell", _interruptions.after_cell)
