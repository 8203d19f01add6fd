"""How the package's programs end: an error is one message and status 2, and a signal unwinds, which cleans up."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from functools import wraps
from typing import NoReturn, ParamSpec

from aria_tiny_lab.core.errors import LabError, one_line, printable
from aria_tiny_lab.core.progress import clear_bars

Arguments = ParamSpec("Arguments")
_FAILED, _SIGNALLED = 2, 128
# At Python's own 700, a sixth of the time to import torch and transformers goes into looking for garbage.
OBJECTS_BETWEEN_COLLECTIONS = 20_000


def _say(message: str) -> None:
    clear_bars()
    print("aria-lab:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)


def reporting_errors(run: Callable[Arguments, int]) -> Callable[Arguments, int]:
    @wraps(run)
    def reporting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> int:
        try:
            return run(*args, **kwargs)
        except KeyboardInterrupt:
            _say("interrupted.")
            return _SIGNALLED + signal.SIGINT
        except Exception as error:  # Python's own status for a crash is 1, which here means "found a fault"
            if os.environ.get("ARIA_LAB_DEBUG"):
                raise
            message = str(error) if isinstance(error, LabError) else f"{one_line(error)}\nARIA_LAB_DEBUG=1 shows where."
            _say(message)
            return _FAILED

    return reporting


def unwind_on(*signals: signal.Signals) -> None:
    for each in signals:
        if signal.getsignal(each) != signal.SIG_IGN:
            signal.signal(each, lambda number, _: sys.exit(_SIGNALLED + number))


def exit_with(run: Callable[[], int]) -> NoReturn:
    unwind_on(signal.SIGTERM, signal.SIGHUP)
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = run()
    gc.freeze()  # or Python would spend a second looking for garbage as it ends
    sys.exit(status)
