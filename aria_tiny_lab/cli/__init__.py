"""The `aria-lab` command. Status 0: nothing found. 1: a fault. 2: bad input or a failed run. 3: inconclusive."""

import os
import signal
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import NoReturn

from aria_tiny_lab.cli.parser import build_parser
from aria_tiny_lab.errors import LabError, one_line, printable


def _terminated(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)  # unwinding is what cleans up


def run(arguments: list[str] | None = None) -> int:
    try:
        options = build_parser().parse_args(arguments, Namespace(stdout=sys.stdout))
        with redirect_stdout(sys.stderr):  # whatever a library prints, standard output holds the result alone
            from aria_tiny_lab.cli import commands, output  # after parsing, since torch takes seconds to import

            output.prepare(options.out)
            return output.deliver(getattr(commands, options.command)(options), options)
    except KeyboardInterrupt:
        print("aria-lab: interrupted.", file=sys.stderr)
        return 130
    except Exception as error:  # Python's own status for a crash is 1, which here means "found a fault"
        if os.environ.get("ARIA_LAB_DEBUG"):
            raise
        message = str(error) if isinstance(error, LabError) else f"{one_line(error)}\nARIA_LAB_DEBUG=1 shows where."
        print("aria-lab:", "\n".join(map(printable, message.splitlines())), file=sys.stderr)
        return 2


def main() -> NoReturn:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _terminated)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run())
