import os
import signal
import subprocess
import sys

import nbformat
import pytest
import support
from build_book import chosen, drop_stale_results
from run_chapters import affordable_jobs, run_chapters, without_results

from aria_tiny_lab.core import devices
from aria_tiny_lab.core.processes import capacity

WAITS_WITH_A_FOLDER = """
import pathlib, tempfile, time
with tempfile.TemporaryDirectory():
    pathlib.Path("waiting").touch()
    time.sleep(600)
"""
AFTER = "import os, time\nwhile not os.path.exists({!r}): time.sleep(0.05)\n"


@pytest.fixture
def chapters(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")

    def write(**sources):
        for name, source in sources.items():
            notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
            notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
            nbformat.write(notebook, tmp_path / f"{name}.ipynb")
        return [tmp_path / f"{name}.ipynb" for name in sources]

    return write


def test_chapters_run_together_and_only_when_they_have_changed(chapters, tmp_path):
    mark = "with open({!r}, 'a') as file: file.write('ran ')\n"
    first = mark.format("a") + AFTER.format("b")  # neither can end unless the other has begun
    run_chapters(chapters(a=first, b=mark.format("b") + AFTER.format("a")), tmp_path / "cache", 2)
    run_chapters(chapters(a=first, b=mark.format("b")), tmp_path / "cache", 2)
    assert [(tmp_path / name).read_text() for name in "ab"] == ["ran ", "ran ran "]


@pytest.mark.parametrize("typed", [["02", "06"], ["2", "6", "02"], ["02,06"], ["notebooks/02_b.ipynb", "6"]])
def test_chapters_are_chosen_as_people_type_them(chapters, typed):
    paths = chapters(**{"02_b": "", "06_c": "", "20_d": ""})
    assert chosen(paths, typed) == paths[:2] and chosen(paths, []) == paths
    with pytest.raises(SystemExit, match="no chapter '60'"):
        chosen(paths, ["60"])


def test_a_partial_build_runs_only_its_chapters(chapters, tmp_path):
    paths = chapters(a="1", b="open('b ran', 'w')")
    run_chapters(paths[:1], tmp_path / "cache", 1)
    assert without_results(paths, tmp_path / "cache") == paths[1:] and not (tmp_path / "b ran").exists()


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_chapter_starts_afresh_in_the_builders_environment(chapters, tmp_path, monkeypatch, nothing_left, gpus):
    monkeypatch.setattr(devices, "gpu_count", lambda: gpus)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    threads = min(2, capacity.share_cores(1))
    source = f"""
import os, sys
assert ("torch" in sys.modules) == {not gpus}, "kernels are forked exactly where there is no GPU"
import torch
assert not hasattr(torch, "mark") and torch.get_num_threads() == {threads}
assert os.environ["OMP_NUM_THREADS"] == "2" and os.environ.get("PYTHONPATH") == {os.environ.get("PYTHONPATH")!r}
torch.mark = True
"""
    paths = chapters(a=source, b=source + "# another")
    run_chapters(paths, tmp_path / "cache", 1)
    assert not without_results(paths, tmp_path / "cache")


WORKER = """
import os, sys, tempfile
class Worker:
    def __init__(self, rank, rendezvous):
        print("a line for the log")
    def facts(self):
        import vllm
        return vllm.release, os.environ.get("CHOICE"), tempfile.gettempdir(), "transformers" in sys.modules
"""
STARTS_HOSTS = """
import os, pathlib, sys
from aria_tiny_lab.core.processes.ranks import Host, Interpreter, RankFailure, Remote

for release, choice in (("old", "made"), ("new", None)):
    interpreter = Interpreter(sys.executable, [os.path.abspath(release), os.getcwd(), *Interpreter.this().path])
    with Host(["worker"], choice and {"CHOICE": choice}, interpreter=interpreter) as host:
        with host.ranks(2, Remote("worker", "Worker")) as ranks:
            assert ranks.call("facts") == 2 * [(release, choice, str(host.scratch), FORKED)]
        assert host.log.read_text().count("a line for the log") == 2
        assert host.process.poll() is None and os.getsid(host.process.pid) == host.process.pid
    assert host.process.poll() == 0 and not host.scratch.exists()

with Host() as host:
    os.kill(host.process.pid, 9)
    try:
        with host.ranks(1, Remote("worker", "Worker")):
            raise AssertionError("a dead host answered")
    except RankFailure as error:
        assert "host process was killed by SIGKILL" in str(error)
    host.failed = False
"""


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_chapters_hosts_act_alike_whether_or_not_they_are_forked(chapters, tmp_path, monkeypatch, nothing_left, gpus):
    monkeypatch.setattr(devices, "gpu_count", lambda: gpus)
    (tmp_path / "worker.py").write_text(WORKER)
    for release in ("old", "new"):
        (tmp_path / release).mkdir()
        (tmp_path / release / "vllm.py").write_text(f"release = {release!r}")
    paths = chapters(hosts=f"FORKED = {not gpus}" + STARTS_HOSTS)
    run_chapters(paths, tmp_path / "cache", 1)
    assert not without_results(paths, tmp_path / "cache")


def test_a_host_ends_with_the_kernel_that_asked_for_it(chapters, tmp_path, nothing_left):
    source = "from aria_tiny_lab.core.processes.ranks import Host\nimport os\nhost = Host()\nos.kill(os.getpid(), 9)"
    with pytest.raises(SystemExit, match=r"killed\.ipynb died"):
        run_chapters(chapters(killed=source), tmp_path / "cache", 1)


def test_a_kernel_that_dies_is_named(chapters, tmp_path, nothing_left):
    with pytest.raises(SystemExit, match=r"killed\.ipynb died"):
        run_chapters(chapters(killed="import os; os.kill(os.getpid(), 9)"), tmp_path / "cache", 1)


def test_a_failed_claim_is_named_and_stops_the_other_chapters(chapters, tmp_path, nothing_left):
    claim = "from aria_tiny_lab.course import claim\nwith claim('one is large'): assert 1 > 2"
    paths = chapters(slow=WAITS_WITH_A_FOLDER, wrong=AFTER.format("waiting") + claim, late="open('late', 'w')")
    with pytest.raises(SystemExit, match=r"(?s)one is large fails.*wrong\.ipynb failed\.$"):
        run_chapters(paths, tmp_path / "cache", 2)
    assert not (tmp_path / "late").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_nothing(chapters, tmp_path, nothing_left, number):
    chapters(slow=WAITS_WITH_A_FOLDER)
    (tmp_path / "notebooks").symlink_to(tmp_path)
    (tmp_path / "_toc.yml").write_text("- file: notebooks/slow")
    code = "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL)\n"  # a background job inherits "ignore"
    code += "import build_book as b; b.ROOT = b.Path({!r}); b.main()"
    command = [sys.executable, "-c", code.format(str(tmp_path)), "--jobs=1"]
    with subprocess.Popen(command, cwd=support.ROOT / "scripts") as build:
        assert support.eventually((tmp_path / "waiting").exists, 120)
        build.send_signal(number)
        assert build.wait(120) == 128 + number


@pytest.mark.parametrize(("gib", "cores", "gpus", "jobs"), [(7, 8, 0, 1), (23, 2, 0, 2), (16, 8, 0, 3), (99, 8, 1, 1)])
def test_chapters_run_together_only_where_there_is_room(monkeypatch, gib, cores, gpus, jobs):
    monkeypatch.setattr(capacity, "free_memory", lambda: gib * 2**30)
    monkeypatch.setattr(capacity, "share_cores", lambda ranks: cores)
    monkeypatch.setattr(devices, "gpu_count", lambda: gpus)
    for name in ("ARIA_LAB_ARIA", "ARIA_LAB_MIXTRAL"):
        monkeypatch.delenv(name, raising=False)
    assert affordable_jobs() == jobs


def test_a_change_to_the_package_or_the_settings_drops_the_books_results(tmp_path, monkeypatch):
    code, cache = tmp_path / "aria_tiny_lab" / "part.py", tmp_path / "_build" / ".jupyter_cache"
    code.parent.mkdir()

    def survives():
        cache.mkdir(parents=True, exist_ok=True)
        drop_stale_results(tmp_path)
        return cache.exists()

    code.write_text("a = 1")
    assert [survives(), survives()] == [False, True]
    code.write_text("a = 2")
    assert [survives(), survives()] == [False, True]
    monkeypatch.setenv("ARIA_LAB_ARIA", sys.prefix)
    assert not survives()
