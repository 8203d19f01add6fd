"""A chapter's claims stop a build when they fail. In a learner's kernel they say what no longer holds, and go on."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from IPython import get_ipython

from aria_tiny_lab.course.page import note
from aria_tiny_lab.errors import LabError, one_line

STRICT = "ARIA_LAB_STRICT"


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


def explain_errors() -> None:
    """In a learner's kernel, a cell that fails says why in a sentence. It still stops Run All."""
    if not _is_strict():
        get_ipython().set_custom_exc((Exception,), _explain)
