"""A command's result as text, as JSON and as files."""

import json
import math
import os
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aria_tiny_lab.core.errors import LabError, printable
from aria_tiny_lab.core.files import atomic_path, require_writable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MARKDOWN, _WITH_MARKDOWN = "report.md", ("check", "bisect", "diagnose")
_TABLES = ("table", "rows", "model_rows", "all_seeds")


@dataclass
class Result:
    lines: list[str]
    data: dict[str, Any]  # the JSON
    figure: Callable[[], "Figure"] | None = None
    status: int = 0
    tables: dict[str, "pd.DataFrame"] = field(default_factory=dict)  # each is saved as CSV
    markdown: str | None = None


def _plain(value: object) -> object:
    """Strict JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, str):
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
    return value


def _own_files(folder: Path, command: str) -> list[Path]:
    """Those that the command may have saved there before."""
    names = [f"{command}.json", f"{command}.png", *(f"{command}_{table}.csv" for table in _TABLES)]
    if command in _WITH_MARKDOWN:
        names.append(_MARKDOWN)
    return [folder / name for name in names]


def require_room(folder: Path, command: str) -> None:
    """Fail before the work, and not after it."""
    require_writable(folder)
    for path in _own_files(folder, command):
        if path.is_dir():
            raise LabError(f"Cannot save into {folder}: {path.name} is a folder there.")


def _save(result: Result, document: str, folder: Path, command: str) -> None:
    """No old file is replaced until every new one is written."""
    from aria_tiny_lab.core.style import png

    files = {f"{command}.json": f"{document}\n".encode()}
    for name, frame in result.tables.items():
        files[f"{command}_{name}.csv"] = frame.map(_csv_cell).to_csv(index=False).encode()
    if result.markdown:
        files[_MARKDOWN] = result.markdown.encode()
    if result.figure:
        files[f"{command}.png"] = png(result.figure())
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as replacements:
        for name, content in files.items():
            replacements.enter_context(atomic_path(folder / name)).write_bytes(content)
    if not result.figure:
        (folder / f"{command}.png").unlink(missing_ok=True)  # it would show an earlier result


def deliver(result: Result, options: Namespace) -> int:
    document = json.dumps(_plain({"format_version": 1} | result.data), indent=1)
    try:
        print(document if options.json else "\n".join(map(printable, result.lines)), file=options.stdout, flush=True)
    except BrokenPipeError:  # `| head` has read enough, which changes neither the files nor the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), options.stdout.fileno())
    if options.out:
        _save(result, document, options.out, options.command)
    return result.status
