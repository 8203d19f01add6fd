"""Real pip fetches small wheels from a folder, so that each way to fail can be had."""

import errno
import shutil
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, strategies as st

from aria_tiny_lab import LabError
from aria_tiny_lab.cli import run
from aria_tiny_lab.core.cache import list_contents
from aria_tiny_lab.course.bench import Bench
from aria_tiny_lab.vllm_engine import releases, runtime
from aria_tiny_lab.vllm_engine.runtime import Runtime, choose_runtime


def write_wheel(folder, version):
    record, path = f"vllm-{version}.dist-info", folder / f"vllm-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("vllm/__init__.py", "whole = True")
        wheel.writestr("vllm/_C.abi3.so", "")
        wheel.writestr(
            f"{record}/METADATA", f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\nRequires-Dist: numpy<1\n"
        )
        wheel.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{record}/RECORD", "")
    return path


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for version in ("0.19.0", "0.30.0", "0.99.0"):
        write_wheel(tmp_path, version)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setenv("ARIA_LAB_CACHE", str(tmp_path / "cache"))
    releases.published.cache_clear()
    yield tmp_path / "cache" / "vllm"
    releases.published.cache_clear()


def test_two_runs_share_one_whole_overlay_and_its_unmet_pins_are_named(cache):
    with ThreadPoolExecutor(2) as pool:
        [folder] = set(pool.map(releases.overlay, [releases.parse("latest")] * 2))
    assert list(cache.iterdir()) == [folder] and not list(folder.rglob("*.so"))
    assert [release.name for release in releases.in_cache()] == ["0.99.0"]
    untested, pins = Runtime(overlay=folder).notes()
    assert "0.99.0 is untested" in untested and "numpy<1 (has " in pins


def test_environments_that_lack_other_packages_for_a_server_each_get_their_own(cache):
    version = releases.parse("0.30.0")
    for pinned in ("0.19.0", "0.99.0"):
        folder = releases.packages_for_server([f"vllm=={pinned}"], version)
        assert (folder / f"vllm-{pinned}.dist-info").is_dir()
    assert len(releases.in_cache()) == 2


def test_an_unknown_release_lists_those_that_exist(cache):
    with pytest.raises(LabError, match=r"no release 0.31.0. There are: 0.30.0, 0.99.0.$"):
        releases.overlay(releases.parse("v0.31"))


def test_a_cut_download_and_a_full_disk_get_one_line_and_leave_the_cache_sound(cache, tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    version, wheel = releases.parse("0.30.0"), write_wheel(tmp_path, "0.30.0")
    with monkeypatch.context() as patch, pytest.raises(LabError, match=r"\A.*No space left on device\Z"):
        patch.setattr(zipfile.ZipFile, "extractall", no_space)
        releases.overlay(version)
    wheel.write_bytes(wheel.read_bytes()[:200])
    with pytest.raises(LabError, match=r"\A.*invalid.*\Z"):
        releases.overlay(version)
    assert list(cache.iterdir()) == []
    write_wheel(tmp_path, "0.30.0")
    assert (releases.overlay(version) / "vllm/__init__.py").read_text() == "whole = True"


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def put_another_release(folder):
    shutil.rmtree(folder)
    releases.overlay(releases.parse("0.99.0")).rename(folder)


DAMAGE = {
    "emptied": empty,
    "half deleted": lambda folder: shutil.rmtree(folder / "vllm"),
    "a file cut short": lambda folder: (folder / "vllm/__init__.py").write_text(""),
    "another release": put_another_release,
}


@pytest.mark.vllm
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_release_is_fetched_again_and_never_runs_as_another(cache, damage):
    folder = releases.overlay(releases.parse("0.30.0"))
    DAMAGE[damage](folder)
    assert choose_runtime("0.30.0", None).folder == folder / "vllm"
    assert (folder / "vllm/__init__.py").read_text() == "whole = True"
    assert [path.name for path in folder.glob("*.dist-info")] == ["vllm-0.30.0.dist-info"]


@pytest.mark.vllm
@pytest.mark.parametrize(("damage", "instead"), [("emptied", "0.24.0"), ("another release", "0.99.0")])
def test_the_interpreter_itself_is_asked_which_release_it_would_run(cache, damage, instead):
    folder = releases.overlay(releases.parse("0.30.0"))
    DAMAGE[damage](folder)
    list_contents(folder, folder.name)  # so that the cache takes it for sound
    with pytest.raises(LabError, match=f"0.30.0 was asked for, and vLLM {instead} from .* would run"):
        choose_runtime("0.30.0", None)


def test_on_rocm_its_own_build_counts_as_the_release_and_no_cuda_build_is_installed(cache, monkeypatch):
    monkeypatch.setattr(runtime, "version_of", lambda name: "0.24.0+rocm721")
    monkeypatch.setattr("aria_tiny_lab.core.devices.rocm_architecture", lambda: "gfx942")
    assert choose_runtime("0.24.0", None, on_gpu=True) == Runtime()
    with pytest.raises(LabError, match=r"only the CUDA build of vLLM 0.30.0.*--python.*HIP_VISIBLE_DEVICES=-1"):
        choose_runtime("0.30.0", None, on_gpu=True)
    assert not releases.in_cache()
    assert not releases.is_release("0.24.0rc1+rocm721", releases.parse("0.24.0"))


@pytest.mark.vllm
def test_on_a_gpu_box_the_chapters_bench_takes_an_overlay_and_the_cpu(cache, monkeypatch):
    monkeypatch.setattr("aria_tiny_lab.core.devices.gpu_count", lambda: 8)
    with Bench("0.30.0") as bench:
        assert bench.engine.device(1) == bench.engine.device(2) == "cpu"
        assert bench.engine.versions["vllm"] == "0.30.0"
    assert [release.name for release in releases.in_cache()] == ["0.30.0"]


@given(st.sampled_from(["", "0.30.0", "v0.30"]), st.text("0.-=;/ @,x*\n", max_size=6))
def test_a_version_is_only_ever_a_version(start, rest):
    try:
        version = releases.parse(start + rest)
    except LabError:
        return
    assert set(str(version)) <= set("0123456789.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vllm=--pre"], "is not a version of vLLM"),
        (["--vllm", "0.19.1"], "too old"),
        (["--python", "nowhere/python"], "is not a program"),
        (["--python", "/bin/true"], "not a working Python"),
        (["--vllm", "0.30.0", "--python", sys.executable], "not both"),
    ],
)
def test_a_bad_choice_of_vllm_gets_one_line(capsys, arguments, message):
    assert run(["check", "tiny-aria", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_interpreter_without_vllm_is_named(tmp_path):
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(LabError, match="has no vLLM"):
        choose_runtime(None, tmp_path / "bin" / "python")
