"""Compile HIP, which is AMD's dialect of C++ for GPUs, to assembly. It needs no GPU, no ROCm and no root.

The compiler is the clang in Zig's wheel. That is upstream LLVM and not AMD's fork, so its output is a build of the
same source for the same chip, and not the binary that AMD ships. The few headers that pip cannot supply have
stand-ins of our own, in `stand_ins/`.
"""

import hashlib
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from aria_tiny_lab.core.cache import intact
from aria_tiny_lab.core.errors import one_line
from aria_tiny_lab.incidents.rms_norm.machine_code import downloads

STAND_INS = Path(__file__).parent / "stand_ins"
_LISTING = "kernels.s"

# What `zig c++ -v` defines for its copy of the C++ library, which has no configuration header.
_LIBCXX_SETTINGS = (
    "ABI_NAMESPACE=__1",
    "ABI_VERSION=1",
    "ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
    "HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE",
    "HAS_LOCALIZATION",
    "HAS_MONOTONIC_CLOCK",
    "HAS_MUSL_LIBC",
    "HAS_THREADS",
    "HAS_WIDE_CHARACTERS",
    "PSTL_BACKEND_SERIAL",
)
_FLAGS = (
    "-xhip",
    "-std=c++20",
    "-O3",
    "-S",  # stop at the assembly
    "--offload-device-only",
    "--target=x86_64-linux-musl",
    "-nogpuinc",
    "-nostdinc",
    "-D__HIP_PLATFORM_AMD__=1",
    *(f"-D_LIBCPP_{setting}" for setting in _LIBCXX_SETTINGS),
)


def _clang(zig: Path, scratch: str, *arguments: str | Path) -> None:
    command = [zig / "zig", "clang", "-w", "-nogpulib", *arguments]
    # The environment is empty, so that the user's CPATH or ROCM_PATH cannot change the build.
    done = subprocess.run(command, env={"TMPDIR": scratch}, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise OSError(one_line(errors[0] if errors else f"the compiler ended with status {done.returncode}", 300))


def _compile(source: str, flags: Sequence[str], includes: Sequence[Path], folder: Path) -> None:
    zig, hip = downloads.zig(), downloads.hip()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        switches, source_file = Path(scratch, "switches.bc"), Path(scratch, "kernels.cpp")
        to_bitcode = ("-c", "-emit-llvm", "--target=amdgcn-amd-amdhsa")
        _clang(zig, scratch, *to_bitcode, STAND_INS / "device_switches.ll", "-o", switches)

        arguments: list[str | Path] = [*_FLAGS, *flags, "-include", STAND_INS / "prelude.h"]
        arguments += [f"-isystem{zig / headers}" for headers in downloads.ZIG_HEADERS]
        arguments += [f"-I{headers}" for headers in (STAND_INS, hip / "include", *includes)]
        for library in (hip / "lib" / "ocml.bc", hip / "lib" / "ockl.bc", switches):
            arguments += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", library]
        source_file.write_text(source, "utf-8")
        _clang(zig, scratch, *arguments, source_file, "-o", folder / _LISTING)


def _digest(*inputs: object) -> str:
    """A short name for all that decides a build, so that a changed flag or stand-in is never served an old one."""
    stand_ins = [path.read_bytes() for path in sorted(STAND_INS.rglob("*")) if path.is_file()]
    everything = (*inputs, _FLAGS, downloads.ZIG.key, downloads.TRITON.key, stand_ins)
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:12]


def assembly_of(
    name: str, source: str, flags: Sequence[str], includes: Callable[[], Sequence[Path]], versions: Sequence[str]
) -> str:
    """The assembly of `source`, which is compiled once and then kept in the cache.

    `includes` returns the folders of its headers, and may fetch them. `versions` says whose headers those are.
    """

    def build(folder: Path) -> None:
        _compile(source, flags, includes(), folder)

    key = f"{name}-{_digest(source, flags, versions)}"
    return (intact(key, build, downloads.PART, f"Compiling {name}") / _LISTING).read_text("utf-8")
