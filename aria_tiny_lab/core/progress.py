"""What is shown while work goes on: our own progress bars, and none of transformers' output.

A bar goes to standard error in a terminal. In a notebook it is an output that empties itself when the work is done.
"""

import html
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

from tqdm import tqdm

_bars: WeakSet[tqdm] = WeakSet()


class _CellOutput:
    """A file for tqdm. What a notebook's standard error is sent stays in the page, and an updated display does not."""

    def __init__(self) -> None:
        from IPython.display import display

        self.handle = display({"text/html": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        self.handle.update({"text/html": f"<pre>{html.escape(text.strip())}</pre>" if text.strip() else ""}, raw=True)

    def flush(self) -> None:
        pass


def progress(items: Iterable[Any] | None, what: str, **options: Any) -> tqdm:
    """A bar over `items`. With None, the time that a `with` block has taken."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        options["file"] = _CellOutput()
    if items is None and "total" not in options:
        options["bar_format"] = "{desc}: {elapsed}"
    bar = tqdm(items, what, leave=False, **options)
    _bars.add(bar)
    return bar


def clear_bars() -> None:
    """An error leaves its loop's bar on the screen, where the message would join it."""
    for bar in list(_bars):
        bar.close()


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No warnings and no bars, and the caller's settings back afterwards. The hub's download bars are left alone."""
    from transformers import logging

    with ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        before = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
        restore.callback(logging.set_tqdm_hook, before)
        yield
