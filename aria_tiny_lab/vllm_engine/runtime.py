"""Which vLLM runs, under which interpreter: the installed one, a release from the cache, or another environment's.

This file imports no torch, so that a command can have vLLM imported while it is still starting.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from aria_tiny_lab.core.cache import cached
from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.processes.ranks import Interpreter
from aria_tiny_lab.core.versions import version_of
from aria_tiny_lab.vllm_engine import cpu, releases

_PACKAGE = Path(__file__).parent.parent
_OLDEST_PYTHON = [3, 11]
_IMPORT = re.compile(r"^\s*(?:import|from) (\w+)", re.MULTILINE)
_PROBE_SECONDS = 60
_PROBE = """
import importlib.metadata as metadata, importlib.util, json, sys
packages = {}
for package in metadata.distributions():
    packages.setdefault(str(package.metadata["Name"]).lower().replace("_", "-"), package)
vllm = importlib.util.find_spec("vllm") and packages.get("vllm")
print(json.dumps({
    "folder": vllm and importlib.util.find_spec("vllm").submodule_search_locations[0],
    "python": sys.version_info[:2],
    "requires": vllm and (vllm.requires or []),
    "versions": {name: package.version for name, package in packages.items()},
}))
"""


def _write_bridge(folder: Path) -> None:
    (folder / _PACKAGE.name).symlink_to(_PACKAGE)
    record = folder / "aria_tiny_lab-0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: aria-tiny-lab\nVersion: {version_of('aria-tiny-lab')}\n")
    (record / "entry_points.txt").write_text(f"[vllm.platform_plugins]\naria_tiny_lab = {cpu.__name__}:register\n")


def _bridge() -> Path:
    """A folder that gives another interpreter this package and its plugin, and none of our other packages."""
    which = f"{_PACKAGE} {version_of('aria-tiny-lab')}"
    return cached(f"bridge-{hashlib.sha256(os.fsencode(which)).hexdigest()[:16]}", _write_bridge, "bridges")


@dataclass(frozen=True)
class Runtime:
    python: str | None = None  # None is this interpreter
    overlay: Path | None = None

    @cached_property
    def interpreter(self) -> Interpreter:
        first = [str(self.overlay)] if self.overlay else []
        if self.python is None:
            return Interpreter(sys.executable, [*first, *Interpreter.this().path])
        users = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        return Interpreter(self.python, [*first, str(_bridge()), *filter(None, users)])

    @cached_property
    def _facts(self) -> dict[str, Any]:
        python, environment = self.interpreter.python, os.environ | self.interpreter.environment
        try:
            done = subprocess.run(
                [python, "-c", _PROBE], env=environment, input=b"", capture_output=True, timeout=_PROBE_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise LabError(f"Cannot run {python}: {one_line(getattr(error, 'strerror', 'it hangs'))}.") from error
        try:
            return dict(json.loads(done.stdout.splitlines()[-1]))
        except (IndexError, ValueError, TypeError) as error:
            said = one_line(done.stderr.decode(errors="replace").strip().rpartition("\n")[2], 200)
            raise LabError(f"{python} is not a working Python. {said}".strip()) from error

    @cached_property
    def version(self) -> str | None:
        """vLLM's, or None if there is none."""
        if self.overlay:
            return self.overlay.name
        if self.python is None:
            return version_of("vllm")
        return None if self._facts["requires"] is None else self._facts["versions"]["vllm"]

    @property
    def folder(self) -> Path | None:
        """That of vLLM's source."""
        if self == Runtime():
            spec = find_spec("vllm")
            return Path(spec.origin).parent if spec and spec.origin else None
        return Path(self._facts["folder"])

    def _pins(self) -> Iterator[tuple[Requirement, str | None]]:
        """Each package that vLLM asks for here, with the version that it has."""
        for pin in map(Requirement, self._facts["requires"] or ()):
            if pin.marker is None or pin.marker.evaluate({"extra": ""}):
                yield pin, self._facts["versions"].get(pin.name.lower().replace("_", "-"))

    def server_path(self) -> list[str]:
        """An overlay's server may import packages that the installed vLLM never needed. This fetches them."""
        if self.overlay is None:
            return []
        sources = (self.overlay / "vllm" / "entrypoints").rglob("*.py")
        imported = {name for source in sources for name in _IMPORT.findall(source.read_text("utf-8"))}
        absent = [pin for pin, have in self._pins() if not have and pin.name.replace("-", "_") in imported]
        pins = [f"{pin.name}{pin.specifier}" for pin in absent]
        return [str(releases.packages_for_server(pins, Version(self.overlay.name)))] if pins else []

    def unmet_pins(self) -> list[str]:
        """What vLLM asks for and has in another version. Packages that are absent serve only GPUs and servers."""
        if self == Runtime():
            return []
        unmet = []
        for pin, have in self._pins():
            if have and not pin.specifier.contains(have, prereleases=True):
                unmet.append(f"{pin.name}{pin.specifier} (has {have})")
        return unmet

    def notes(self) -> list[str]:
        notes = []
        version = Version(self.version or "0")
        if not releases.OLDEST <= Version(version.base_version) <= releases.NEWEST_TESTED:
            tested = f"{releases.OLDEST} to {releases.NEWEST_TESTED}"
            notes.append(f"vLLM {version} is untested: the lab was tested with {tested}.")
        if unmet := self.unmet_pins():
            notes.append(f"vLLM {version} ran with these of its pins unmet: {'; '.join(unmet)}.")
        return notes


def _other_interpreter(python: str | Path) -> Runtime:
    found = shutil.which(Path(python).expanduser() if os.sep in str(python) else python)
    if found is None:
        raise LabError(f"{str(python)!r} is not a program. Give an interpreter's path, such as .venv/bin/python.")
    runtime = Runtime(os.path.abspath(found))  # a virtual environment's link must not be followed
    if runtime.version is None:
        raise LabError(f"{python} has no vLLM. Install it there, or use --vllm VERSION.")
    if runtime._facts["python"] < _OLDEST_PYTHON:
        raise LabError("{} is Python {}.{}, and the lab needs 3.11 or later.".format(python, *runtime._facts["python"]))
    return runtime


def _verified(runtime: Runtime, version: Version) -> Runtime:
    """Ask the interpreter itself which vLLM it would import, so that no other release can run under this one's name."""
    home = runtime.overlay or Path(runtime.interpreter.python).parents[1]
    found, folder = runtime._facts["versions"].get("vllm"), runtime._facts["folder"]
    if not (folder and Path(folder).is_relative_to(home) and releases.is_release(found, version)):
        instead = f"vLLM {found} from {folder}" if folder else "no vLLM"
        raise LabError(f"vLLM {version} was asked for, and {instead} would run. Check PYTHONPATH, or delete {home}.")
    return runtime


def choose_runtime(vllm: str | None, python: str | Path | None, on_gpu: bool = False) -> Runtime:
    """A release is fetched if need be. It needs an environment of its own on a GPU, or if no vLLM is installed."""
    if vllm is not None and python is not None:
        raise LabError("Give --vllm or --python, not both: an interpreter brings its own vLLM.")
    if python is not None:
        return _other_interpreter(python)
    if vllm is None:
        return Runtime()
    version, installed = releases.parse(vllm), version_of("vllm")
    if releases.is_release(installed, version):
        return Runtime()
    if on_gpu or installed is None:
        return _verified(Runtime(str(releases.environment(version))), version)
    return _verified(Runtime(overlay=releases.overlay(version)), version)
