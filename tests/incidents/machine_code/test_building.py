"""Each way for a build to fail. Real pip fetches small wheels that are made here, from a folder."""

import errno
import hashlib
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from aria_tiny_lab import LabError, drift
from aria_tiny_lab.cli import run
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.incidents.rms_norm import default_kernel, find_kernel, kernels
from aria_tiny_lab.incidents.rms_norm.machine_code import aiter_norm, compiler, downloads

# It writes the name of its input, and a line in a log for each call.
FAKE_CLANG = """#!/bin/sh
echo call >> "{log}"
for word; do out=$word; done
if [ -e "{log}.fail" ]; then echo "kernels.cpp:1:1: error: no such type" >&2; exit 1; fi
echo compiled > "$out"
"""


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """An empty cache, and an index that holds only what a test puts in its folder."""
    monkeypatch.setenv("FORCE_COLOR", "1")  # as in a notebook
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("ARIA_LAB_CACHE", str(tmp_path / "cache"))
    aiter_norm.instance_for.cache_clear()
    return tmp_path / "cache" / downloads.PART


@pytest.fixture
def wheel(offline, tmp_path, monkeypatch):
    path, record = tmp_path / "ziglang-0.17.0-py3-none-any.whl", "ziglang-0.17.0.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("ziglang/zig", FAKE_CLANG.format(log=tmp_path / "calls"))
        archive.writestr("ziglang/doc/unused.html", "")
        archive.writestr(f"{record}/METADATA", "Metadata-Version: 2.1\nName: ziglang\nVersion: 0.17.0\n")
        archive.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\nRoot-Is-Purelib: true\n")
    monkeypatch.setattr(
        downloads, "ZIG", replace(downloads.ZIG, hashes=(hashlib.sha256(path.read_bytes()).hexdigest(),))
    )
    monkeypatch.setattr(downloads, "hip", lambda: tmp_path)
    return path


def build(flag="-DA"):
    return compiler.assembly_of("kernel", "source", [flag], list, [])


def test_two_builds_at_once_compile_once_and_another_flag_compiles_again(wheel, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(build, ["-DA"] * 2)) == {"compiled\n"}
    calls = (tmp_path / "calls").read_text()
    assert calls.count("call") == 2  # the device's switches, and the kernel
    build("-DB")
    assert (tmp_path / "calls").read_text() == 2 * calls and not (downloads.zig() / "doc").exists()


def test_each_failure_gets_one_line_and_leaves_nothing_in_the_cache(wheel, offline, tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fails(message):
        with pytest.raises(LabError, match=rf"\A.*{message}.*\Z"):
            build()
        return [path.name for path in offline.iterdir()]

    good = wheel.read_bytes()
    wheel.unlink()
    assert fails("No matching distribution found for ziglang==0.17.0. Check the network") == []
    wheel.write_bytes(good.replace(b"compiled", b"tampered"))
    assert fails("does not have the hash that is pinned") == []
    wheel.write_bytes(good)
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.ZipFile, "extractall", no_space)
        assert fails("No space left on device") == []
    (tmp_path / "calls.fail").touch()
    assert fails("error: no such type") == ["ziglang-0.17.0"]
    (tmp_path / "calls.fail").unlink()
    assert build() == "compiled\n"


def test_a_damaged_build_is_made_again(wheel, offline):
    build()
    [listing] = offline.glob("kernel-*/kernels.s")
    listing.write_text("comp")
    (downloads.zig() / "zig").unlink()
    assert build() == "compiled\n"


def test_offline_the_default_is_the_emulation_and_says_so_but_a_named_kernel_fails(
    small_aria, offline, capsys, tmp_path
):
    assert run(["drift", "--model", str(small_aria.folder), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["provenance"]["kernels"] == {"truncate": "emulated", "native": "emulated"}
    assert "stands in for aiter-gfx942" in found["about"]
    with pytest.raises(LabError, match="amd-aiter"):
        drift(resolve(small_aria.folder), "aiter-gfx942")
    assert find_kernel("aiter-gfx950") is None


def test_a_light_set_up_fetches_nothing(offline, monkeypatch):
    monkeypatch.setattr(kernels, "find_spec", lambda name: None)
    kernel = default_kernel()
    assert kernel.name == "truncate" and "light set-up" in kernel.about and not offline.exists()


@pytest.mark.triton
def test_the_default_is_aiter_on_an_amd_gpu_and_its_machine_code_elsewhere(monkeypatch):
    assert default_kernel().name == "aiter-gfx942"
    assert default_kernel(16384).name == "truncate"
    on_gpu = kernels.Kernel("aiter", "a mock", torch.add, torch.add, real=True)
    monkeypatch.setitem(kernels._MAKERS, "aiter", lambda: on_gpu)
    assert default_kernel() is on_gpu
