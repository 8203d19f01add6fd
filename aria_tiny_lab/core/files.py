"""Reading users' text, writing files whole or not at all, and where the cache and the data live."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from aria_tiny_lab.core.errors import LabError

DATA = Path(__file__).parent.parent / "data"
Kind = TypeVar("Kind")


def cache_dir(part: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aria-tiny-lab"
    folder = Path(os.environ.get("ARIA_LAB_CACHE") or default).expanduser().absolute() / part
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LabError(f"Cannot create the cache {folder}: {error.strerror}. Set ARIA_LAB_CACHE.") from error
    return folder


def read_text(path: str | os.PathLike, max_bytes: int) -> str:
    """A file as editors and shells save it: UTF-8, -16 or -32, with any line ending."""
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > max_bytes:
        raise LabError(f"{path} is too long: the limit is {max_bytes / 2**20:g} MiB. Use a part of it.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise LabError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise LabError(f"{path} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def checked(kind: type[Kind], fields: object) -> Kind:
    """Make parsed JSON into a value of `kind`. A ValueError names the first field that does not fit."""
    from pydantic import ValidationError  # which takes a tenth of a second to import

    try:
        return _schema_of(kind).validate_python(fields)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(step) for step in first["loc"] if str(step).isidentifier() or isinstance(step, int))
        problem = first["msg"].removeprefix("Value error, ")
        raise ValueError(f"{where}: {problem}" if where else problem) from None


@cache
def _schema_of(kind: type) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def require_writable(folder: Path) -> None:
    """To fail before the work, and not after it. The folder need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        with tempfile.TemporaryFile(dir=existing) as probe:  # permissions do not tell of a full or read-only disk
            probe.write(b"-")
    except OSError as error:
        raise LabError(f"Cannot save into {folder}: {existing} is not a folder that you can write to.") from error


def require_file_writable(path: Path) -> None:
    if path.is_dir():
        raise LabError(f"{path} is a folder. Name the trace's file.")
    require_writable(path.parent)


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a neighbour of `path` to write to. It takes the place of `path` only if the block succeeds."""
    path = Path(path)
    partial = path.with_name(f".{path.stem}.{secrets.token_hex(4)}{path.suffix}")
    try:
        partial.touch(exist_ok=False)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise LabError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if partial.exists():
            partial.unlink()
