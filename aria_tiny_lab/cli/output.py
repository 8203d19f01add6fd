"""A command's result as text, as JSON and as files."""

import json
import math
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aria_tiny_lab.errors import printable
from aria_tiny_lab.files import atomic_path

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass
class Result:
    lines: list[str]
    data: dict[str, Any]  # the JSON
    figure: Callable[[], "Figure"] | None = None
    status: int = 0
    tables: dict[str, "pd.DataFrame"] = field(default_factory=dict)  # each is saved as CSV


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


def _save(result: Result, document: str, folder: Path, name: str) -> None:
    from aria_tiny_lab.style import png

    files = {f"{name}.json": f"{document}\n".encode()}
    for key, frame in result.tables.items():
        files[f"{name}_{key}.csv"] = frame.map(_csv_cell).to_csv(index=False).encode()
    if result.figure:
        files[f"{name}.png"] = png(result.figure())
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        with atomic_path(folder / file) as partial:
            partial.write_bytes(content)


def deliver(result: Result, options: Namespace) -> int:
    document = json.dumps(_plain({"format_version": 1} | result.data), indent=1)
    try:
        print(document if options.json else "\n".join(map(printable, result.lines)), file=options.stdout, flush=True)
    except BrokenPipeError:  # `| head` has read enough, which changes neither the files nor the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), options.stdout.fileno())
    if options.out:
        _save(result, document, options.out, options.command)
    return result.status
