"""Small kernels for a process that has TRITON_INTERPRET set."""

import torch
import triton
import triton.language as tl

from aria_tiny_lab.vllm_engine.cpu import interpreter

interpreter.install()


@triton.jit
def copy(source, target, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count).to(target.dtype.element_ty), mask=at < count)


@triton.jit
def square_and_add(source, target, BLOCK: tl.constexpr):
    x = tl.load(source + tl.arange(0, BLOCK))
    tl.store(target + tl.arange(0, BLOCK), x * x + x)


def cast(values, dtype):
    out = torch.empty(len(values), dtype=dtype)
    copy[(1,)](values, out, len(values), triton.next_power_of_2(len(values)))
    return out


def every_value(dtype):
    bits = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    return bits[bits.view(dtype).float().isfinite()].view(dtype)


def differing(ours, theirs):
    return int((ours.view(torch.uint8) != theirs.view(torch.uint8)).sum())


class Casts:
    def __init__(self, rank, rendezvous):
        torch.manual_seed(0)

    def cast(self, values, name):
        return cast(torch.tensor(values), getattr(torch, name)).float().tolist()

    def narrowing(self, name):
        dtype = getattr(torch, name)
        grid = every_value(dtype).float().sort().values
        ties = grid[:-1] / 2 + grid[1:] / 2
        values = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1])])
        return len(values), differing(cast(values, dtype), values.to(dtype))

    def widening(self, name):
        values = every_value(getattr(torch, name))
        return differing(cast(values, torch.float32), values.float())

    def arithmetic(self):
        x = torch.randn(4096).bfloat16()
        out = torch.empty_like(x)
        square_and_add[(1,)](x, out, len(x))
        return differing(out, x * x + x)
