import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from aria_tiny_lab import LabError, Verdict, assert_sampled_logprobs_agree
from aria_tiny_lab.tool.logprobs.arrays import align_arrays
from aria_tiny_lab.tool.logprobs.sampled import compare_sampled_logprobs as compare

SEEDS = st.integers(0, 99)
RAMP, ROW_3 = torch.linspace(0, 1, 32), torch.eye(8)[3, :, None]


def raw(logits):
    return logits


def top_p(logits):
    best = logits.softmax(-1).sort(descending=True)
    dropped = (best.values.cumsum(-1) - best.values >= 0.9).gather(-1, best.indices.argsort())
    return logits.masked_fill(dropped, -torch.inf)


def top_k(logits):
    return logits.masked_fill(logits < logits.topk(4).values[..., -1:], -torch.inf)


def run(seed=0, process=raw, noise=0.04, shape=(8, 32)):
    """A trainer's logprobs and a rollout's, from made-up logits that are flat at some positions and sharp at others."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(*shape, 100, generator=generator) * (1 + 7 * torch.rand(*shape, 1, generator=generator))
    noisy = logits + torch.as_tensor(noise)[..., None] * torch.randn(logits.shape, generator=generator)
    rollout = process(noisy).log_softmax(-1)
    tokens = rollout.exp().flatten(0, -2).multinomial(1, generator=generator).view(*shape, 1)
    return logits.log_softmax(-1).gather(-1, tokens)[..., 0], rollout.gather(-1, tokens)[..., 0]


def changed(change):
    def make(seed):
        trainer, rollout = run(seed)
        return trainer, change(rollout)

    return make


FAULTS = [
    ("temperature", lambda seed: run(seed, lambda logits: logits / 0.85)),
    ("temperature", lambda seed: run(seed, lambda logits: logits / 0.3)),
    ("temperature", lambda seed: run(seed, lambda logits: logits / 1.3)),
    ("processed", lambda seed: run(seed, top_p)),
    ("processed", lambda seed: run(seed, top_k)),
    ("shift", changed(lambda values: values.roll(1, 1))),
    ("shift", changed(lambda values: values.roll(-2, 1) - 0.05)),
    ("offset", changed(lambda values: values - 0.03)),
    ("offset", changed(lambda values: values + 0.5)),
    ("offset", changed(lambda values: values - 6)),
    ("scale", changed(lambda values: values / np.log(2))),
    ("growth", changed(lambda values: values - 0.4 * RAMP)),
    ("growth", lambda seed: run(seed, noise=0.04 + 0.8 * RAMP)),
    ("sequence", changed(lambda values: values - 0.4 * ROW_3)),
    ("sequence", changed(lambda values: values[[1, 0, 2, 3, 4, 5, 6, 7]])),
    ("sequence", lambda seed: run(seed, noise=0.04 + 2 * ROW_3)),
    ("other tokens", changed(lambda values: -12 + 2 * values.flip(0, 1))),
]


@given(SEEDS, st.sampled_from([(8, 32), (200,), (64, 4), (2, 300)]), st.sampled_from([0, 0.002, 0.04]), st.booleans())
def test_rounding_passes(seed, shape, noise, moe):
    report = assert_sampled_logprobs_agree(*run(seed, noise=noise, shape=shape), moe=moe)
    assert report.coverage.tokens == np.prod(shape) and "could go unseen" in repr(report)


@pytest.mark.parametrize(("kind", "make"), FAULTS, ids=[kind for kind, _ in FAULTS])
@pytest.mark.parametrize("seed", range(4))
def test_each_fault_is_named_on_either_side(kind, make, seed):
    sides, moe = make(seed)[:: -1 if seed % 2 else 1], seed > 1
    report = compare(*sides, moe=moe)
    assert (report.verdict, report.cause_kind) == (Verdict.LOGIC, kind)
    assert "aria-lab check" not in repr(report)
    with pytest.raises(AssertionError, match="logic bug"):
        assert_sampled_logprobs_agree(*sides, moe=moe)


def test_a_cause_comes_with_its_numbers():
    trainer, rollout = run()
    assert compare(trainer, rollout - 0.3).cause_numbers["offset"] == pytest.approx(-0.3, abs=0.01)
    assert compare(trainer, rollout.roll(-1, 1)).cause_numbers == {"tokens": -1}
    assert compare(trainer, rollout - ROW_3).location == "sequence 3"
    colder = run(process=lambda logits: logits / 0.9)
    assert compare(*colder).cause_numbers["ratio"] == pytest.approx(0.9, abs=0.04)
    assert compare(*colder[::-1]).cause_numbers["ratio"] == pytest.approx(1.11, abs=0.05)


def test_a_bad_sequence_does_not_hide_a_fault_in_the_others():
    trainer, rollout = run(process=lambda logits: logits / 0.8)
    assert [finding.kind for finding in compare(trainer, rollout - 3 * ROW_3).findings] == ["temperature", "sequence"]


@pytest.mark.parametrize("where", [np.s_[:, 0], np.s_[:, -1], np.s_[:, ::16], np.s_[2, 8:14], np.s_[::3, ::7]])
@pytest.mark.parametrize("moe", [False, True])
def test_an_error_in_a_few_tokens_does_not_pass(where, moe):
    trainer, rollout = run()
    rollout[where] -= 0.8
    assert compare(trainer, rollout, moe=moe).verdict != Verdict.NOISE


def test_a_sequence_of_nearly_certain_tokens_is_judged_by_their_odds():
    trainer, rollout = run()
    trainer[3] = -0.02 - 0.001 * RAMP
    rollout[3] = trainer[3] * torch.tensor([4, 1 / 4]).repeat(16)
    assert compare(trainer, rollout).verdict == Verdict.INCONCLUSIVE


def test_routers_excuse_a_token_that_is_a_little_far_off_and_none_that_is_wild():
    trainer, rollout = run()
    rare = rollout == rollout.min()
    verdicts = [compare(trainer, rollout - size * rare, moe=moe).verdict for size in (1.5, 5) for moe in (False, True)]
    assert verdicts == [Verdict.INCONCLUSIVE, Verdict.NOISE, Verdict.LOGIC, Verdict.INCONCLUSIVE]


def test_a_large_gap_with_no_pattern_raises_and_names_the_run_that_would_settle_it():
    with pytest.raises(AssertionError, match="(?s)^inconclusive.*in float32"):
        assert_sampled_logprobs_agree(*run(noise=0.2))


def test_the_dtype_sets_the_limit():
    verdicts = [compare(*run(), dtype=dtype).verdict for dtype in (torch.bfloat16, "float32")]
    assert verdicts == [Verdict.NOISE, Verdict.LOGIC]
    trainer, rollout = run(noise=1e-5)
    assert_sampled_logprobs_agree(trainer, rollout, dtype="float32")
    assert compare(trainer, rollout - 0.002, dtype="float32").cause_kind == "offset"
    assert compare(trainer, rollout.bfloat16(), dtype="float32").verdict == Verdict.PRECISION
    with pytest.raises(LabError, match="Unknown dtype"):
        compare(trainer, rollout, dtype="int8")


def test_a_run_that_looks_like_float32_is_not_excused_as_bfloat16():
    assert compare(*run(noise=1e-5 + 0.03 * ROW_3)).doubt.kind == "unknown dtype"


def test_padding_and_copies_add_no_evidence():
    trainer, rollout = run(noise=0.2)
    padded = [torch.nn.functional.pad(side, (0, 500), value=-1) for side in (trainer, rollout)]
    assert compare(*padded).verdict == Verdict.INCONCLUSIVE
    assert_sampled_logprobs_agree(*(side.repeat(64, 1) for side in run()))
    assert compare(*(side[:1, :8].repeat(64, 1) for side in run())).verdict == Verdict.INCONCLUSIVE


@pytest.mark.parametrize(
    ("sides", "mask"),
    [(run(shape=(1, 8)), None), (run(), torch.zeros(8, 32)), (torch.zeros(2, 8, 32), None), (([], []), None)],
)
def test_too_little_evidence_raises(sides, mask):
    with pytest.raises(AssertionError, match="^inconclusive"):
        assert_sampled_logprobs_agree(*sides, mask=mask)


FORMS = [
    lambda values: values.clone().requires_grad_(),
    lambda values: values.double().numpy(),
    lambda values: values.bfloat16(),
    lambda values: values.half()[..., None],
    lambda values: values.tolist(),
    lambda values: list(values.clone().requires_grad_()),
    lambda values: [list(row) for row in values.clone().requires_grad_()],
]


@pytest.mark.filterwarnings("error")
@given(
    st.sampled_from(FORMS),
    st.sampled_from([torch.bool, torch.int64, torch.bfloat16]),
    st.sampled_from([torch.nan, -torch.inf, torch.inf, 1.0, -100, 1e30]),
)
def test_whatever_lies_under_the_mask_is_ignored(form, mask_dtype, garbage):
    trainer, rollout = run()
    mask = torch.arange(32) >= torch.arange(8)[:, None]
    report = compare(form(trainer.where(mask, garbage)), form(rollout.where(mask, 0)), mask=mask.to(mask_dtype))
    assert (report.verdict, report.coverage.tokens) == (Verdict.NOISE, mask.sum())


def test_rows_may_have_different_lengths_and_be_paired_with_a_padded_side():
    trainer, rollout = run()
    mask = torch.arange(32) >= torch.arange(8)[:, None]
    mask[5] = False
    rollout[2, 10] -= 5
    rows = [[row[kept].tolist() for row, kept in zip(side, mask, strict=True)] for side in (trainer, rollout)]
    assert compare(*rows).location == "sequence 2, position 8"
    assert compare(trainer, rows[1], mask=mask).location == "sequence 2, position 10"


@pytest.mark.parametrize(
    ("value", "kind"), [(torch.nan, "NaN"), (torch.inf, "NaN"), (-torch.inf, "masked token"), (-9999, "masked token")]
)
def test_an_impossible_value_never_passes(value, kind):
    trainer, rollout = run()
    rollout[1, 2] = value
    for report in (compare(trainer, rollout), compare(rollout, trainer)):
        assert (report.cause_kind, report.location) == (kind, "sequence 1, position 2")
    assert compare(rollout, rollout).verdict != Verdict.NOISE


TRAINER, ROLLOUT = run()
LOGITS = 3 * torch.randn(2, 8, 50, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("reference", "candidate", "mask", "message"),
    [
        (TRAINER, -ROLLOUT, None, "candidate's values are positive"),
        (TRAINER.exp(), ROLLOUT.exp(), None, "give their logs"),
        (LOGITS, LOGITS, None, "use assert_logprobs_agree"),
        (LOGITS[0], LOGITS[0], None, "use assert_logprobs_agree"),
        (LOGITS[0] - 80, LOGITS[0] - 80, None, "use assert_logprobs_agree"),
        (LOGITS[0].log_softmax(-1), LOGITS[0].log_softmax(-1), None, "add up to 1"),
        (TRAINER, ROLLOUT[:, 1:], None, r"candidate has \[8, 31\]"),
        (TRAINER, ROLLOUT.T, None, "shapes differ"),
        (TRAINER, ROLLOUT, torch.ones(32), r"mask has \[1, 32\]"),
        (TRAINER, ROLLOUT, torch.full((8, 32), -torch.inf), "mask must hold"),
        (TRAINER, {"logprobs": 1}, None, "not an array"),
        (TRAINER, "logprobs.json", None, "not an array"),
        (None, ROLLOUT, None, "must be"),
    ],
)
def test_other_inputs_are_refused_with_the_cause(reference, candidate, mask, message):
    with pytest.raises(LabError, match=message):
        compare(reference, candidate, mask=mask)


def test_the_judge_of_whole_vocabularies_points_here():
    with pytest.raises(LabError, match="use assert_sampled_logprobs_agree"):
        align_arrays(TRAINER, ROLLOUT)


def test_the_report_has_a_row_for_each_position_and_a_figure():
    report = compare(TRAINER, ROLLOUT - 3 * (RAMP == 1))
    assert len(report.table) == 32 and report.table["status"].iloc[-1] == "fault"
    assert report.figure().axes
