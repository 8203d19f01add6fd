"""The `aria-lab` command. Status 0: nothing found. 1: a fault. 2: bad input or a failed run. 3: inconclusive."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from importlib import import_module
from typing import NoReturn

from aria_tiny_lab.cli.output import deliver, require_room
from aria_tiny_lab.cli.parser import build_parser, split_flags
from aria_tiny_lab.core.program import exit_with, reporting_errors


@reporting_errors
def run(arguments: list[str] | None = None) -> int:
    own, flags = split_flags(sys.argv[1:] if arguments is None else arguments)
    options = build_parser().parse_args(own, Namespace(stdout=sys.stdout, flags=flags))
    if options.out:
        require_room(options.out, options.command)
    with redirect_stdout(sys.stderr):  # whatever a library prints, standard output holds the result alone
        module = import_module(f"{__name__}.{options.module}")  # only now, since torch takes seconds to import
        return deliver(getattr(module, options.command)(options), options)


def main() -> NoReturn:
    exit_with(run)
