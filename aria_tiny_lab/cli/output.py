"""A command's result as text, as JSON and as files."""

import json
import math
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from aria_tiny_lab.errors import LabError, printable
from aria_tiny_lab.files import atomic_path


@dataclass
class Result:
    lines: list[str]
    data: dict[str, Any]  # a DataFrame here becomes a list of rows in JSON, and a CSV file
    figure: Callable[[], Any] | None = None
    status: int = 0
    saved_only: dict[str, pd.DataFrame] = field(default_factory=dict)


def columns(frame: pd.DataFrame, formats: dict[str, str]) -> list[str]:
    """The columns in `formats` as aligned lines. Text goes on the left, and numbers on the right."""
    parts = []
    for name, pattern in formats.items():
        cells = [name, *(printable(pattern.format(value)) for value in frame[name])]
        pad = str.rjust if pd.api.types.is_numeric_dtype(frame[name]) else str.ljust
        parts.append([pad(cell, max(map(len, cells))) for cell in cells])
    return ["  ".join(row).rstrip() for row in zip(*parts, strict=True)]


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they become null."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, str):
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
    return value


def prepare(folder: Path | None) -> None:
    """Fail before the work, not after it."""
    if folder:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise LabError(f"Cannot save into {folder}: {existing} is not a folder that you can write to.")


def _save(result: Result, document: str, folder: Path, name: str) -> None:
    from aria_tiny_lab.style import png

    files = {f"{name}.json": f"{document}\n".encode()}
    for key, frame in (result.data | result.saved_only).items():
        if isinstance(frame, pd.DataFrame):
            files[f"{name}_{key}.csv"] = frame.map(_csv_cell).to_csv(index=False).encode()
    if result.figure:
        files[f"{name}.png"] = png(result.figure())
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        with atomic_path(folder / file) as partial:
            partial.write_bytes(content)


def deliver(result: Result, options: Namespace) -> int:
    document = json.dumps({"format_version": 1} | _plain(result.data), indent=1)
    try:
        print(document if options.json else "\n".join(map(printable, result.lines)), file=options.stdout, flush=True)
    except BrokenPipeError:  # `| head` has read enough, which changes neither the files nor the status
        os.dup2(os.open(os.devnull, os.O_WRONLY), options.stdout.fileno())
    if options.out:
        _save(result, document, options.out, options.command)
    return result.status
