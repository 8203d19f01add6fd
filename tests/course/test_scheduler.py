import pytest
from hypothesis import given, strategies as st

from aria_tiny_lab import LabError
from aria_tiny_lab.core.workload import Workload
from aria_tiny_lab.course.scheduler import BLOCK, schedule

TEXT = list(range(100))
PROMPTS = st.builds(lambda start, count: TEXT[start : start + count], st.sampled_from([0, 16]), st.integers(1, 50))


@given(st.lists(PROMPTS, min_size=1, max_size=4), st.integers(1, 30), st.integers(0, 3), st.integers(0, 6))
def test_each_token_is_computed_once_or_comes_from_an_equal_prefix(prompts, budget, decode_steps, arrival):
    workload = Workload("any", prompts, decode_steps, budget, arrivals={len(prompts) - 1: arrival})
    steps = list(schedule(workload, 16))
    assert all(0 < sum(map(len, step.work.values())) <= budget for step in steps)
    for number, prompt in enumerate(prompts):
        computed = [position for step in steps for position in step.work.get(number, ())]
        cached = computed[0]
        assert computed == list(range(cached, len(prompt) + decode_steps))
        assert cached % BLOCK == 0 and cached < len(prompt)
        assert not cached or any(other[:cached] == prompt[:cached] for other in prompts[:number])


def test_a_prefix_is_shared_and_a_block_at_another_position_is_not():
    workload = Workload("hits", [TEXT[:40], TEXT[:33], TEXT[16:40]], 0, 64, arrivals={1: 1, 2: 1})
    assert [step.work for step in schedule(workload, 8)] == [{0: range(40)}, {1: range(32, 33), 2: range(24)}]


@pytest.mark.parametrize(("budget", "blocks", "message"), [(0, 8, "at least one token"), (64, 2, "cache is full")])
def test_what_the_model_cannot_schedule_is_explained(budget, blocks, message):
    with pytest.raises(LabError, match=message):
        list(schedule(Workload("any", [TEXT[:40]], 0, budget), blocks))
