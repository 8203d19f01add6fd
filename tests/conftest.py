import os
import tempfile
from pathlib import Path

os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # tests run beside their own rank processes
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # each worker has about one core

import hypothesis
import pytest
import support
import torch

from aria_tiny_lab.core.devices import gpu_count
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.course.llama_cpp import find_server
from aria_tiny_lab.incidents.aria.engine import LabEngine
from aria_tiny_lab.incidents.rms_norm.kernels import find_kernel
from aria_tiny_lab.vllm_engine.engine import why_not

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")
HAVE = {
    "gpu": gpu_count,
    "aiter": lambda: find_kernel("aiter"),
    "vllm": lambda: not why_not(),
    "triton": lambda: find_kernel("triton"),
    "llama_cpp": find_server,
}


if gpu_count():
    torch.cuda.init()  # now, since the driver reads the variables below only once


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only a test marked `gpu` sees one. The rest, their fixtures and their processes run as on a CPU box."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("gpu") and gpu_count():
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
            patch.setenv("HIP_VISIBLE_DEVICES", "-1")
        return (yield)


def pytest_runtest_setup(item):
    for marker in item.iter_markers():
        if marker.name in HAVE and not HAVE[marker.name]():
            pytest.skip(f"needs {marker.name}")


@pytest.fixture(scope="session")
def small_aria(tmp_path_factory):
    return resolve(support.write_small_aria(tmp_path_factory.mktemp("small-aria")))


@pytest.fixture(scope="module")
def lab():
    with LabEngine() as engine:
        yield engine


@pytest.fixture
def nothing_left(monkeypatch):
    """Fails the test if a process, a shared-memory segment or a temporary file outlives it. Ports go with processes."""
    shared = set(Path("/dev/shm").glob("*"))
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", tempfile.gettempdir())  # torch makes it on import, and keeps it
        monkeypatch.setattr(tempfile, "tempdir", folder)
        monkeypatch.setenv(support.MARK, folder)
        yield
        assert support.eventually(lambda: not support.started()), support.started()
        assert os.listdir(folder) == []
        if "PYTEST_XDIST_WORKER" not in os.environ:  # another worker's shared memory cannot be told from a leak
            assert set(Path("/dev/shm").glob("*")) - support.mapped_files() <= shared
