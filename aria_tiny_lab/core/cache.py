"""The cache: built models, and whatever pip fetches, kept outside the repository.

A folder arrives in the cache whole, but a cleaner of old files or an interrupted `rm` can empty it later. So a fetched
folder holds a list of its files, and one that no longer agrees with its list is built again.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.files import cache_dir
from aria_tiny_lab.core.progress import progress, quiet_transformers

_CONTENTS = ".contents.json"
_WRONG_HASH = "DO NOT MATCH THE HASHES"
_FULL_DISK = "No space left on device"
_NOT_FOUND = "No matching distribution"  # which is also how a lost connection ends
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # a notebook's kernel asks every program for coloured text


def cached(key: str, build: Callable[[Path], None], part: str = "models", doing: str = "") -> Path:
    """The folder for `key`, built if it is missing. Change the key whenever `build` would write something else."""
    folder = cache_dir(part) / key
    if folder.is_dir():
        return folder
    partial = folder.with_name(f".{key}.partial")
    with FileLock(cache_dir("locks") / key):
        if not folder.is_dir():  # another builder may have finished while this one waited
            shutil.rmtree(partial, ignore_errors=True)  # left by a builder that was killed
            try:
                partial.mkdir()
                with progress(None, doing or f"Building {key}"), quiet_transformers():
                    build(partial)
                partial.rename(folder)
            except (OSError, SafetensorError) as error:
                raise LabError(f"Cannot build {folder}: {one_line(error)}") from error
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def _why_pip_failed(errors: str) -> str:
    if _WRONG_HASH in errors:
        return "the download does not have the hash that is pinned, so it was thrown away"
    if _FULL_DISK in errors:
        return "the disk is full. Make room, or set ARIA_LAB_CACHE to a folder on another disk"
    last_line = one_line(_COLOUR.sub("", errors).strip().rpartition("\n")[2].removeprefix("ERROR: "), 200)
    return f"{last_line}. Check the network, and pip's index settings" if _NOT_FOUND in last_line else last_line


def pip(*arguments: str, show: bool = False, environment: dict[str, str] | None = None) -> str:
    """Run pip, which knows the user's index and credentials. With `show`, a terminal sees its progress bar."""
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments]
    done = subprocess.run(
        command,
        env=os.environ | (environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr if show and sys.stderr.isatty() else subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise OSError(_why_pip_failed(done.stderr))
    return done.stdout or ""


def list_contents(folder: Path, key: str) -> None:
    """Record the size of each file. Byte code is left out, because Python rewrites it as it likes."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc" and path.name != _CONTENTS]
    sizes = {str(path.relative_to(folder)): path.lstat().st_size for path in files}
    (folder / _CONTENTS).write_text(json.dumps({"key": key, "sizes": sizes}), "utf-8")


def is_intact(folder: Path) -> bool:
    """Whether the folder was built under this name, and still has every file at its first size."""
    try:
        contents = json.loads((folder / _CONTENTS).read_text("utf-8"))
        same_sizes = (os.lstat(f"{folder}/{name}").st_size == size for name, size in contents["sizes"].items())
        return contents["key"] == folder.name and all(same_sizes)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def intact(key: str, build: Callable[[Path], None], part: str, doing: str) -> Path:
    """The cache's folder for `key`. `build` fills it if it is missing or damaged, and `doing` is shown meanwhile."""

    def build_and_list(partial: Path) -> None:
        build(partial)
        list_contents(partial, key)

    folder = cache_dir(part) / key
    if is_intact(folder):
        return folder
    try:
        with FileLock(cache_dir("locks") / f"{key}.repair"):
            if folder.exists() and not is_intact(folder):  # another process may have mended it while this one waited
                shutil.rmtree(folder)
            return cached(key, build_and_list, part, doing)
    except OSError as error:
        raise LabError(f"Cannot build {folder}: {one_line(error)}") from error
