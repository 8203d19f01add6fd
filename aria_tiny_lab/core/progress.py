"""What is shown while work goes on: our own progress bars, and none of transformers' output.

A bar goes to standard error in a terminal. In a notebook it is an output that empties itself when the work is done.
A log gets a whole line, and then one every half minute.
"""

import html
import math
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

from tqdm import tqdm

_TICK_SECONDS, _LOG_SECONDS = 1, 30
_SHORT_SECONDS = 2  # a phase that ends sooner shows nothing
_bars: WeakSet[tqdm] = WeakSet()


class _CellOutput:
    """A file for tqdm. What a notebook's standard error is sent stays in the page, and an updated display does not."""

    def __init__(self) -> None:
        self.handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        shown = {"text/html": f"<pre>{html.escape(text.strip())}</pre>" if text.strip() else ""}
        if self.handle:
            self.handle.update(shown, raw=True)
        elif text.strip():
            self.handle = display(shown, raw=True, display_id=True)

    def flush(self) -> None:
        pass


class _LogLines:
    """A file for tqdm, where nothing can be drawn over."""

    def __init__(self) -> None:
        self.last = -math.inf

    def write(self, text: str) -> None:
        if text.strip() and time.monotonic() - self.last >= _LOG_SECONDS:
            self.last = time.monotonic()
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def _keep_time(bar: tqdm) -> None:
    """The work may be one long call, which cannot update its own bar."""
    while not bar.disable:
        time.sleep(_TICK_SECONDS)
        bar.update(0)


def progress(items: Iterable[Any] | None, what: str, **options: Any) -> tqdm:
    """A bar over `items`. With None, the time that a `with` block has taken."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        options |= {"file": _CellOutput(), "position": 0}
    elif not sys.stderr.isatty():
        options |= {"file": _LogLines(), "position": 0}
    is_a_clock = items is None and "total" not in options
    if is_a_clock:
        options |= {"bar_format": "{desc}: {elapsed}", "miniters": 0}
    bar = tqdm(items, what, leave=False, **options)
    _bars.add(bar)
    if is_a_clock:
        threading.Thread(target=_keep_time, args=(bar,), daemon=True).start()
    return bar


def phase(what: str) -> tqdm:
    """For a `with` block that may take long."""
    return progress(None, what, delay=_SHORT_SECONDS)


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
