from contextlib import contextmanager

import pandas as pd
import pytest

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.course.look_up import NAMES
from aria_tiny_lab.course.survey_sample import matrix, survey
from aria_tiny_lab.tool.check.run import engine_for
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.survey import findings, fixes
from aria_tiny_lab.tool.survey.architectures import CONFIGS, shared_architectures, stored_config, stored_types
from aria_tiny_lab.tool.survey.findings import FINDINGS, KINDS, cited_in
from aria_tiny_lab.tool.survey.results import Results, recorded_run
from aria_tiny_lab.tool.survey.survey import PRELOAD, survey_row
from aria_tiny_lab.tool.tiny.shrink import parameter_count
from aria_tiny_lab.vllm_engine.engine import TESTED


def test_every_config_is_small_enough_to_run_as_written():
    counts = {name: parameter_count(resolve(CONFIGS / name).config) for name in stored_types()}
    assert len(counts) >= 40 and list(NAMES) == stored_types()
    assert max(counts.values()) < 2_000_000


def test_findings_name_real_configs_and_fixes():
    for finding in FINDINGS:
        assert finding.kind in KINDS or not finding.places
        assert finding.fix is None or callable(getattr(fixes, finding.fix))
        assert all(stored_config(finding.config(name))["model_type"] == name for name in finding.places)
        assert {status for *_, status in finding.places.values()} <= {"same", "fixed", "replaced"}


@pytest.mark.parametrize("arguments", [(["../survey"],), ([],), (["llama"], []), (["llama"], [0])])
def test_bad_requests_are_refused_before_vllm_starts(arguments):
    with pytest.raises(LabError, match="The survey"):
        survey(None, *arguments)


def test_the_matrix_tells_kinds_apart_by_shape():
    kinds = ["rounding noise", *KINDS, "unexplained", "cannot run"]
    rows = [{"architecture": f"a{i}", "tp": 1, "kind": kind, "fallback": i == 0} for i, kind in enumerate(kinds)]
    figure = matrix(pd.DataFrame(rows))
    assert len({line.get_marker() for ax in figure.axes for line in ax.lines}) == len(kinds)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()][:2] == ["a0*", "a1"]


@pytest.mark.vllm
def test_cited_lines_hold_the_cited_code():
    for finding in FINDINGS:
        for name in finding.places:
            assert finding.code in finding.source_line(name), (finding.title, name)


@pytest.fixture(scope="module")
def engine():
    with engine_for(Settings(""), PRELOAD) as engine:
        yield engine


@pytest.fixture(scope="module")
def cells(engine):
    """gpt2 is given a cause that is not its own, and ernie4_5 none."""
    wrong = {"gpt2": cited_in("phi3"), "ernie4_5": []}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(findings, "cited_in", lambda name: wrong.get(name, cited_in(name)))
        table = survey(engine, ["aria", "bloom", "falcon", "phimoe", "smollm3", "dbrx", *wrong], (1, 2))
    assert table.attrs["provenance"]["versions"]["vllm"] == TESTED
    return table.set_index(["architecture", "tp"])


@pytest.mark.vllm
class TestSurvey:
    def test_the_control_is_caught_only_when_sharded(self, cells):
        assert cells.loc[("aria", 1), "verdict"] == "rounding noise"
        cell = cells.loc["aria", 2]
        assert cell.location.endswith("layers.0.mlp")
        assert cell.cause == "shared_experts counted 2.00 times."
        assert (cell.verdict, cell.undone, cell.kind) == ("logic bug", "rounding noise", "upstream bug")

    def test_a_fault_at_every_size_is_located_and_undone(self, cells):
        assert set(cells.loc["phimoe", "location"]) == {"lm_head"}
        assert set(cells.loc["phimoe", "undone"]) == {"rounding noise"}

    def test_a_bias_added_outside_its_module_is_no_alarm(self, cells):
        assert set(cells.loc["falcon", "verdict"]) == {"rounding noise"}

    def test_a_residual_added_inside_the_reference_is_not_counted_as_error(self, cells):
        assert set(cells.loc["bloom", "location"]) == {"transformer.h.0.mlp"}
        assert cells.loc["bloom", "error"].max() < 1e-3

    def test_the_transformers_backend_is_visible(self, cells):
        assert set(cells[cells["fallback"]].index) == {("smollm3", 1), ("smollm3", 2)}

    def test_what_cannot_run_is_neither_a_pass_nor_a_fault(self, cells):
        cell = cells.loc["dbrx", 2]
        assert cell.verdict == "cannot run"
        assert "experts" in cell.reason
        assert "/" not in cell.reason

    @pytest.mark.parametrize("name", ["gpt2", "ernie4_5"])
    def test_a_wrong_or_missing_cause_explains_nothing(self, cells, name):
        assert set(cells.loc[name, "kind"]) == {"unexplained"}


@pytest.mark.vllm
def test_each_of_several_causes_is_located_on_its_own(engine):
    places = {
        "flex_olmo/use_configured_final_eps": "model.norm",
        "ministral3/remove_yarn_gain": "model.layers.0.self_attn",
        "ministral3/scale_late_queries": "model.layers.0.self_attn",
        "olmoe/normalise_top_k": "model.layers.0.mlp",
    }
    table = survey(engine, list(places), [1])
    assert table["location"].tolist() == list(places.values())
    assert set(table["undone"]) == {"rounding noise"}


@pytest.mark.vllm
def test_real_faults_get_the_right_class_and_go_with_their_fixes(engine):
    verdicts = {"apertus": "precision defect", "llama4_text": "logic bug", "deepseek_v3": "logic bug"}
    table = survey(engine, list(verdicts), [1])
    assert table["verdict"].tolist() == list(verdicts.values())
    assert set(table["undone"]) == {"rounding noise"}


def row_of(engine, name, *workloads):
    architecture = next(each for each in shared_architectures(engine.runtime.folder) if each.name == name)
    return survey_row(engine, Settings("", tiny=True, workloads=workloads), architecture, timeout=600)


@pytest.mark.vllm
@pytest.mark.parametrize("name", ["gpt2", "bloom"])
def test_a_known_fault_goes_with_a_change_of_config_or_a_fix(engine, name):
    row = row_of(engine, name, "single")
    assert (row["verdict"], row["control"]["verdict"]) == ("logic bug", "rounding noise")


@pytest.mark.vllm
@pytest.mark.parametrize("name", ["gemma3", "glm_ocr"])
def test_a_default_config_is_given_a_picture(engine, name):
    assert row_of(engine, name, "image")["workloads"] == {"image": "rounding noise"}


def double_an_mlp_of_the_tower(model):
    model.vision_tower.vision_model.encoder.layers[1].mlp.fc2.weight.data *= 2


@pytest.mark.vllm
def test_a_fault_in_the_tower_is_placed_in_its_layer(engine, monkeypatch):
    launch = engine.launch

    @contextmanager
    def spoilt(config):
        with launch(config) as live:
            live.apply(double_an_mlp_of_the_tower)
            yield live

    monkeypatch.setattr(engine, "launch", spoilt)
    row = row_of(engine, "gemma3", "image")
    assert row["verdict"] == "logic bug" and row["location"].endswith("encoder.layers.1")


def test_the_results_of_a_released_survey_of_every_workload_can_be_resumed():
    released = ["single", "batch", "chunked", "prefix", "reuse", "long", "speculative", "image", "lora"]
    saved = recorded_run("all")
    assert saved.settings["workloads"] == released
    assert Results.resume(saved.path, {"workloads": Settings("").wanted}).rows == saved.rows
