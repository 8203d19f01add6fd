import json
import threading
from contextlib import nullcontext

import psutil
import pytest

from aria_tiny_lab.cli import run
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.tool.check.run import Run
from aria_tiny_lab.tool.findings import UNEXPLAINED, Coverage, Verdict
from aria_tiny_lab.tool.report import Report, WorkloadVerdict
from aria_tiny_lab.tool.survey import survey as surveying
from aria_tiny_lab.tool.survey.architectures import TEXT, VISION, Architecture, shared_architectures
from aria_tiny_lab.tool.survey.findings import seen_in
from aria_tiny_lab.tool.survey.results import Results, recorded_run

REGISTRY = """
import a_module_that_only_a_gpu_has
_TEXT_GENERATION_MODELS = {"PhiMoEForCausalLM": ("phimoe", "PhiMoEForCausalLM"), "OnlyInVllmForCausalLM": ("a", "b")}
_EMBEDDING_MODELS = {"GemmaForCausalLM": ("gemma", "GemmaForCausalLM")}
_MULTIMODAL_MODELS: dict = {"LlavaForConditionalGeneration": ("llava", "LlavaForConditionalGeneration")}
_TRANSFORMERS_SUPPORTED_MODELS = {"OlmoForCausalLM": ("transformers", "TransformersForCausalLM")}
"""
OWN, BACKEND = "vllm.model_executor.models.opt.Opt", "vllm.model_executor.models.transformers.TransformersForCausalLM"


def write_registry(folder, source):
    (folder / "model_executor/models").mkdir(parents=True)
    (folder / "model_executor/models/registry.py").write_text(source)
    return folder


def test_the_list_is_read_from_the_releases_registry_without_running_it(tmp_path):
    assert shared_architectures(write_registry(tmp_path, REGISTRY)) == [
        Architecture("olmo", "OlmoForCausalLM", TEXT),
        Architecture("phimoe", "PhiMoEForCausalLM", TEXT),
        Architecture("llava", "LlavaForConditionalGeneration", VISION),
    ]


def test_a_registry_in_another_form_is_an_error_and_not_an_empty_survey(tmp_path):
    with pytest.raises(LabError, match="none of the tables"):
        shared_architectures(write_registry(tmp_path, "MODELS = {}"))


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 2}', '{"format_version": 1, "rows": [{}]}'])
def test_a_file_that_holds_something_else_is_refused_and_kept(tmp_path, text):
    (path := tmp_path / "results.json").write_text(text)
    with pytest.raises(LabError, match="does not hold a survey's results"):
        Results.resume(path, {})
    assert path.read_text() == text


@pytest.mark.parametrize("name", ["single", "all"])
def test_every_recorded_fault_has_someone_to_blame(name):
    faulty = [row["architecture"] for row in recorded_run(name).rows.values() if row["verdict"].is_fault]
    assert faulty and all(map(seen_in, faulty))


def report(verdict=Verdict.NOISE, vllm_class=OWN):
    workloads = [WorkloadVerdict("single", verdict, None)]
    findings = {Verdict.NOISE: [], Verdict.LOGIC: [UNEXPLAINED]}[verdict]
    return Report(findings, Coverage(comparisons=1), provenance={"vllm_class": vllm_class}, workloads=workloads)


def raising(error):
    def check():
        raise error

    return check


@pytest.fixture
def survey(monkeypatch, capsys, tmp_path):
    """Runs the command with each architecture's check replaced. Gives its status, its output, and what it checked."""
    monkeypatch.setenv("ARIA_LAB_CACHE", str(tmp_path / "cache"))

    def call(checks, *arguments):
        checked = []

        def prepared(engine, settings, needed_args):
            checked.append(settings.model.name)
            reports.append(checks[settings.model.name]())
            return nullcontext(Run(engine, settings, RunConfig(None, None), None, None, [], None))

        reports = []
        monkeypatch.setattr(surveying, "prepared", prepared)
        monkeypatch.setattr(Run, "plans", lambda run: ([], {}))
        monkeypatch.setattr(Run, "record_plans", lambda *_: None)
        monkeypatch.setattr(surveying, "_judged", lambda *_: surveying.Outcome(reports[-1]))
        status = run(["survey", *checks, "--json", *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else err, checked

    return call


@pytest.mark.vllm
class TestCommand:
    def test_it_survives_a_crash_and_a_hang_and_passes_neither(self, survey):
        checks = {"opt": raising(KeyError("w")), "gptj": threading.Event().wait, "llama": report}
        status, found, _ = survey(checks, "--timeout", 2)
        assert status == 3
        assert [row["verdict"] for row in found["rows"]] == ["inconclusive", "inconclusive", "rounding noise"]
        assert [row["reason"] for row in found["rows"]] == ["KeyError: 'w'", "It did not finish in 2 s", None]

    def test_it_goes_on_after_an_interruption_and_then_starts_afresh(self, survey):
        assert survey({"opt": report, "llama": raising(KeyboardInterrupt())})[0] == 130
        status, found, checked = survey({"opt": report, "llama": report})
        assert (status, checked, len(found["rows"])) == (0, ["llama"], 2)
        assert "measured earlier" in found["notes"][-1]
        assert survey({"opt": report, "llama": report})[2] == ["opt", "llama"]

    def test_a_results_file_is_kept_retried_and_never_mixed(self, survey, tmp_path):
        kept, sound = ("--results", tmp_path / "results.json"), {"opt": report, "llama": report}
        survey({"opt": report, "llama": raising(LabError("No."))}, *kept)
        assert survey(sound, *kept)[::2] == (3, [])
        assert survey(sound, *kept, "--retry")[::2] == (0, ["llama"])
        status, message, checked = survey(sound, *kept, "--tp", 2)
        assert (status, checked) == (2, []) and "tp was 1, and is now 2" in message

    def test_jobs_side_by_side_keep_each_row_and_leave_nothing_when_interrupted(self, survey, monkeypatch, tmp_path):
        add, started = Results.add, []

        def add_until_interrupted(results, row):
            add(results, row)
            if len(results.rows) == 3:
                started.extend(set(psutil.Process().children(recursive=True)) - before)
                raise KeyboardInterrupt

        monkeypatch.setattr(Results, "add", add_until_interrupted)
        before, path = set(psutil.Process().children(recursive=True)), tmp_path / "results.json"
        names = dict.fromkeys(("opt", "llama", "phimoe", "mixtral", "gemma"))
        assert survey(names, "--jobs", 2, "--workload", "single", "--results", path)[0] == 130
        rows = Results.read(path).rows
        assert len(rows) == 3 and all(row["verdict"].is_fault == (name == "phimoe") for name, row in rows.items())
        assert all(row["vllm_class"] for row in rows.values())
        assert len(started) >= 6 and not [each for each in started if each.is_running() and each.status() != "zombie"]

    def test_the_transformers_backend_is_counted_apart(self, survey):
        checks = {"opt": lambda: report(Verdict.LOGIC), "llama": lambda: report(vllm_class=BACKEND)}
        status, found, _ = survey(checks)
        assert status == 1 and "compared with itself" in found["notes"][0]
        assert found["counts"] == {
            "text, Transformers backend": {"rounding noise": 1},
            "text, vLLM's own code": {"logic bug": 1},
        }

    @pytest.mark.parametrize(
        ("name", "arguments", "words"),
        [
            ("lama", (), "Did you mean llama?"),
            ("opt", ("--lora", "x"), "--lora"),
            ("opt", ("--timeout", 0), "positive"),
            ("opt", ("--jobs", 0), "at least 1"),
        ],
    )
    def test_bad_input_is_refused_before_any_check(self, survey, name, arguments, words):
        status, message, checked = survey({name: report}, *arguments)
        assert (status, checked) == (2, []) and words in message
