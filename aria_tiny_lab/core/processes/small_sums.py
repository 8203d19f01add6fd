"""A quicker all-reduce for small tensors, such as those of decoding, between CPU ranks on one machine.

gloo's own all-reduce passes pieces round a ring, in 2 x (ranks - 1) rounds of messages, and each message goes through a
second thread. Where ranks share cores, every such step waits for its turn on one. Here each rank sends its tensor over
a Unix socket to the first rank, which sends back the sum. That takes two rounds at any size, and every rank still gets
the same bits.
"""

import functools
import socket
import tempfile
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Above this many values, the time goes into moving them, and a ring shares that work better.
SMALL = 2**19
_LENGTH_BYTES = 8
_gloos_own = dist.all_reduce


def _bytes_of(tensor: Tensor) -> memoryview:
    """A contiguous tensor's own memory, and not a copy."""
    flat = tensor.detach().as_strided([tensor.numel()], [1])  # `view` would keep the stride of a single value
    return flat.view(torch.uint8).numpy().data


class Link:
    """One end of the socket between the first rank and another. A message is its length, and then its bytes."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        self.stream = connection.makefile("rwb")

    def send(self, data: memoryview) -> None:
        self.stream.write(len(data).to_bytes(_LENGTH_BYTES))
        self.stream.write(data)
        self.stream.flush()

    def receive(self, into: memoryview) -> None:
        header = bytearray(_LENGTH_BYTES)
        self._fill(header)
        length = int.from_bytes(header)
        if length != len(into):
            raise RuntimeError(f"One rank gave {length} bytes to an all-reduce, and another gave {len(into)}.")
        self._fill(into)

    def _fill(self, buffer: bytearray | memoryview) -> None:
        if self.stream.readinto(buffer) < len(buffer):
            raise ConnectionError("the other rank has gone")


def _accept_the_others(group: Any) -> list[socket.socket]:
    """In the order of their ranks. The sockets are in a private folder, which is gone once all are connected."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        paths = [f"{folder}/{rank}" for rank in range(1, group.size())]
        servers = [stack.enter_context(socket.create_server(path, family=socket.AF_UNIX)) for path in paths]
        dist.broadcast_object_list([folder], group=group, group_src=0)
        dist.barrier(group)
        return [server.accept()[0] for server in servers]


def _connect_to_the_first(group: Any) -> socket.socket:
    folder = [None]
    dist.broadcast_object_list(folder, group=group, group_src=0)
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(f"{folder[0]}/{group.rank()}")
    dist.barrier(group)
    return connection


@functools.cache
def _links(group: Any) -> list[Link]:
    """They are made at a group's first sum, and wait for as long as its own collectives would."""
    timeout = group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
    connections = _accept_the_others(group) if group.rank() == 0 else [_connect_to_the_first(group)]
    return [Link(connection, timeout) for connection in connections]


def _add_up(tensor: Tensor, others: list[Link]) -> None:
    """The first rank's part. It adds in the order of the ranks, whichever message arrives first."""
    part = torch.empty_like(tensor)
    part_bytes, sum_bytes = _bytes_of(part), _bytes_of(tensor)
    for other in others:
        other.receive(part_bytes)
        tensor += part
    for other in others:
        other.send(sum_bytes)


def _hand_in(tensor: Tensor, first: Link) -> None:
    """Every other rank's part. The sum takes the tensor's place."""
    data = _bytes_of(tensor)
    first.send(data)
    first.receive(data)


def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
    """As `torch.distributed.all_reduce`, which takes every call but a small sum on a CPU."""
    is_small_sum = op == dist.ReduceOp.SUM and 0 < tensor.numel() <= SMALL
    if not (is_small_sum and tensor.is_cpu and tensor.is_contiguous() and not async_op):
        return _gloos_own(tensor, op, group, async_op)
    group = group or dist.group.WORLD
    try:
        if group.rank() == 0:
            _add_up(tensor, _links(group))
        else:
            _hand_in(tensor, *_links(group))
    except OSError as error:
        raise RuntimeError(f"An all-reduce failed: {error}.") from error  # the type that torch's own raises
    return None
