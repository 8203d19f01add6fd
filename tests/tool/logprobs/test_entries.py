"""Single entries are held to the floor, and an array's last axis must be a vocabulary."""

import pytest
import torch
from hypothesis import given, strategies as st

from aria_tiny_lab import LabError, assert_logprobs_agree
from aria_tiny_lab.core.reply import Reply
from aria_tiny_lab.incidents.rms_norm.upstream_test import greedy_replies
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def draw(seed=0, shape=(2, 24, 400)):
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + 8


def listed(logits, top):
    return [Reply([7] * len(reply.tokens), reply.logprobs, len(reply.tokens)) for reply in greedy_replies(logits, top)]


def swap_the_best_two(row):
    best = row.topk(2)
    row[best.indices] = best.values.flip(0)


def lower_the_best(row):
    row[row.argmax()] -= 3


def raise_the_third(row):
    row[row.topk(3).indices[-1]] += 3


@given(
    st.integers(0, 999),
    DTYPES,
    st.sampled_from([swap_the_best_two, lower_the_best, raise_the_third]),
    st.integers(0, 23),
    st.booleans(),
)
def test_a_few_wrong_logits_at_one_position_are_found_and_routers_are_no_excuse(seed, dtype, spoil, position, moe):
    reference = draw(seed)
    reference[1, position, 5] = reference[1, position].max() + 3
    candidate = reference.clone()
    spoil(candidate[1, position])
    report = compare_logprobs(reference, candidate.to(dtype), moe=moe)
    assert (report.verdict, report.location) == ("logic bug", f"sequence 1, position {position}")
    for top in (5, 20):
        sides = listed(reference, top), listed(candidate.to(dtype), top)
        assert compare_logprobs(*sides, moe=moe).verdict in ("logic bug", "inconclusive")


def test_every_tenth_first_choice_may_not_lose_three_nats():
    reference = draw(shape=(200, 2000))
    candidate = reference.clone()
    for row in candidate[3::10]:
        lower_the_best(row)
    with pytest.raises(AssertionError, match="logic bug at sequence 0, position 3\n"):
        assert_logprobs_agree(reference, candidate.bfloat16())


@pytest.mark.parametrize("offset", [0, -100])
def test_one_token_that_is_three_nats_up_is_named_even_on_gpt2s_coarse_grid(offset):
    reference = draw() + offset
    reference[..., 77] -= 10  # so it is never among the best
    candidate = reference.clone()
    candidate[..., 77] += 3
    assert compare_logprobs(reference, reference.bfloat16()).verdict == "rounding noise"
    report = compare_logprobs(reference, candidate.bfloat16())
    assert report.verdict == "logic bug" and "token 77" in report.cause


def test_a_confident_choice_that_changes_is_never_clean_however_coarse_the_grid():
    reference = draw() - 100
    reference[0, 4, :2] = reference[0, 4].max() + torch.tensor([4, 2.5])
    candidate = reference.clone()
    swap_the_best_two(candidate[0, 4])
    report = compare_logprobs(reference, candidate.bfloat16(), moe=True)
    assert report.verdict == "inconclusive" and "confident first choice" in str(report)


@pytest.mark.parametrize("mask", [-torch.inf, -1e4, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_masked_token_is_a_logic_bug_even_in_a_quantised_model(mask, dtype):
    reference = draw()
    candidate = reference.index_fill(-1, torch.tensor([2]), mask).to(dtype)
    for quantised in (False, True):
        report = compare_logprobs(reference, candidate, quantised=quantised)
        assert (report.verdict, report.cause_kind) == ("logic bug", "masked token") and "token 2 " in report.cause


def test_a_float32_port_that_is_exact_only_at_first_is_a_logic_bug():
    """As with a wrong RoPE base, which leaves position 0 alone."""
    reference = draw()
    candidate = reference + 0.02 * (draw(1) - 8)
    assert compare_logprobs(reference, candidate).doubt.kind == "unknown dtype"
    candidate[:, 0] = reference[:, 0]
    for dtype in (None, "float32"):
        report = compare_logprobs(reference, candidate, dtype)
        assert (report.verdict, report.location) == ("logic bug", "sequence 0, position 1")


@pytest.mark.parametrize(("declared", "ran"), [("float32", torch.float16), ("float16", torch.bfloat16)])
def test_a_coarser_grid_than_was_declared_is_a_precision_defect(declared, ran):
    reference = draw()
    candidate = (reference + 4 * torch.finfo(ran).eps * (draw(1) - 8)).to(ran)
    assert compare_logprobs(reference, candidate, declared).verdict == "precision defect"


@given(
    st.integers(0, 999),
    st.sampled_from([(8, 32), (1, 5000), (64,), (4, 3)]),
    st.sampled_from([0.01, 2, 12]),
    st.sampled_from([0, -2, 2]),
)
def test_the_logprobs_of_sampled_tokens_are_refused_with_the_cause(seed, shape, depth, shift):
    sampled = -depth * torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    with pytest.raises(LabError, match="tokens, and not a vocabulary"):
        assert_logprobs_agree(sampled, sampled + shift)


def test_sampled_logprobs_with_padding_or_a_further_axis_do_not_agree_either():
    sampled = -2 * torch.rand(2, 8, 32, generator=torch.Generator().manual_seed(0))
    assert compare_logprobs(sampled, sampled - 2).verdict == "logic bug"
    padded = sampled[0] * (torch.arange(32) < torch.arange(8)[:, None])
    with pytest.raises(LabError, match="tokens, and not a vocabulary"):
        assert_logprobs_agree(padded, 2 * padded)


def test_probabilities_are_not_taken_for_logits():
    with pytest.raises(LabError, match="are probabilities"):
        assert_logprobs_agree(draw().softmax(-1), draw(1).softmax(-1))
