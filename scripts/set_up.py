"""Make the environment that the Makefile runs in. Needs only the standard library, and does nothing the second time.

By default that is .venv. With --into it is this interpreter's own, and the GPU stack there is held as it is.
"""

import argparse
import hashlib
import importlib
import os
import subprocess
import sys
import tempfile
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HELD = ("torch", "transformers", "triton", "pytorch-triton-rocm", "triton-rocm", "vllm", "amd-aiter", "aiter")
TOOLS = "book,test,dev"


def succeeds(*command: object, **env: str) -> bool:
    return subprocess.run([str(word) for word in command], cwd=ROOT, env=os.environ | env).returncode == 0


def held_versions() -> list[str]:
    installed = {(d.metadata["Name"] or "").lower().replace("_", "-"): d.version for d in metadata.distributions()}
    return [f"{name}=={installed[name]}" for name in HELD if name in installed]


def installed_digest() -> str:
    """Changes with this interpreter's packages, which a second container does not share with the first."""
    importlib.invalidate_caches()
    packages = sorted({f"{each.metadata['Name']}=={each.version}" for each in metadata.distributions()})
    return hashlib.sha256(" ".join(packages).encode()).hexdigest()


def require_own_venv(folder: Path) -> None:
    """A .venv that was made on another machine, or in another container, may point to a Python that is not here."""
    python = folder / "bin" / "python"
    if not (python.exists() and succeeds(python, "-c", "import importlib.util as u; exit(not u.find_spec('uv'))")):
        sys.exit(f"{folder} was made for a Python that is not on this machine. Delete it, or give PYTHON=python3.")


def install_here(scratch: Path) -> bool:
    (scratch / "held.txt").write_text("\n".join(held_versions()))
    if not succeeds(sys.executable, "-c", "import importlib.util as u; exit(not u.find_spec('pip'))"):
        succeeds(sys.executable, "-m", "ensurepip")
    return succeeds(sys.executable, "-m", "pip", "install", "-q", "-c", scratch / "held.txt", "-e", f".[{TOOLS}]")


def install_in_venv(folder: Path, light: bool, scratch: Path) -> bool:
    python = folder / "bin" / "python"
    if not (folder / "bin" / "uv").exists():
        venv.create(folder, with_pip=True, symlinks=True)
        if not succeeds(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", "uv"):
            return False
    # Without byte code, every rank would compile vLLM again.
    install = [python, "-m", "uv", "pip", "install", "-q", "--python", python, "--compile-bytecode"]
    if light:
        (scratch / "without.txt").write_text("triton; sys_platform == 'none'")
        succeeds(python, "-m", "uv", "pip", "uninstall", "-qq", "--python", python, "vllm", "triton")
        install += ["--overrides", scratch / "without.txt"]
    elif succeeds(*install, "--only-binary", "vllm", "-e", f".[{TOOLS},vllm]"):
        return True
    else:
        print("vLLM did not install (see above), so it is left out. LIGHT=0 tries again.", file=sys.stderr)
    return succeeds(*install, "-e", f".[{TOOLS}]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--into", action="store_true")
    parser.add_argument("--light", default="", help="1 or 0; left empty, as the last time")
    options = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Python 3.11 or newer is needed, and {sys.executable} is older.")

    own = hashlib.sha256(sys.prefix.encode()).hexdigest()[:12]
    stamp = ROOT / "_build" / f"set-up-{own}" if options.into else ROOT / ".venv" / "set-up"
    before = stamp.read_text() if stamp.exists() else ""
    light = options.light != "0" if options.light else before.endswith("light") or sys.platform != "linux"
    if before and not options.into:
        require_own_venv(stamp.parent)

    def wanted() -> str:
        """The stamp is in the checkout, so with --into it must also say what the environment held."""
        project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
        return (installed_digest() if options.into else "") + project + " light" * light

    if before == wanted():
        return
    print(f"Setting up {sys.prefix if options.into else '.venv'}. The first time takes a few minutes.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as name:
        done = install_here(Path(name)) if options.into else install_in_venv(stamp.parent, light, Path(name))
    if not done:
        sys.exit("Set-up failed: the installer's message above says why.")
    stamp.parent.mkdir(exist_ok=True)
    without_vllm = not options.into and not light and not any(stamp.parent.glob("lib/*/site-packages/vllm"))
    stamp.write_text(wanted() + " light" * without_vllm)


if __name__ == "__main__":
    main()
