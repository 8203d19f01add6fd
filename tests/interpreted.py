"""Small kernels for a process that has TRITON_INTERPRET set."""

from itertools import product
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

from aria_tiny_lab.vllm_engine.cpu import interpreter, philox
from aria_tiny_lab.vllm_engine.cpu.shortcuts import OPERATORS

interpreter.install()


@triton.jit
def copy(source, target, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count).to(target.dtype.element_ty), mask=at < count)


@triton.jit
def square_and_add(source, target, BLOCK: tl.constexpr):
    x = tl.load(source + tl.arange(0, BLOCK))
    tl.store(target + tl.arange(0, BLOCK), x * x + x)


@triton.jit
def draw(target, seed, first, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    a, b, c, d = tl.randint4x(tl.randint(seed, first), first + at)
    tl.store(target + at, a)
    tl.store(target + BLOCK + at, b)
    tl.store(target + 2 * BLOCK + at, c)
    tl.store(target + 3 * BLOCK + at, d)


def drawn(seed, first):
    out = torch.zeros(4 * 64, dtype=torch.int64)
    draw[(1,)](out, seed, first, 64)
    return out.tolist()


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

    def random_numbers(self, seed, first):
        """Ours, and Triton's own."""
        with patch.object(tl.random, "philox_impl", philox.tritons_own):
            theirs = drawn(seed, first)
        return drawn(seed, first), theirs

    def arithmetic(self):
        x = torch.randn(4096).bfloat16()
        out = torch.empty_like(x)
        square_and_add[(1,)](x, out, len(x))
        return differing(out, x * x + x)


class Shortcuts:
    def __init__(self, rank, rendezvous):
        self.random = np.random.default_rng(0)

    def _operand(self, dtype, shape):
        values = self.random.integers(-(2**31), 2**31, shape or 1) >> self.random.integers(0, 31) | 1
        if dtype == "int":
            return int(values.flat[0])
        if dtype == "constexpr":
            return tl.constexpr(int(values.flat[0]))
        if dtype == tl.int1:
            values = values > 0
        handle = TensorHandle(values.astype(_get_np_dtype(dtype)), dtype)
        return tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype)

    def differing(self):
        """How many results were compared with Triton's own, and the operations in which they differ."""
        dtypes = [tl.int1, tl.int32, tl.int64, tl.uint32, tl.float32, tl.pointer_type(tl.float16)]
        shapes = [((), ()), ((4,), ()), ((), (4,)), ((4, 1), (1, 8)), ((2, 4), (4,))]
        compared, wrong = 0, set()
        for name, left, right, (one, other), _ in product(
            OPERATORS, dtypes, [*dtypes, "int", "constexpr"], shapes, "abc"
        ):
            a, b, shortcut = self._operand(left, one), self._operand(right, other), getattr(tl.tensor, name)
            try:
                theirs = shortcut.__wrapped__(a, b)
            except Exception:
                continue
            ours = shortcut(a, b)
            compared += 1
            if (
                len(
                    {
                        (x.type.name, x.handle.data.dtype, x.handle.data.shape, x.handle.data.tobytes())
                        for x in (ours, theirs)
                    }
                )
                > 1
            ):
                wrong.add(f"{left} {name} {right}")
        return compared, wrong
