"""The forms that an instruction can take: where its inputs come from, and where its results go.

A row of the table in `opcodes` is one of these forms together with a line of arithmetic.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import EXEC, SCC, Instruction, NotModelled, Operand
from aria_tiny_lab.incidents.rms_norm.machine_code.waves import F32, LANE, MASK, U32, U64, Waves

Function = Callable[..., Any]

_ROW = 16  # lanes; DPP moves data within a row, and masks it by rows and by banks of four lanes
_DPP = frozenset({"quad_perm", "row_shr", "row_shl", "row_bcast", "row_mask", "bank_mask", "bound_ctrl"})
_SDWA = frozenset({"src0_sel", "src1_sel", "dst_sel", "dst_unused"})
_PARTS = {"DWORD": (0, 0xFFFF_FFFF), "WORD_0": (0, 0xFFFF), "WORD_1": (16, 0xFFFF)}  # a shift and a mask
_DENORMAL_MODE = "HW_REG_MODE, 4, 2"
_KEEPS_DENORMALS = {0: False, 3: True}  # the other two modes flush only inputs, or only results


@dataclass(frozen=True)
class Opcode:
    """Either `execute` changes registers or memory, or `jumps` says for each wave whether it goes to the label."""

    operands: int
    execute: Callable[[Waves, Instruction], None] = lambda waves, instruction: None
    modifiers: frozenset[str] = frozenset()
    jumps: Callable[[Waves], np.ndarray] | None = None


def keeps_denormals(mode: int) -> bool:
    if mode not in _KEEPS_DENORMALS:
        raise NotModelled(f"Denormal mode {mode} is not modelled.")
    return _KEEPS_DENORMALS[mode]


def _numbers(text: str) -> list[int]:
    """[1,0] as a list."""
    return [int(each) for each in text.strip("[]").split(",")]


def _source_lanes(modifiers: dict[str, str]) -> np.ndarray:
    """For each lane, the lane that it reads from, or -1 if there is none."""
    lane = LANE[0].astype(int)
    place = lane % _ROW
    if "quad_perm" in modifiers:
        return lane - lane % 4 + np.array(_numbers(modifiers["quad_perm"]))[lane % 4]
    if "row_shr" in modifiers:
        shift = int(modifiers["row_shr"])
        return np.where(place >= shift, lane - shift, -1)
    if "row_shl" in modifiers:
        shift = int(modifiers["row_shl"])
        return np.where(place + shift < _ROW, lane + shift, -1)
    if modifiers.get("row_bcast") == "15":  # the last lane of the row before
        return lane - place - 1
    if modifiers.get("row_bcast") == "31":
        return np.where(lane >= 32, 31, -1)
    raise NotModelled("This movement between lanes is not modelled.")


def _from_other_lanes(waves: Waves, values: np.ndarray, modifiers: dict[str, str]) -> tuple[np.ndarray, np.ndarray]:
    """DPP lets a lane take its first input from another lane. Returns that input, and the lanes that get a result."""
    source = _source_lanes(modifiers)
    has_source = (source >= 0) & waves.active[:, source]
    row_is_on = int(modifiers.get("row_mask", "0xf"), 0) >> LANE // _ROW & 1 == 1
    bank_is_on = int(modifiers.get("bank_mask", "0xf"), 0) >> LANE % _ROW // 4 & 1 == 1
    written = waves.active & row_is_on & bank_is_on
    if "bound_ctrl" not in modifiers:  # with it, a lane that has no source reads 0
        written = written & has_source
    return np.where(has_source, waves.spread(values)[:, source], values.dtype.type(0)), written


def _parts_of(inputs: list[np.ndarray], modifiers: dict[str, str]) -> list[np.ndarray]:
    """SDWA lets an instruction read one half of a register."""
    if modifiers.get("dst_sel", "DWORD") != "DWORD":
        raise NotModelled("Writing a part of a register is not modelled.")
    parts = list(inputs)
    for index, values in enumerate(inputs[:2]):
        part = modifiers.get(f"src{index}_sel", "DWORD")
        if part not in _PARTS or values.dtype != U32:
            raise NotModelled(f"Reading {part} of this operand is not modelled.")
        shift, mask = _PARTS[part]
        parts[index] = values >> shift & U32(mask)
    return parts


def vector(function: Function, *types: type, results: int = 1, also_reads: Operand | None = None) -> Opcode:
    """Each active lane computes `function` of its inputs, which are read as `types`.

    The first `results` operands are destinations. `also_reads` is a last input that the assembly does not spell out.
    """

    def execute(waves: Waves, instruction: Instruction) -> None:
        destinations, sources = instruction.operands[:results], instruction.operands[results:]
        sources += (also_reads,) if also_reads else ()
        inputs = [waves.read(source, dtype) for source, dtype in zip(sources, types, strict=True)]
        lanes = None
        if _SDWA & instruction.modifiers.keys():
            inputs = _parts_of(inputs, instruction.modifiers)
        if _DPP & instruction.modifiers.keys():
            inputs[0], lanes = _from_other_lanes(waves, inputs[0], instruction.modifiers)
        outputs = function(*inputs) if results > 1 else [function(*inputs)]
        for destination, values in zip(destinations, outputs, strict=True):
            waves.write(destination, values, lanes)

    return Opcode(results + len(types) - bool(also_reads), execute, _DPP | _SDWA)


def accumulating(function: Function) -> Opcode:
    """A float instruction whose destination is also its third input."""

    def execute(waves: Waves, instruction: Instruction) -> None:
        destination, a, b = instruction.operands
        waves.write(destination, function(*(waves.read(each, F32) for each in (a, b, destination))))

    return Opcode(3, execute)


def _half(operand: Operand, upper: int) -> Operand:
    """One register of a pair."""
    if operand.kind == "constant" and (operand.number == 0 or not upper):
        return operand
    if operand.words != 2:
        raise NotModelled("A packed instruction needs a pair of registers here.")
    return replace(operand, number=operand.number + upper, words=1)


def packed(function: Function, inputs: int) -> Opcode:
    """Two float results at once, in a pair of registers.

    `op_sel` says which half of each input goes into the lower result, and `op_sel_hi` which into the upper.
    """

    def execute(waves: Waves, instruction: Instruction) -> None:
        destination, *sources = instruction.operands
        results = []
        for name, default in (("op_sel", 0), ("op_sel_hi", 1)):
            halves = _numbers(instruction.modifiers[name]) if name in instruction.modifiers else [default] * inputs
            chosen = [_half(source, half) for source, half in zip(sources, halves, strict=True)]
            results.append(function(*(waves.read(each, F32) for each in chosen)))
        for half, values in enumerate(results):
            waves.write(_half(destination, half), values)

    return Opcode(1 + inputs, execute, frozenset({"op_sel", "op_sel_hi"}))


def scalar(function: Function, *types: type, reads_scc: bool = False, writes_scc: bool = False) -> Opcode:
    """The wave computes `function` once. SCC can be its last input, and its second result."""

    def execute(waves: Waves, instruction: Instruction) -> None:
        destination, *sources = instruction.operands
        inputs = [waves.read(source, dtype) for source, dtype in zip(sources, types, strict=True)]
        result = function(*inputs, waves.read(SCC, U32)) if reads_scc else function(*inputs)
        if writes_scc:
            result, flag = result
            waves.write(SCC, flag)
        waves.write(destination, result)

    return Opcode(1 + len(types), execute)


def logic(function: Function, *types: type) -> Opcode:
    """A scalar instruction that also sets SCC to whether its result is other than 0."""

    def with_flag(*inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        result = function(*inputs)
        return result, result != 0

    return scalar(with_flag, *types, writes_scc=True)


def condition(function: Function, dtype: type) -> Opcode:
    """A scalar comparison, whose only result is SCC."""

    def execute(waves: Waves, instruction: Instruction) -> None:
        waves.write(SCC, function(*(waves.read(each, dtype) for each in instruction.operands)))

    return Opcode(2, execute)


def saving_exec(function: Function) -> Opcode:
    """How an `if` begins: remember which lanes are active, and then change that."""

    def execute(waves: Waves, instruction: Instruction) -> None:
        destination, source = instruction.operands
        before = waves.read(EXEC, U64)
        after = function(waves.read(source, U64), before)
        waves.write(EXEC, after)
        waves.write(destination, before)
        waves.write(SCC, after != 0)

    return Opcode(2, execute)


def branch(register: Operand, if_zero: bool) -> Opcode:
    def jumps(waves: Waves) -> np.ndarray:
        is_zero = waves.read(register, U64 if register.words == 2 else U32) == 0
        return is_zero == if_zero

    return Opcode(0, modifiers=frozenset({"label"}), jumps=jumps)


ALWAYS_BRANCH = Opcode(0, modifiers=frozenset({"label"}), jumps=lambda waves: np.ones((1, 1), MASK))


def set_mode(waves: Waves, instruction: Instruction) -> None:
    if instruction.modifiers.get("hwreg") != _DENORMAL_MODE:
        raise NotModelled("Of the hardware's settings, only that for float32 denormals is modelled.")
    waves.keeps_denormals = keeps_denormals(instruction.operands[0].number)
