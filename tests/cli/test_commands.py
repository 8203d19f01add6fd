import errno
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import support
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from aria_tiny_lab import LabError
from aria_tiny_lab.cli import checking, experiments, run
from aria_tiny_lab.cli.output import Result
from aria_tiny_lab.cli.parser import build_parser
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.processes import capacity
from aria_tiny_lab.core.processes.ranks import Host
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.incidents.rms_norm.experiment import published_table


@pytest.fixture
def cli(capsys):
    def call(*arguments):
        status = run(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def refused(cli, monkeypatch, capsys):
    """The message of a command that exits with 2 before it starts any rank."""
    for name in ("tiny-aria", "tiny-mixtral"):
        resolve(name)
    capsys.readouterr()  # the progress of their first build
    monkeypatch.setattr(Host, "__init__", lambda *_: pytest.fail("a process was started"))

    def call(*arguments):
        status, out, err = cli(*arguments)
        assert (status, out, len(err.splitlines())) == (2, "", 1), err
        return err

    return call


def test_sweep_gives_json_alone_and_saves_its_data(cli, small_aria, tmp_path, nothing_left):
    status, out, _ = cli("sweep", "--model", small_aria.folder, "--dtype", "float32", "--json", "--out", tmp_path)
    found = json.loads(out)
    rows = pd.DataFrame(found["rows"]).set_index(["variant", "tp"])
    assert status == 0 and rows.loc["fixed"].index.tolist() == [1, 2, 4] and "TP=8 does not divide" in found["notes"][0]
    assert rows.loc["fixed", "kl"].max() < 1e-5 < rows.loc[("released", 2), "kl"] < rows.loc[("released", 4), "kl"]
    assert rows.loc["fixed", "text"].nunique() == 1 and (rows.loc["fixed", "top1_agreement"] == 1).all()
    assert {"versions", "device", "model", "dtype", "seed", "kernels"} <= found["provenance"].keys()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["sweep.json", "sweep.png", "sweep_rows.csv"]


def test_drift_computes_the_published_cells(cli, tmp_path):
    status, out, _ = cli("drift", "--kernel", "truncate", "--published-input", "--json", "--out", tmp_path)
    found = json.loads(out)
    assert status == 0 and pd.DataFrame(found["rows"]).round(6).equals(published_table())
    assert found["provenance"]["kernels"]["truncate"] == "emulated" and len(found["model_rows"]) == 5
    assert (tmp_path / "drift.png").stat().st_size > 10_000


def test_doctor_fingerprints_real_kernels_and_says_how_to_get_the_rest(cli):
    status, out, _ = cli("doctor", "--json")
    kernels = json.loads(out)["kernels"]
    assert status == 0 and kernels["torch"]["plain"]["rounding"] == "nearest-even"
    assert kernels["aiter"]["available"] or "github.com/ROCm/aiter" in kernels["aiter"]["reason"]


def test_model_prints_the_folder_alone(cli, small_aria):
    assert cli("model", small_aria.folder)[:2] == (0, f"{small_aria.folder}\n")


@pytest.mark.parametrize(("shift", "status"), [(0, 0), (0.0123, 3), (2.1, 1)])
def test_the_exit_status_is_the_verdict(cli, tmp_path, shift, status):
    for name, value in (("a", -0.37), ("b", -0.37 - shift)):
        logprobs = {"tokens": ["x"] * 9, "token_logprobs": [value] * 9, "top_logprobs": [{"y": -3.21, "z": -4.9}] * 9}
        (tmp_path / name).write_text(json.dumps({"choices": [{"logprobs": logprobs}]}))
    code, out, _ = cli("compare", tmp_path / "a", tmp_path / "b", "--json", "--out", tmp_path / "out")
    assert code == status and {"verdict", "location", "cause", "provenance"} <= json.loads(out).keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep --tp 3", "TP=3 does not divide tiny-aria. These sizes do: 1, 2, 4, 8"),
        ("sweep --tp 0", "TP=0 does not divide"),
        ("sweep --tp two", "invalid int value"),
        ("sweep --model tiny-mixtral", "Use --engine vllm"),
        ("sweep --model ./nowhere", "is not a folder"),
        ("sweep --text nowhere.txt", "Cannot read nowhere.txt"),
        ("sweep --engine-arg seed=1", "Add --engine vllm"),
        ("sweep --out README.md/below", "Cannot save into"),
        ("drift --kernel fast", "Unknown kernel"),
        ("drift --model tiny-aria --published-input", "1024 wide"),
        ("model tiny-mixtral --shared-fraction 0.5", "for tiny-aria alone"),
        ("compare http://127.0.0.1 b.json", "not one of each"),
        ("check tiny-aria --workload batched", "Unknown workload 'batched'. Use one of single, "),
        ("check tiny-aria --workload chunked --engine-arg enable_chunked_prefill=False", "conflicts with"),
        ("compare a.json b.json --timeout nan", "--timeout must be a positive number"),
    ],
)
def test_bad_arguments(refused, monkeypatch, arguments, message):
    monkeypatch.chdir(support.ROOT)
    assert message in refused(*arguments.split())


def test_an_unreachable_model(refused, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "Cannot get the model 'nobody/nothing'" in refused("model", "nobody/nothing")


@pytest.mark.parametrize(
    ("text", "message"), [(" \n", "text is empty"), ("word " * 5000, "too long")], ids=["0", "5000"]
)
def test_an_empty_or_overlong_text(refused, tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    assert message in refused("sweep", "--text", tmp_path / "t")


@pytest.mark.parametrize("damage", ["cut short", "deleted", "a weight gone", "config"])
def test_a_damaged_checkpoint(refused, small_aria, tmp_path, damage):
    file = shutil.copytree(small_aria.folder, tmp_path / "m") / "model-1.safetensors"
    if damage == "cut short":
        file.write_bytes(file.read_bytes()[:-100])
    elif damage == "deleted":
        file.unlink()
    elif damage == "config":
        file.with_name("config.json").write_text("{")
    else:
        tensors = load_file(small_aria.folder / file.name)
        del tensors[next(name for name in tensors if name.startswith("language_model"))]
        save_file(tensors, file)
    assert re.search("damaged|Cannot read .*config.json", refused("sweep", "--model", file.parent, "--tp", 2))


def test_too_little_memory(refused, monkeypatch):
    monkeypatch.setattr(capacity, "free_memory", lambda: 2**29)
    monkeypatch.setattr("aria_tiny_lab.core.devices.gpu_count", lambda: 0)
    assert re.search(r"TP=4 needs about .* and 0.5 GiB is free", refused("sweep", "--tp", 4))


def test_a_crash_never_looks_like_a_verdict(cli, monkeypatch):
    monkeypatch.setattr(checking, "check", lambda options: 1 / 0)
    status, _, err = cli("check", "any")
    assert status == 2 and "ZeroDivisionError" in err and "Traceback" not in err


def test_a_models_text_stays_text_in_terminals_and_spreadsheets(cli, monkeypatch, tmp_path):
    rows = pd.DataFrame({"text": [" =1+1", "\x1b[2J"], "kl": [float("nan"), -1.0]})
    monkeypatch.setattr(
        experiments,
        "sweep",
        lambda options: Result(["\x1b[2J"], {"rows": rows.to_dict("records")}, tables={"rows": rows}),
    )
    assert cli("sweep", "--out", tmp_path)[1] == "\\x1b[2J\n"
    assert (tmp_path / "sweep_rows.csv").read_text() == "text,kl\n' =1+1,\n\\x1b[2J,-1.0\n"
    assert json.loads((tmp_path / "sweep.json").read_text())["rows"][0]["kl"] is None


@pytest.mark.parametrize(("how", "status"), [("ctrl-c", 130), ("kill the command", -9), ("kill a rank", 2)])
def test_a_stopped_sweep_leaves_nothing(small_aria, nothing_left, how, status):
    command = support.launch("sweep", "--model", small_aria.folder, "--tp", 2, "--new-tokens", 4, "--tp", 4)
    assert support.eventually(lambda: len(support.started()) >= 4, 120)
    if how == "kill a rank":
        max(support.started(), key=lambda process: (len(process.parents()), process.pid)).kill()
    else:
        command.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
    out, err = command.communicate()
    assert (command.returncode, out) == (status, "") and "Traceback" not in err
    assert bool(re.search(r"Rank \d was killed", err)) == (how == "kill a rank")


def test_a_failed_write_leaves_the_old_results_whole(cli, monkeypatch, tmp_path):
    def save(text):
        tables = {"rows": pd.DataFrame({"text": [text]})}
        monkeypatch.setattr(experiments, "sweep", lambda options: Result([], {"text": text}, tables=tables))
        return cli("sweep", "--out", tmp_path)[0], {path.name: path.read_text() for path in tmp_path.iterdir()}

    def disk_fills(path, content):
        if path.suffix == ".csv":
            raise OSError(errno.ENOSPC, "No space left on device")
        path.write_text(content.decode())

    old = save("old")[1]
    monkeypatch.setattr(Path, "write_bytes", disk_fills)
    assert save("new") == (2, old) and len(old) == 2


def test_an_unwritable_out_is_refused_before_the_work(refused, tmp_path):
    (tmp_path / "sweep.json").mkdir()
    assert "sweep.json is a folder" in refused("sweep", "--out", tmp_path)
    if Path("/proc").is_dir():  # root's permissions say that it can write there
        assert "Cannot save into" in refused("sweep", "--out", "/proc/results")


def test_an_error_does_not_share_a_line_with_a_progress_bar(cli, monkeypatch):
    def fails(options):
        bar = progress(range(3), "Working")
        raise LabError(f"it stopped at {bar.n}")

    monkeypatch.setattr(experiments, "sweep", fails)
    assert cli("sweep")[2].splitlines()[-1] == "aria-lab: it stopped at 0"


def test_comparing_two_files_imports_nothing_heavy(tmp_path):
    logprobs = {"tokens": ["x"] * 9, "token_logprobs": [-0.37] * 9}
    (tmp_path / "a").write_text(json.dumps({"choices": [{"logprobs": logprobs}]}))
    code = "import sys; from aria_tiny_lab.cli import run; print(run(['compare', 'a', 'a']), *sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    status, *modules = done.stdout.splitlines()[-1].split()
    assert status == "0" and not {"torch", "transformers", "pandas", "matplotlib", "httpx"} & set(modules)


def test_every_option_is_in_the_reference():
    page, parsers = (support.ROOT / "book/commands.md").read_text(), build_parser()._actions[-1].choices
    names = {name for parser in parsers.values() for action in parser._actions for name in action.option_strings}
    assert [name for name in [*parsers, *names - {"-h", "--help"}] if name not in page] == []
