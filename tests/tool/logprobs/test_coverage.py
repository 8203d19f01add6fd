"""A clean verdict covers every position that was handed in."""

import copy
import json
import math

import pytest
import torch
from hypothesis import given, strategies as st

from aria_tiny_lab import assert_logprobs_agree
from aria_tiny_lab.cli import run
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.hub import DONOR
from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.core.reply import Reply
from aria_tiny_lab.incidents.rms_norm import greedy_replies
from aria_tiny_lab.tool.logprobs.judge import compare_logprobs


def sound_pair(shape=(16, 64, 500), scale=3.0, seed=0):
    logits, noise = scale * torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    return logits.bfloat16(), (logits + 0.004 * noise).bfloat16()


@pytest.mark.parametrize(
    ("part", "factor", "place"),
    [
        (3, 0, "sequence 3, position 0"),
        (9, 0.5, "sequence 9, position 0"),
        ((slice(None), slice(-7, None)), 0, "sequence 0, position 57"),
        ((5, slice(20, 30)), 0.5, "sequence 5, position 20"),
    ],
)
def test_spoiled_rows_raise_and_are_placed(part, factor, place):
    a, b = sound_pair()
    assert assert_logprobs_agree(a, b, dtype="bfloat16", strict=True).verdict == "rounding noise"
    b[part] *= factor
    with pytest.raises(AssertionError, match=f"logic bug at {place}\n"):
        assert_logprobs_agree(a, b, dtype="bfloat16")


@given(
    st.sampled_from(["row", "stretch", "stretch of every row", "slice of the vocabulary"]),
    st.tuples(st.integers(0, 7), st.integers(0, 31), st.integers(1, 12)),
    st.sampled_from([lambda x: 0 * x, lambda x: x / 2, lambda x: -x, lambda x: 2 * x, lambda x: x * math.nan]),
    st.sampled_from([0.5, 3.0]),
)
def test_a_gross_spoil_is_never_noise(kind, where, spoil, scale):
    (row, start, length), (a, b) = where, sound_pair((8, 32, 500), scale)
    stretch, tokens = slice(start, start + length), slice(14 * start, 14 * start + 5 * length)
    part = {"row": row, "stretch": (row, stretch), "stretch of every row": (slice(None), stretch)}.get(
        kind, (..., tokens)
    )
    b[part] = spoil(b[part])
    assert compare_logprobs(a, b, "bfloat16").verdict != "rounding noise"


def test_tokens_that_are_never_among_the_best_count_too():
    a, b = sound_pair()
    a[..., 400:] -= 20
    b[..., 400:450] -= 20
    b[..., 450:] -= 30
    assert "50 tokens of the vocabulary, from 450 to 499" in compare_logprobs(a, b).cause


def test_one_nan_is_reported_where_it_is():
    a, b = sound_pair()
    b[3, 5, 7] = math.nan
    assert compare_logprobs(a, b).location == "sequence 3, position 5"


@torch.no_grad()
def test_a_doubled_bos_in_float32_raises_and_bfloat16_that_was_cast_up_does_not():
    checkpoint = resolve(DONOR)
    ids = torch.tensor([[1, 1, *checkpoint.tokenizer.encode(PASSAGES[0])[:40]]])
    model = checkpoint.load()
    once, twice = model(ids[:, 1:]).logits, model(ids).logits[:, 1:]
    with pytest.raises(AssertionError):
        assert_logprobs_agree(once, twice)
    narrow = checkpoint.load(torch.bfloat16)(ids[:, 1:]).logits
    assert not compare_logprobs(once, narrow.float().numpy()).verdict.is_fault


@pytest.mark.parametrize("apart", [0.1, 0.4])
def test_float32_arrays_on_no_grid_raise_without_being_told_their_dtype(apart):
    logits, noise = torch.randn(2, 2, 32, 500, generator=torch.Generator().manual_seed(0))
    with pytest.raises(AssertionError, match="too much for float32"):
        assert_logprobs_agree(5 * logits, 5 * logits + apart * noise)


def test_inconclusive_fails_unless_strict_is_off_and_nothing_compared_always_fails():
    a, b = sound_pair((1, 4, 500))
    with pytest.warns(UserWarning, match="too few positions"):
        assert_logprobs_agree(a, b, strict=False)
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_logprobs_agree(a, b)
    with pytest.raises(AssertionError, match="No position can be compared"):
        assert_logprobs_agree([Reply([1], [{}])], [Reply([1], [{}])], strict=False)


@pytest.mark.parametrize("as_replies", [False, True])
def test_float16_is_held_to_float16s_noise(as_replies):
    logits, noise = torch.randn(2, 2, 32, 500, generator=torch.Generator().manual_seed(0))
    logits = 3 * logits + 10

    def verdict(candidate, dtype):
        sides = [logits, candidate]
        if as_replies:
            sides = [[Reply([7] * 32, each.logprobs, 32) for each in greedy_replies(side, 20)] for side in sides]
        return compare_logprobs(*sides, dtype).verdict

    assert verdict((logits + 0.003 * noise).half(), "float16") == "rounding noise"
    assert verdict(logits + 0.12 * noise, "float16") == verdict((logits + 0.12 * noise).half(), "float16")
    assert verdict(logits + 0.12 * noise, "float16") == "logic bug"
    assert not verdict(logits + 0.12 * noise, "bfloat16").is_fault


def echo(positions):
    tops = [None] + [{"x": -0.37, "y": -3.21, "z": -4.9} for _ in range(positions)]
    return {"tokens": ["x"] * (positions + 1), "token_logprobs": [None] + [-0.37] * positions, "top_logprobs": tops}


def without_values(logprobs, value):
    logprobs["token_logprobs"][3:] = [value] * 61
    logprobs["top_logprobs"][3:] = [dict.fromkeys("xyz", value)] * 61


def without_entries(logprobs, _):
    logprobs["token_logprobs"][3:] = logprobs["top_logprobs"][3:] = [None] * 61


def cut_short(logprobs, _):
    logprobs |= echo(2)


@pytest.mark.parametrize(
    ("spoil", "value"), [(without_values, None), (without_values, -9999.0), (without_entries, None), (cut_short, None)]
)
def test_null_or_truncated_replies_are_counted_and_never_exit_0(tmp_path, capsys, spoil, value):
    whole = [{"choices": [{"logprobs": echo(63)}]} for _ in range(8)]
    spoiled = copy.deepcopy(whole)
    for reply in spoiled:
        spoil(reply["choices"][0]["logprobs"], value)
    (tmp_path / "a").write_text(json.dumps(whole))
    (tmp_path / "b").write_text(json.dumps(spoiled))
    for sides in ("ab", "ba"):
        assert run(["compare", *(str(tmp_path / name) for name in sides)]) == 3
        assert "488 of 504 positions" in capsys.readouterr().out


def test_a_truncated_prompt_is_counted_too():
    entry = {"7": {"logprob": -2.3, "rank": 2}, "5": {"logprob": -0.4, "rank": 1}}
    whole, cut = ({"choices": [{"prompt_logprobs": [None] + [entry] * count}]} for count in (30, 10))
    report = compare_logprobs(whole, cut)
    assert report.verdict == "inconclusive" and "20 of 30 positions are missing" in str(report)


@pytest.mark.parametrize(
    ("part", "place"), [(3, "sequence 3, position 0"), ((slice(None), slice(-5, None)), "position 59")]
)
def test_in_float32_a_row_or_a_stretch_that_is_a_little_off_raises(part, place):
    logits, noise = torch.randn(2, 16, 64, 500, generator=torch.Generator().manual_seed(0))
    a, b = 6 * logits, 6 * logits
    b[part] += 0.3 * noise[part]
    with pytest.raises(AssertionError, match=place):
        assert_logprobs_agree(a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unlikely_tokens_that_are_missing_at_one_position_are_masked(dtype):
    a = 3 * torch.randn(12, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
    a[:, 400:] -= 20
    b = a.clone()
    b[7, 400:] = -math.inf
    report = compare_logprobs(a, b)
    assert (report.verdict, report.location, report.cause_kind) == (
        "logic bug",
        "sequence 0, position 7",
        "masked token",
    )


@pytest.mark.parametrize("value", [None, -9999.0, math.nan, -25.0])
def test_a_tokens_own_logprob_is_not_hidden_by_the_list_of_the_best(value):
    spoiled = echo(20) | {"token_logprobs": [None] + [value] * 20}
    sides = ({"choices": [{"logprobs": logprobs}]} for logprobs in (echo(20), spoiled))
    assert compare_logprobs(*sides).verdict != "rounding noise"


@pytest.mark.parametrize("other", [echo(9), None])
def test_a_reply_with_no_logprobs_among_others_is_counted(other):
    sides = ([{"choices": [{"logprobs": each}]} for each in (echo(9), last)] for last in (other, None))
    assert compare_logprobs(*sides).verdict == "inconclusive"


def test_padding_that_both_sides_zeroed_is_no_fault():
    a, b = sound_pair()
    a[:, 20:] = b[:, 20:] = 0
    assert compare_logprobs(a, b).verdict == "rounding noise"
