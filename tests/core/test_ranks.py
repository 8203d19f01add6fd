import os
import signal
import threading

import pytest
import support
import torch

from aria_tiny_lab import LabError
from aria_tiny_lab.core.processes.capacity import share_cores
from aria_tiny_lab.core.processes.ranks import Host
from aria_tiny_lab.core.processes.small_sums import SMALL

pytestmark = pytest.mark.usefixtures("nothing_left")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "Rank 1 failed: KeyError: 'no such expert'"),
        ("die", "Rank 1 was killed by SIGKILL"),
    ],
)
def test_a_failing_rank_is_named_without_waiting_for_the_time_out(how, message):
    with Host(["support"]) as host:
        with pytest.raises(LabError, match=message), host.ranks(3, support.Unruly, timeout=3600) as ranks:
            ranks.call("act", how)
        with host.ranks(2, support.Unruly) as ranks:
            assert ranks.call("act", "well") == [[2.0] * 5] * 2
    assert host.log.exists()
    host.log.unlink()


@pytest.mark.parametrize("how", ["skip", "echo"])  # a peer's time-out can reach us after its side effects
def test_ranks_that_disagree_time_out_with_each_ones_last_collective(how):
    last = "rank 0: #2 all_reduce of 5 in disputed; rank 1: #1 all_reduce of 3 in agreed"
    with Host(["support"]) as host, pytest.raises(LabError, match=f"timed out after 3 s.*{last}"):
        with host.ranks(2, support.Unruly, timeout=3) as ranks:
            ranks.call("act", how)


@pytest.mark.parametrize("length", [4, 6])
def test_ranks_that_sum_unequal_sizes_get_an_error_and_no_sum(length):
    message = f"gave {4 * length} bytes.*another gave 20.*first disagree at #2: all_reduce of 5 in disputed"
    with Host(["support"]) as host, pytest.raises(LabError, match=message):
        with host.ranks(2, support.Unruly, timeout=3600) as ranks:
            ranks.call("act", length)


def test_a_notebooks_interrupt_ends_the_ranks_while_the_kernel_lives():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), Host(["support"]) as host, host.ranks(2, support.Unruly) as ranks:
            assert len(support.started()) == 3
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            ranks.call("act", "sleep")
    finally:
        signal.signal(signal.SIGINT, before)
    assert support.started() == []


@pytest.mark.parametrize("allowed", ["1", "", "4,2"])
def test_a_rank_takes_no_more_threads_than_its_caller_was_allowed(monkeypatch, allowed):
    monkeypatch.setenv("OMP_NUM_THREADS", allowed)
    with Host(["support"]) as host, host.ranks(1, support.Threads) as ranks:
        assert ranks.call("count") == [1 if allowed == "1" else share_cores(1)]


def test_every_rank_gets_the_sum_whether_it_goes_round_the_ring_or_not():
    with Host(["support"]) as host, host.ranks(3, support.Summer) as ranks:
        for length in (1, SMALL, SMALL + 1):
            for dtype in (torch.float32, torch.bfloat16):
                assert ranks.call("sum", length, dtype) == [[3 * (at % 7) + 3 for at in range(length)]] * 3


def test_a_small_sum_is_added_in_the_order_of_the_ranks_and_leaves_no_socket_on_disk():
    with Host(["support"]) as host, host.ranks(3, support.Summer) as ranks:
        for shape in ((), (0,), (1, 1), (3, 5, 7), (2048,), (70_001,)):
            for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64):
                parts, sums = zip(*ranks.call("sum_random", shape, dtype), strict=True)
                assert all(torch.equal(found, parts[0] + parts[1] + parts[2]) for found in sums)
        assert not any(path.is_socket() for path in host.scratch.rglob("*"))


def test_a_small_sum_stays_within_its_group():
    with Host(["support"]) as host, host.ranks(4, support.Summer) as ranks:
        assert ranks.call("sum_in_pairs") == [11, 11, 1100, 1100]


@pytest.mark.parametrize("size", [1, 3])
def test_a_gather_gives_the_parts_in_order_to_the_first_rank_alone(size):
    with Host(["support"]) as host, host.ranks(size, support.Summer) as ranks:
        assert ranks.call("gather") == [list(range(2 * size))] + [None] * (size - 1)
