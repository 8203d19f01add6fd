"""The reproduction helpers, as the README calls them."""

import pytest

from aria_tiny_lab import LabError, coherence_figure, drift, drift_figure, sweep


def test_sweep_takes_names_and_closes_the_engine_that_it_started(small_aria, nothing_left):
    table = sweep("lab", small_aria.folder, [1, 2], "float32", new_tokens=2)
    kl = table.set_index(["variant", "tp"])["kl"]
    assert kl["fixed", 2] < 1e-6 < kl["released", 2]
    assert len(coherence_figure(table).axes) == 3


def test_drift_takes_names(small_aria):
    table = drift(str(small_aria.folder), "truncate")
    assert (table["out_n_diff"] > 0).all()
    assert "emulated on" in drift_figure(table).get_suptitle()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sweep("sglang"), "Unknown engine 'sglang'. Use lab or vllm"),
        (lambda: sweep("lab", "tiny-aria", 4), "list of whole numbers"),
        (lambda: sweep("lab", "tiny-aria", "124"), "list of whole numbers"),
        (lambda: sweep("lab", "tiny-aria", prompts="Hello"), "list of texts"),
        (lambda: sweep("lab", "./nowhere"), "is not a folder"),
        (lambda: drift("tiny-mixtral", "aiter-mi300"), "Unknown kernel"),
        (lambda: drift("tiny-mixtral", print), "Unknown kernel"),
        (lambda: drift_figure(), "results of drift"),
        (lambda: coherence_figure("tiny-aria"), "results of sweep"),
    ],
)
def test_a_bad_argument_is_explained(call, message):
    with pytest.raises(LabError, match=message):
        call()
