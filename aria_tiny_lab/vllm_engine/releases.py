"""vLLM's official releases, fetched into the cache. The user's environment is never changed.

On a CPU a release is an *overlay*: the wheel without its compiled libraries, put in front of this environment's
packages. A GPU needs those libraries and the torch that they were built for, so there a release gets an environment.
"""

import hashlib
import re
import subprocess
import sys
import tempfile
import venv
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from aria_tiny_lab.core.cache import intact, is_intact, pip
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.files import cache_dir

OLDEST, NEWEST_TESTED = Version("0.24.0"), Version("0.36.0")
LATEST = "latest"
_PART = "vllm"  # of the cache
_WITH_GPU, _FOR_SERVER = "+gpu", "+server"
_VERSION = re.compile(r"v?[0-9]{1,4}\.[0-9]{1,4}(\.[0-9]{1,4}){0,2}((a|b|rc|\.post)[0-9]{1,4})?")
_COMPILED = re.compile(r"\.(so|cubin)(\.[0-9.]+)?$")
_WHEELS_ONLY = ("--only-binary=vllm", "--no-cache-dir")


@cache
def published() -> list[Version]:
    """Every release that the lab can run, oldest first."""
    try:
        listing = pip("index", "versions", "vllm", "--retries=1", "--only-binary=vllm")
    except OSError as error:
        raise LabError(f"Cannot list vLLM's releases ({error}). Check the network, or name a cached one.") from error
    names = listing.partition("Available versions:")[2].partition("\n")[0].split(",")
    return sorted(version for version in map(Version, names) if version >= OLDEST)


def parse(text: str) -> Version:
    """Only what this returns ever reaches pip."""
    text = text.strip().lower()
    if text == LATEST:
        return published()[-1]
    if not _VERSION.fullmatch(text):
        raise LabError(f"{text!r} is not a version of vLLM. Give one such as {NEWEST_TESTED}, or {LATEST}.")
    version = Version(text)
    if len(version.release) == 2 and not (version.pre or version.is_postrelease):
        version = Version(f"{version}.0")
    if version < OLDEST:
        raise LabError(f"vLLM {version} is too old: the lab runs {OLDEST} and later.")
    return version


def is_release(installed: str | None, version: Version) -> bool:
    """Whether an installed vLLM is that release. A build for one platform, such as 0.24.0+rocm721, counts."""
    try:
        return installed is not None and Version(Version(installed).public) == version
    except InvalidVersion:
        return False


def require_published(version: Version) -> None:
    if not version.is_prerelease and version not in published():
        raise LabError(f"vLLM has no release {version}. There are: {', '.join(map(str, published()))}.")


def _unpack_overlay(version: Version, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as downloads:
        pip("download", "--no-deps", *_WHEELS_ONLY, f"--dest={downloads}", f"vllm=={version}", show=True)
        try:
            with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
                wheel.extractall(folder, [name for name in wheel.namelist() if not _COMPILED.search(name)])
        except zipfile.BadZipFile as error:
            raise OSError(f"the download is damaged ({error})") from error
    # Where Python may not save byte code, every start would compile vLLM again.
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", folder / "vllm"], stdin=subprocess.DEVNULL)


def _install_environment(version: Version, folder: Path) -> None:
    venv.create(folder, symlinks=True)
    pip(f"--python={folder / 'bin' / 'python'}", "install", *_WHEELS_ONLY, f"vllm=={version}", show=True)


def _fetched(version: Version, key: str, build: Callable[[Version, Path], None]) -> Path:
    if not is_intact(cache_dir(_PART) / key):
        require_published(version)
    return intact(key, partial(build, version), _PART, f"Fetching vLLM {version}")


def overlay(version: Version) -> Path:
    """The folder to put on PYTHONPATH."""
    return _fetched(version, str(version), _unpack_overlay)


def environment(version: Version) -> Path:
    """The interpreter of an environment with that release and all that it pins."""
    from aria_tiny_lab.core.devices import rocm_architecture  # this imports torch, which an overlay need not wait for

    if rocm_architecture():
        raise LabError(
            f"pip has only the CUDA build of vLLM {version}, which cannot use an AMD GPU. Give --python with an "
            "environment that has its ROCm build, or set HIP_VISIBLE_DEVICES=-1 to run this release on the CPU."
        )
    return _fetched(version, f"{version}{_WITH_GPU}", _install_environment) / "bin" / "python"


def packages_for_server(pins: list[str], version: Version) -> Path:
    """A folder that holds just those packages, to put behind this environment's."""

    def install(folder: Path) -> None:
        pip("install", "--no-deps", "--only-binary=:all:", f"--target={folder}", *pins)

    which = hashlib.sha256(" ".join(sorted(pins)).encode()).hexdigest()[:8]  # another environment lacks others
    return intact(f"{version}{_FOR_SERVER}.{which}", install, _PART, f"Fetching {', '.join(pins)}")


class Cached(NamedTuple):
    name: str
    folder: Path
    size: int  # bytes


def in_cache() -> list[Cached]:
    found = []
    for folder in cache_dir(_PART).iterdir():
        if _VERSION.fullmatch(folder.name.partition("+")[0]):
            size = sum(path.lstat().st_size for path in folder.rglob("*"))
            found.append(Cached(folder.name, folder, size))
    return sorted(found, key=lambda release: Version(release.name))
