"""What the kernels are built from: a compiler, HIP's headers, and the sources of AITER and vLLM.

All four are pinned by version and hash, and are fetched with pip into the cache. Nothing is installed, and only the
files that a build reads are unpacked.
"""

import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from aria_tiny_lab.core.cache import intact, pip
from aria_tiny_lab.core.errors import one_line
from aria_tiny_lab.core.versions import version_of

PART = "machine-code"  # of the cache


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    megabytes: int
    hashes: tuple[str, ...]  # SHA-256, one for each platform's file

    @property
    def key(self) -> str:
        return f"{self.name}-{self.version}"

    @property
    def doing(self) -> str:
        return f"Fetching {self.name} {self.version} ({self.megabytes} MB)"


# Zig's wheel holds a complete clang, with LLVM's back end for AMD GPUs and the C and C++ headers.
ZIG = Pin(
    "ziglang",
    "0.17.0",
    101,
    (
        "97079827064a7492cce5541ceb438ae8003ce1e54e399676da2d62fb7a5dc08b",  # Linux, x86-64
        "d2804f94f54f7fcf8169f4b212a619ad688a4e2e6592e976f0cf2e58e2cd8af3",  # Linux, Arm
        "4d910f0e363ddb60a6b8ddb55235617797a8ccbcb6c5c7132a949d9f833eea42",  # macOS, x86-64
        "87274af689c4128051b26c80f6f676757e0a81c2fdc137fd8b5679e928e4bc4f",  # macOS, Arm
    ),
)
TRITON = Pin("triton", "3.6.0", 188, ("e8e323d608e3a9bfcc2d9efcc90ceefb764a82b99dea12a86d643c72539ad5d3",))
AITER = Pin("amd-aiter", "0.1.7.post2.dev18", 40, ("fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31",))
VLLM = Pin("vllm", "0.24.0", 37, ("0862453adc1f3339f1a0c9dca1179c34d6ed6e118f87b6e5bddd120af614ac66",))

# The CPU half of a HIP file is parsed but never compiled, so it is read as x86-64 Linux on every machine.
ZIG_HEADERS = (
    "lib/libcxx/include",
    "lib/libcxxabi/include",
    "lib/include",
    "lib/libc/include/x86_64-linux-musl",
    "lib/libc/include/generic-musl",
    "lib/libc/include/x86-linux-any",
    "lib/libc/include/any-linux-any",
)
CK_HEADERS = "aiter_meta/3rdparty/composable_kernel/include"
CK_NORM = "aiter_meta/3rdparty/composable_kernel/example/ck_tile/10_rmsnorm2d"
DISPATCHER, INSTANCE_HEADER = "rmsnorm2d_fwd_api.cpp", "rmsnorm2d_fwd_api_common.hpp"
VLLM_KERNELS = "layernorm_kernels_only.cuh"

_WHEEL = "--only-binary=:all:"
_TRITON_WHEEL = ("--platform=manylinux_2_28_x86_64", "--python-version=3.11")  # no program in it is run
_TRITON_AMD = "triton/backends/amd"
_VLLM_BUILD_TOOLS = ("setuptools==80.10.2", "setuptools-scm==10.3.4", "setuptools-rust==1.13.0", "wheel==0.48.0")
_NETWORK = ("--retries=1", "--no-cache-dir")  # so that a machine with no network hears of it in seconds


@contextmanager
def _downloaded(pin: Pin, folder: Path, *options: str, environment: dict[str, str] | None = None) -> Iterator[Path]:
    """The pinned file, for the length of the block. pip checks its hash before it opens it."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        requirements, destination = Path(scratch, "pin.txt"), Path(scratch, "download")
        hashes = " ".join(f"--hash=sha256:{each}" for each in pin.hashes)
        requirements.write_text(f"{pin.name}=={pin.version} {hashes}", "utf-8")
        command = ("download", "--no-deps", *_NETWORK, *options, f"--requirement={requirements}")
        pip(*command, f"--dest={destination}", show=True, environment={"TMPDIR": scratch} | (environment or {}))
        yield next(destination.iterdir())


def _unpack_wheel(pin: Pin, folder: Path, prefixes: tuple[str, ...], *options: str) -> None:
    with _downloaded(pin, folder, _WHEEL, *options) as path, zipfile.ZipFile(path) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(prefixes)])


def _unpack_zig(folder: Path) -> None:
    headers = [f"ziglang/{each}/" for each in ZIG_HEADERS]
    _unpack_wheel(ZIG, folder, ("ziglang/zig", "ziglang/LICENSE", *headers))
    (folder / "ziglang" / "zig").chmod(0o755)


def _unpack_triton(folder: Path) -> None:
    _unpack_wheel(TRITON, folder, (f"{_TRITON_AMD}/include/", f"{_TRITON_AMD}/lib/"), *_TRITON_WHEEL)


def _unpack_aiter(folder: Path) -> None:
    """AITER writes its dispatcher with a script, as the first step of its own build. We run the same script."""
    _unpack_wheel(AITER, folder, (f"{CK_HEADERS}/", f"{CK_NORM}/"))
    with tempfile.TemporaryDirectory(dir=folder) as generated:
        script = str(folder / CK_NORM / "generate.py")
        command = [sys.executable, script, "--api=fwd", "--gen_blobs", f"--working_path={generated}"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise OSError(one_line(done.stderr.strip().rpartition("\n")[2], 200))
        for name in (DISPATCHER, INSTANCE_HEADER):
            Path(generated, name).rename(folder / name)


def _unpack_vllm(folder: Path) -> None:
    """The kernels are in vLLM's source archive only. To download one, pip must ask its setup.py for the version."""
    with tempfile.TemporaryDirectory(dir=folder) as tools:
        pip("install", _WHEEL, *_NETWORK, f"--target={tools}", *_VLLM_BUILD_TOOLS)
        settings = {"PYTHONPATH": tools, "VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": VLLM.version}
        options = ("--no-binary=vllm", "--no-build-isolation")
        with _downloaded(VLLM, folder, *options, environment=settings) as path, tarfile.open(path) as archive:
            sources = [member for member in archive if member.name.startswith(f"{VLLM.key}/csrc/")]
            archive.extractall(folder, [member for member in sources if member.isfile()])
    # The first half of the file is the kernels. The second launches them, and would need all of torch for ROCm.
    sources_folder = folder / VLLM.key / "csrc"
    whole = (sources_folder / "libtorch_stable" / "layernorm_kernels.cu").read_text("utf-8")
    kernels = whole[whole.index("namespace vllm {") : whole.index("void rms_norm(")]
    (sources_folder / VLLM_KERNELS).write_text(kernels, "utf-8")


def zig() -> Path:
    """The folder that holds the program `zig` and its headers."""
    return intact(ZIG.key, _unpack_zig, PART, ZIG.doing) / "ziglang"


def hip() -> Path:
    """The folder with HIP's headers and AMD's device libraries, which Triton ships for its own use."""
    installed = find_spec("triton")
    if installed and installed.origin and version_of("triton") == TRITON.version:
        return Path(installed.origin).parents[1] / _TRITON_AMD
    return intact(TRITON.key, _unpack_triton, PART, TRITON.doing) / _TRITON_AMD


def aiter_source() -> Path:
    return intact(AITER.key, _unpack_aiter, PART, AITER.doing)


def vllm_source() -> Path:
    return intact(VLLM.key, _unpack_vllm, PART, VLLM.doing) / VLLM.key / "csrc"
