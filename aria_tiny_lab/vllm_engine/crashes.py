"""The exception that ended a server. It is raised in a process of vLLM's own, which logs it and hands it to nobody.

So each process keeps the last exception that it logged as an error, in a file of the ranks' shared folder.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from aria_tiny_lab.core.errors import one_line


def keep(folder: Path, error: BaseException) -> None:
    with suppress(OSError):
        (folder / f"crash-{os.getpid()}").write_text(one_line(error), "utf-8")


def keep_logged_errors(folder: Path) -> None:
    """In this process and in those that it forks. Unlike a handler, this outlasts a new set-up of logging."""
    make_record = logging.getLogRecordFactory()

    def keeping(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.levelno >= logging.ERROR and record.exc_info and record.exc_info[1]:
            keep(folder, record.exc_info[1])
        return record

    logging.setLogRecordFactory(keeping)


def cause(folder: Path, server: int) -> str | None:
    """That of the first process to fail. The `server` process comes last, since it echoes its engine's failure."""
    files = sorted(folder.glob("crash-*"), key=lambda file: (file.name == f"crash-{server}", file.stat().st_mtime_ns))
    return files[0].read_text("utf-8") if files else None
