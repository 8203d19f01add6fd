"""Triton's interpreter as the lab changes it, bit for bit. It runs in a host, since the interpreter is global."""

import pytest

from aria_tiny_lab.core.processes.ranks import Host, Remote
from aria_tiny_lab.vllm_engine.cpu import ENVIRONMENT

pytestmark = pytest.mark.triton


@pytest.fixture(scope="module")
def interpreted():
    with Host(["interpreted"], ENVIRONMENT) as host, host.ranks(1, Remote("interpreted", "Casts")) as ranks:
        yield lambda *call: ranks.call(*call)[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16"])
def test_every_value_midpoint_and_neighbour_rounds_as_torch_rounds_it(interpreted, dtype):
    compared, wrong = interpreted("narrowing", dtype)
    assert compared > 900 and wrong == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_every_value_widens_exactly(interpreted, dtype):
    assert interpreted("widening", dtype) == 0


def test_arithmetic_in_bfloat16_rounds_after_each_operation(interpreted):
    assert interpreted("arithmetic") == 0


def test_fp8_saturates_as_a_gpus_cast_does(interpreted):
    assert interpreted("cast", [1e6, -470.0], "float8_e4m3fn") == [448, -448]


def test_a_shortcut_gives_the_type_and_the_bits_that_triton_does():
    with Host(["interpreted"], ENVIRONMENT) as host, host.ranks(1, Remote("interpreted", "Shortcuts")) as ranks:
        [(compared, wrong)] = ranks.call("differing")
    assert compared > 4000 and not wrong


@pytest.mark.parametrize(("seed", "first"), [(0, 0), (7, 1000), (2**40 + 3, 2**31 - 100), (-5, 2**33)])
def test_random_numbers_have_the_bits_of_tritons_own(interpreted, seed, first):
    ours, theirs = interpreted("random_numbers", seed, first)
    assert ours == theirs and len(set(ours)) == len(ours)
