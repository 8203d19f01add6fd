"""Reading users' text, writing files whole or not at all, and where the cache and the data live."""

import codecs
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aria_tiny_lab.errors import LabError

DATA = Path(__file__).parent / "data"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def cache_dir(part: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aria-tiny-lab"
    folder = Path(os.environ.get("ARIA_LAB_CACHE") or default).expanduser().absolute() / part
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LabError(f"Cannot create the cache {folder}: {error.strerror}. Set ARIA_LAB_CACHE.") from error
    return folder


def read_text(path: str | Path, max_bytes: int) -> str:
    """A file as editors and shells save it: UTF-8, or UTF-16 or -32 with a byte-order mark; any line ending."""
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise LabError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > max_bytes:
        raise LabError(f"{path} is too long: the limit is {max_bytes / 2**20:g} MiB. Use a part of it.")
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise LabError(f"{path} is not UTF-8 or UTF-16 text (byte {error.start}). Save it as UTF-8.") from error
    if "\0" in text:
        raise LabError(f"{path} holds NUL bytes: it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
