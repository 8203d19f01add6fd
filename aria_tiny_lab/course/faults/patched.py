"""A copy of a vLLM release with a few lines changed, and an interpreter that imports it: a maintainer's checkout."""

import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.vllm_engine.runtime import choose_runtime

Edit = tuple[str, str, str]  # a file under vllm/, the text that stands there once, and what replaces it


def _link_entries(source: Path, copy: Path) -> None:
    copy.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name != "__pycache__":
            (copy / entry.name).symlink_to(entry)


def _apply(edit: Edit, package: Path) -> None:
    """Only the folders on the way to the file become real, so the release itself is never written to."""
    file, old, new = edit
    for parent in reversed(Path(file).parents):
        folder = package / parent
        if folder.is_symlink():
            source = folder.readlink()
            folder.unlink()
            _link_entries(source, folder)
    text = (package / file).read_text("utf-8")
    if text.count(old) != 1:
        raise LabError(f"{file} holds {old!r} {text.count(old)} times, and an edit needs it once.")
    (package / file).unlink()
    (package / file).write_text(text.replace(old, new), "utf-8")


def patched(version: str, edits: Iterable[Edit], folder: Path) -> Path:
    """Returns the interpreter, for `check(python=...)`."""
    runtime, packages = choose_runtime(version, None), folder / "packages"
    assert runtime.folder
    packages.mkdir(parents=True)
    for entry in [runtime.folder, *runtime.folder.parent.glob("vllm-*.dist-info")]:
        (packages / entry.name).symlink_to(entry)
    for edit in edits:
        _apply(edit, packages / "vllm")
    python = folder / "python"
    path = f'PYTHONPATH={shlex.quote(str(packages))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    python.write_text(f'#!/bin/sh\n{path} exec {shlex.quote(runtime.python or sys.executable)} "$@"\n')
    python.chmod(0o755)
    return python
