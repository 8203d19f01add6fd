"""`diagnose` on quantised transformers models."""

import copy

import pytest
import torch
from support import small_model

from aria_tiny_lab import LabError, Trace, diagnose, record
from aria_tiny_lab.core.models.prompts import random_tokens
from aria_tiny_lab.course.faults import quantised as q
from aria_tiny_lab.tool.quantisation.grid import Grid

IDS = random_tokens(200, 2, 16, 0)
PLACE = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def model():
    model = small_model(hidden_size=128, intermediate_size=256)
    model.get_submodule(PLACE).weight.data[:128] *= 1.3  # as the parts of a fused layer differ
    return model


def quantised(model, grid=q.INT8, dtype=torch.float32):
    return q.quantise(copy.deepcopy(model).to(dtype), grid)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("grid", [q.INT8, q.INT4, q.FP8], ids=str)
def test_sound_quantisation_is_noise_if_declared_and_a_precision_defect_if_not(model, grid, dtype):
    trace = record(quantised(model, grid, dtype), IDS)
    declared, undeclared = diagnose(model, trace, quantised=True), diagnose(model, trace)
    assert declared.verdict == "rounding noise"
    assert f"Cost of the quantisation ({grid})" in str(declared)
    assert (undeclared.verdict, undeclared.cause_numbers["bits"]) == ("precision defect", grid.bits)
    assert str(grid) in undeclared.cause


@pytest.mark.parametrize("mistake", q.FAULTS, ids=lambda mistake: f"{mistake.make.__name__} in {mistake.grid}")
def test_a_mistake_is_placed_and_named_among_sound_matrices(model, mistake):
    candidate = q.quantise_wrongly(copy.deepcopy(model), mistake, f"{PLACE}.weight")
    report = diagnose(model, record(candidate, IDS), quantised=True)
    assert report.verdict.is_fault
    assert (report.location, report.cause_kind) == (PLACE, mistake.cause_kind)
    [advice] = [line for line in str(report).splitlines() if line.startswith("Next:")]
    assert "the candidate's code" not in advice  # which computes just what its weights say


@pytest.mark.parametrize("mistake", [q.FAULTS[0], q.FAULTS[5], q.FAULTS[6]], ids=lambda each: each.cause_kind)
def test_a_mistake_in_every_matrix_is_not_taken_for_the_usual_error(model, mistake):
    candidate = copy.deepcopy(model)
    for weight in q.matrices(candidate).values():
        weight.copy_(mistake.make(weight, mistake.grid))
    report = diagnose(model, record(candidate, IDS), quantised=True)
    assert (report.verdict, report.cause_kind) == ("logic bug", mistake.cause_kind)


def test_a_fault_far_below_the_cost_of_int4_is_found(model):
    candidate = quantised(model, q.INT4)
    candidate.model.layers[0].mlp.register_forward_hook(lambda _, args, output: output * 1.001)
    report = diagnose(model, record(candidate, IDS), quantised=True)
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", "model.layers.0.mlp", "gain")


@pytest.mark.parametrize("name", ["model.layers.1.input_layernorm", "model.embed_tokens", "lm_head"])
def test_quantisation_does_not_excuse_other_weights(model, name):
    candidate = quantised(model)
    candidate.get_submodule(name).weight.data *= 1.01
    report = diagnose(model, record(candidate, IDS), quantised=True)
    assert (report.verdict, report.location) == ("logic bug", name)


def test_a_gain_of_the_stated_size_is_found(model):
    candidate = quantised(model, q.INT4)
    stated = str(diagnose(model, record(candidate, IDS), quantised=True)).partition("a gain over ")[2]
    candidate.get_submodule(PLACE).weight.data *= 1 + 1.5 * float(stated.partition("%")[0]) / 100
    assert diagnose(model, record(candidate, IDS), quantised=True).location == PLACE


def test_fewer_bits_than_the_user_states_are_a_defect(model):
    report = diagnose(model, record(quantised(model, q.INT4), IDS), quantised="int8")
    assert (report.verdict, report.cause_numbers["bits"]) == ("precision defect", 4)


def test_rescaled_channels_are_sound_only_if_something_undoes_them(model):
    factors = torch.linspace(0.5, 2, 128)
    smoothed = copy.deepcopy(model)
    layer = smoothed.model.layers[1]
    layer.post_attention_layernorm.weight.data /= factors
    layer.mlp.gate_proj.weight.data *= factors
    assert diagnose(model, record(quantised(smoothed), IDS), quantised=True).verdict == "logic bug"
    layer.mlp.up_proj.weight.data *= factors
    assert diagnose(model, record(quantised(smoothed), IDS), quantised=True).verdict == "rounding noise"


def test_rounded_inputs_are_followed_so_a_small_fault_still_shows(model):
    def round_input(_, args):
        return Grid("int", 8).quantise(args[0]).values()

    candidate = quantised(model)
    for name in q.matrices(candidate):
        candidate.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(round_input)
    assert diagnose(model, record(candidate, IDS), quantised=True).verdict == "rounding noise"
    assert diagnose(model, record(candidate, IDS)).verdict == "precision defect"
    candidate.get_submodule(PLACE).register_forward_hook(lambda _, args, output: output * 1.001)
    assert diagnose(model, record(candidate, IDS), quantised=True).location == PLACE


def test_the_weights_travel_in_the_trace_and_the_reference_is_left_alone(model, tmp_path):
    before = copy.deepcopy(model.state_dict())
    trace = record(quantised(model, q.INT4), IDS)
    trace.save(tmp_path / "trace")
    assert str(diagnose(model, Trace.load(tmp_path / "trace"))) == str(diagnose(model, trace))
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert not record(model, IDS).own_weights


def test_what_cannot_be_judged_is_refused(model):
    other = small_model(hidden_size=128, intermediate_size=256, seed=1)
    with pytest.raises(LabError, match="another model"):
        diagnose(model, record(quantised(other), IDS), quantised=True)
    with pytest.raises(LabError, match="keep_weights=True"):
        diagnose(model, record(quantised(model), IDS, keep_weights=False), quantised=True)
    with pytest.raises(LabError, match="'int2' to 'int8'"):
        diagnose(model, record(model, IDS), quantised="4 bits")


def test_scales_that_are_wrong_in_no_known_pattern_are_named_as_wrong(model):
    candidate = quantised(model)
    weight = candidate.get_submodule(PLACE).weight
    weight.data *= 1.2 + torch.rand(len(weight), 1, generator=torch.Generator().manual_seed(0))
    report = diagnose(model, record(candidate, IDS), quantised=True)
    assert (report.location, report.cause_kind) == (PLACE, "wrong scales")
