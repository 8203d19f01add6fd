"""A clean verdict covers all that was handed in."""

import copy
import math

import pytest
import torch
from hypothesis import given, strategies as st
from support import small_model

from aria_tiny_lab import diagnose, record
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.core.traces.merge import merge_ranks
from aria_tiny_lab.core.traces.rows import Key, Rows
from aria_tiny_lab.course.faults.catalogue import record_as_engine

IDS = random_tokens(200, 3, 20)
MODEL = small_model(dtype=torch.bfloat16)
SPOILS = st.sampled_from([lambda x: 0 * x, lambda x: x / 2, lambda x: -x, lambda x: x + 3, lambda x: x * math.nan])


def with_hook(model, name, hook):
    changed = copy.deepcopy(model)
    changed.get_submodule(name).register_forward_hook(lambda _, args, out: hook(out))
    return changed


def test_a_head_with_half_its_vocabulary_is_a_fault():
    report = diagnose(MODEL, record(with_hook(MODEL, "lm_head", lambda out: out[..., :100]), IDS))
    assert (report.verdict, report.location) == (
        "logic bug",
        "lm_head",
    ) and "100 of the vocabulary's 200" in report.cause


def test_a_value_of_another_shape_is_named_and_leaves_the_verdict_open():
    candidate = copy.deepcopy(MODEL)
    mlp = candidate.model.layers[1].mlp
    for projection, padding in ((mlp.gate_proj, (0, 0, 0, 8)), (mlp.up_proj, (0, 0, 0, 8)), (mlp.down_proj, (0, 8))):
        projection.weight.data = torch.nn.functional.pad(projection.weight.data, padding)
    report = diagnose(MODEL, record(candidate, IDS))
    assert report.verdict == "inconclusive" and "model.layers.1.mlp.up_proj" in report.coverage.dropped
    assert "model.layers.1.mlp.up_proj" in str(report)


def test_one_nan_is_reported_where_it_is():
    def spoil(out):
        out[2, 5, 0] = math.nan

    report = diagnose(MODEL, record(with_hook(MODEL, "model.layers.1.mlp", spoil), IDS))
    assert report.location == "model.layers.1.mlp" and "first at sequence 2, position 5" in str(report)


@pytest.mark.parametrize("recorder", [lambda *given: record(*given[:2], decode_steps=given[2]), record_as_engine])
@pytest.mark.parametrize(("prompt", "steps", "cause"), [(500, 4, "decoding"), (1000, 0, "in 10 of the 1000 tokens")])
def test_three_percent_in_the_last_few_tokens_is_found(recorder, prompt, steps, cause):
    def spoil(out):
        if out.shape[1] == 1 or not steps:
            out[:, -10:] *= 1.03

    trace = recorder(with_hook(MODEL, "model.layers.1.mlp", spoil), random_tokens(200, 1, prompt), steps)
    report = diagnose(MODEL, trace)
    assert (report.verdict, report.location) == ("logic bug", "model.layers.1.mlp") and cause in report.cause
    assert report.cause_numbers["factor"] == pytest.approx(1.03, abs=0.004)


@given(
    st.sampled_from(["model.embed_tokens", "model.layers.0.mlp", "model.layers.1.input_layernorm", "lm_head"]),
    st.tuples(st.integers(0, 2), st.integers(0, 19), st.integers(1, 20), st.integers(0, 40), st.integers(16, 200)),
    SPOILS,
)
def test_a_spoiled_row_stretch_or_slice_is_never_noise(module, where, spoil):
    row, start, length, column, width = where
    part = row, slice(start, start + length), slice(column, column + width)

    def hook(out):
        out[part] = spoil(out[part])

    assert diagnose(MODEL, record(with_hook(MODEL, module, hook), IDS)).verdict != "rounding noise"


@given(st.integers(1, 3), st.integers(0, 59), st.integers(0, 99), SPOILS)
def test_one_spoiled_row_on_any_rank_is_never_noise(rank, row, value, spoil):
    traces = [record_as_engine(MODEL, IDS, 0, each) for each in range(4)]
    keys = list(traces[rank].rows)
    values = traces[rank].rows[keys[value % len(keys)]][0].values
    values[row] = spoil(values[row])
    report = diagnose(MODEL, merge_ranks(traces))
    assert (report.verdict, report.cause_kind) == ("logic bug", "ranks disagree"), keys[value % len(keys)]


@pytest.mark.parametrize("kind", ["opt", "llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("ids", [[[5]], [[5], [6]]])
def test_a_prompt_of_one_token_can_be_decoded_from(kind, ids):
    model = small_model(kind, **({"ffn_dim": 96, "word_embed_proj_dim": 64} if kind == "opt" else {}))
    assert diagnose(model, record(model, ids, decode_steps=1)).verdict == "rounding noise"


def test_a_value_that_another_rank_lacks_is_no_agreement():
    traces = [record_as_engine(MODEL, IDS, 0, rank) for rank in range(2)]
    del traces[1].rows[Key("1/mlp", 0, "out0")]
    assert diagnose(MODEL, merge_ranks(traces)).location == "model.layers.1.mlp"


def test_rows_that_are_missing_at_the_end_are_no_cache_hit():
    trace = record_as_engine(MODEL, IDS[:1], 0)
    trace.rows = {key: [Rows(rows.values[:3], rows.tags[:3])] for key, (rows,) in trace.rows.items()}
    report = diagnose(MODEL, trace)
    assert (report.verdict, report.coverage.cached_tokens) == ("inconclusive", 0) and "17 of the tokens" in str(report)


def test_nan_beyond_the_vocabulary_is_a_fault():
    padded = with_hook(MODEL, "lm_head", lambda out: torch.nn.functional.pad(out, (0, 8), value=math.nan))
    assert diagnose(MODEL, record_as_engine(padded, IDS, 0)).verdict == "logic bug"


def test_a_vocabulary_that_halves_in_decoding_is_a_fault():
    halved = with_hook(MODEL, "lm_head", lambda out: out[..., :100] if out.shape[1] == 1 else out)
    report = diagnose(MODEL, record(halved, IDS, decode_steps=2))
    assert (report.verdict, report.location) == ("logic bug", "lm_head") and "lm_head" in report.coverage.dropped


def test_a_tie_at_the_router_excuses_no_error():
    model = small_model("mixtral", torch.bfloat16)
    model.model.layers[1].mlp.gate.weight.data[1:] = model.model.layers[1].mlp.gate.weight.data[0]
    assert diagnose(model, record_as_engine(model, IDS, 0)).verdict == "rounding noise"
    report = diagnose(model, record_as_engine(with_hook(model, "model.layers.1.mlp", lambda out: 1.1 * out), IDS, 0))
    assert report.location == "model.layers.1.mlp"
