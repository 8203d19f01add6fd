import json

import pytest
import torch
from hypothesis import given, strategies as st

from aria_tiny_lab import LabError, assert_logprobs_agree
from aria_tiny_lab.core.reply import Reply
from aria_tiny_lab.incidents.rms_norm.upstream_test import greedy_replies, passes_top5
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs


def draw(seed=0):
    logits, noise = torch.randn(2, 2, 32, 300, generator=torch.Generator().manual_seed(seed))
    return 3 * logits + 12, noise


def forced(logits, top=5):
    """As a server reports a prompt's logprobs."""
    return [Reply([7] * 32, reply.logprobs, 32) for reply in greedy_replies(logits, top)]


@given(st.integers(0, 999), st.sampled_from([torch.bfloat16, torch.float16]), st.sampled_from([1, 5, 20]))
def test_sixteen_bit_rounding_is_never_a_fault(seed, dtype, top):
    logits, noise = draw(seed)
    rounded = (logits + 8 * torch.finfo(dtype).eps * noise).to(dtype)
    assert assert_logprobs_agree(logits, rounded).verdict == "rounding noise"
    assert not compare_logprobs(forced(logits, top), forced(rounded, top)).verdict.is_fault
    assert not compare_logprobs(greedy_replies(logits, top), greedy_replies(rounded, top)).verdict.is_fault


@given(st.integers(0, 999), st.sampled_from([torch.float32, torch.bfloat16]))
def test_an_error_of_a_nat_is_always_a_fault(seed, dtype):
    logits, noise = draw(seed)
    wrong = (logits + noise).to(dtype)
    with pytest.raises(AssertionError, match="logic bug at sequence 0"):
        assert_logprobs_agree(logits.to(dtype), wrong)
    assert compare_logprobs(forced(logits.to(dtype)), forced(wrong)).verdict.is_fault


def test_logits_logprobs_and_arrays_are_all_taken():
    logits, _ = draw()
    assert assert_logprobs_agree(logits[0].numpy() - 100, logits[0].log_softmax(-1)).verdict == "rounding noise"
    assert assert_logprobs_agree(logits, logits.log_softmax(-1).bfloat16().float()).verdict == "rounding noise"


def test_logprobs_that_do_not_add_up_to_one_are_not_mended():
    logprobs = draw()[0].log_softmax(-1)
    assert compare_logprobs(logprobs, logprobs - 0.5).verdict.is_fault


def test_a_few_router_flips_pass_in_a_model_with_routers_and_many_do_not():
    logits, noise = draw()
    logits, noise = logits / 5, noise / 3
    for flips, verdict in ((1, "rounding noise"), (6, "inconclusive"), (12, "logic bug")):
        size = torch.tensor([1] * flips + [0.05] * (32 - flips))[:, None]
        sides = logits.bfloat16(), (logits + size * noise).bfloat16()
        assert compare_logprobs(*sides, moe=True).verdict == verdict
        without_routers = compare_logprobs(*sides)
        assert without_routers.verdict == "logic bug" and ("--moe" in str(without_routers)) == (flips == 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_confident_flip_is_a_fault_and_is_shown_with_its_margin(dtype):
    logits = draw()[0].to(dtype)
    wrong = logits.clone()
    logits[1, 9, 3], wrong[1, 9, 4] = 30, 30
    report = compare_logprobs(logits, wrong)
    assert (report.verdict, report.location) == ("logic bug", "sequence 1, position 9")
    assert "First divergence: sequence 1, position 9. The reference chooses the token 3, and the other side 4." in str(
        report
    )


def test_a_small_error_is_inconclusive_until_the_dtype_is_known():
    logits, noise = draw()
    with pytest.warns(UserWarning, match="Say which dtype"):
        assert_logprobs_agree(logits, logits + 0.02 * noise, strict=False)
    assert compare_logprobs(logits, logits + 0.02 * noise, "float32").verdict.is_fault
    assert compare_logprobs(logits, logits + 0.02 * noise, torch.bfloat16).verdict == "rounding noise"


def test_nothing_is_compared_after_two_texts_part():
    a = Reply([1, 5], [{1: -0.75, 2: -0.875, 3: -3.0}, {5: -0.01, 6: -9.0}])
    b = Reply([2, 6], [{1: -0.875, 2: -0.75, 3: -3.0}, {6: -0.01, 5: -9.0}])
    report = compare_logprobs([a], [b])
    assert report.verdict == "inconclusive" and len(report.table) == 1 and passes_top5(a, b)
    assert not passes_top5(a, Reply([9], [{9: -0.1, 1: -3.0}]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_a_fault(value):
    logits = draw()[0]
    broken = logits.clone()
    broken[0, 3, 5] = value
    assert compare_logprobs(logits, broken).verdict == "precision defect"


def test_masked_tokens_are_no_fault():
    logits = draw()[0]
    logits[..., 10:] = -torch.inf
    assert compare_logprobs(logits, logits + 1).verdict == "rounding noise"


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (torch.zeros(3, 9), torch.zeros(4, 9), "shapes differ"),
        (torch.zeros(0, 9), torch.zeros(0, 9), "must be floats"),
        (torch.zeros(3, 9), [Reply([1], [{1: -1.0}])], "same form"),
        ([Reply([1], [{1: -1.0}])], [Reply(["a"], [{"a": -1.0}])], "by id"),
        ([Reply([1], [{1: -1.0}], 1)], [Reply([2], [{2: -1.0}], 1)], "different texts"),
    ],
)
def test_what_cannot_be_compared_is_an_error(a, b, message):
    with pytest.raises(LabError, match=message):
        assert_logprobs_agree(a, b)


def test_sixteen_bits_in_a_run_that_should_be_float32_are_a_defect():
    logits = draw()[0]
    assert compare_logprobs(logits, logits.bfloat16(), "float32").verdict == "precision defect"


def completion(first_top, first_own=-0.013):
    tops = [first_top] + [{"the": -0.013, "a": -5.1, "an": -6.2, "one": -7.3}] * 19
    logprobs = {"tokens": ["the"] * 20, "token_logprobs": [first_own] + [-0.013] * 19, "top_logprobs": tops}
    return {"choices": [{"logprobs": logprobs}]}


@pytest.mark.parametrize(
    ("top", "own"),
    [
        ({"the": -7.29, "a": -5.1, "an": -6.2}, -0.013),  # the chosen token is overwritten by one that decodes alike
        ({"the": -0.013, "a": -7.29, "an": -6.2}, -0.013),  # another one is
        ({"the": -9999.0, "a": -5.1, "an": -6.2, "one": -7.3}, -9999.0),
    ],
)
def test_a_servers_quirks_are_no_fault(top, own):
    sound = completion({"the": -0.013, "a": -5.1, "an": -6.2, "one": -7.3})
    assert not compare_logprobs(sound, completion(top, own)).verdict.is_fault
    assert not compare_logprobs(completion(top, own), sound).verdict.is_fault


def test_a_reply_agrees_with_itself_after_a_tool_has_sorted_its_keys():
    entry = {"7": {"logprob": -2.3, "rank": 2}, "5": {"logprob": -0.4, "rank": 1}}
    reply = {"choices": [{"prompt_logprobs": [None, entry, entry]}]}
    assert compare_logprobs(reply, json.loads(json.dumps(reply, sort_keys=True))).verdict == "rounding noise"


def test_beside_a_fault_a_smaller_error_is_not_called_noise():
    logits, noise = draw()
    size = torch.tensor([0, 0.05] + [1] * 30)[:, None]
    report = compare_logprobs(logits, logits + size * noise)
    assert report.table["status"][:3].tolist() == ["noise", "doubtful", "fault"]
    assert [line.get_label() for line in report.figure().axes[0].lines] == ["noise", "doubtful", "fault"]
