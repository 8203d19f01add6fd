"""A close look at the cast in AITER's machine code: follow one value through it, and put other instructions before it.

On gfx942 the cast is `v_perm_b32 result, high, low, selector`. It packs the upper halves of two floats into one word.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.incidents.rms_norm.kernels import Kernel, from_machine_code
from aria_tiny_lab.incidents.rms_norm.machine_code.aiter_norm import AiterNorm
from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import Instruction, Operand, read_operand
from aria_tiny_lab.incidents.rms_norm.machine_code.interpreter import run_snippet
from aria_tiny_lab.incidents.rms_norm.machine_code.waves import LANES, Waves

# Given a register that holds a float32 and a spare one, the lines of assembly to run before the cast.
Mend = Callable[[str, str], str]

_BUILD = "aiter-gfx942"
_CAST = re.compile(r"v_perm_b32 (v\d+), (v\d+), (v\d+), (s\d+)")
_HIGH, _LOW, _SPARE = "v250", "v251", "v252"  # a wave may have 256 vector registers, and AITER's norms use under 100


@dataclass(frozen=True)
class Step:
    """An instruction, and what the value that we follow looks like after it."""

    instruction: str
    register: str
    bits: int


def _starts_with(instruction: Instruction, register: Operand) -> bool:
    """Whether the register is in the first operand, which is where a result goes, and what a store writes out."""
    if not instruction.operands or instruction.operands[0].kind != "vector":
        return False
    first, words = instruction.operands[0].number, instruction.operands[0].words
    return first <= register.number < first + words


def follow_value(x: Tensor, weight: Tensor, eps: float, lane: int) -> list[Step]:
    """Run the plain kernel on one row, and watch the first value that `lane` casts.

    The steps are the reciprocal root, which leaves the value as it was loaded, each product, the cast and the store.
    """
    if not 0 <= lane < LANES:
        raise LabError(f"A wave has the lanes 0 to {LANES - 1}, and no lane {lane}.")
    history: list[tuple[Instruction, dict[tuple[str, int], np.ndarray]]] = []

    def watch(instruction: Instruction, waves: Waves) -> None:
        history.append((instruction, {name: waves.spread(bits)[0] for name, bits in waves.registers.items()}))

    AiterNorm(_BUILD, watch=watch)(x[:1].contiguous(), None, weight, eps)
    opcodes = [instruction.opcode for instruction, _ in history]
    root, cast = opcodes.index("v_rsq_f32"), opcodes.index("v_perm_b32")
    result, value = history[cast][0].operands[:2]

    def step(at: int, register: Operand) -> Step:
        instruction, registers = history[at]
        return Step(instruction.text, f"v{register.number}", int(registers["vector", register.number][lane]))

    products = [at for at in range(root + 1, cast) if _starts_with(history[at][0], value)]
    stores = (at for at in range(cast, len(history)) if opcodes[at].startswith("buffer_store"))
    store = next(at for at in stores if _starts_with(history[at][0], result))
    return [*(step(at, value) for at in (root, *products)), step(cast, result), step(store, result)]


def _lines(mend: Mend, register: str) -> str:
    lines = mend(register, _SPARE)
    if not isinstance(lines, str):
        raise LabError(f"The function must return lines of assembly as one string, not {type(lines).__name__}.")
    return lines


def mended_kernel(mend: Mend) -> Kernel:
    """`aiter-gfx942` with those lines before each cast. They get copies, since the kernel may need a value again."""

    def replace_cast(match: re.Match[str]) -> str:
        result, high, low, selector = match.groups()
        lines = [f"v_mov_b32 {_HIGH}, {high}", _lines(mend, _HIGH), f"v_mov_b32 {_LOW}, {low}", _lines(mend, _LOW)]
        return "\n".join([*lines, f"v_perm_b32 {result}, {_HIGH}, {_LOW}, {selector}"])

    def edit(listing: str) -> str:
        mended, casts = _CAST.subn(replace_cast, listing)
        if not casts:
            raise LabError("At this width AITER casts with other instructions than v_perm_b32. Use a width of 1024.")
        return mended

    return from_machine_code("aiter-gfx942, mended", "AITER's machine code, edited", AiterNorm(_BUILD, edit))


def cast_after(mend: Mend, values: Tensor) -> Tensor:
    """The bfloat16s that the cast makes of 64 float32s, once those lines have run. This needs no compiler."""
    bits = values.view(torch.int32).numpy().view(np.uint32)
    waves = run_snippet(_lines(mend, _HIGH), {_HIGH: bits})
    upper_halves = waves.spread(waves.word(read_operand(_HIGH)))[0] >> 16
    return torch.from_numpy(upper_halves.astype(np.int16)).view(torch.bfloat16)
