"""Run a kernel's machine code on the CPU.

A launch starts a number of *blocks*, and each block is up to 16 waves that share a small memory and can wait for each
other at a barrier. All the waves start as one group, which takes each instruction together. Where a branch sends them
different ways, the group splits in two.

Time is not modelled: every instruction completes before the next one starts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.incidents.rms_norm.machine_code.assembly import (
    EXEC,
    Instruction,
    NotModelled,
    Operand,
    Program,
    read_code,
    read_operand,
)
from aria_tiny_lab.incidents.rms_norm.machine_code.forms import keeps_denormals
from aria_tiny_lab.incidents.rms_norm.machine_code.memory import Memory
from aria_tiny_lab.incidents.rms_norm.machine_code.opcodes import OPCODES
from aria_tiny_lab.incidents.rms_norm.machine_code.waves import I64, LANE, LANES, U32, U64, Waves

Watcher = Callable[[Instruction, Waves], None]  # called after each instruction

MOST_THREADS = 1024  # in a block
_WAVES_AT_ONCE = 1024  # more are no faster, since their registers outgrow the CPU's cache
_MOST_STEPS = 50_000  # the longest norm takes a few thousand, so this is a loop with no end
_ARGUMENT_PADDING = 64  # bytes; a scalar load may read past the last argument

# What the kernel must ask of the hardware. It may also choose its denormal mode, and preload its arguments.
_REQUIRED_SETTINGS = {
    "private_segment_fixed_size": 0,  # no stack
    "uses_dynamic_stack": 0,
    "float_round_mode_32": 0,  # to nearest even
    "user_sgpr_kernarg_segment_ptr": 1,  # s[0:1] point to the arguments, and nothing else is passed
    "user_sgpr_dispatch_ptr": 0,
    "user_sgpr_queue_ptr": 0,
    "user_sgpr_dispatch_id": 0,
    "user_sgpr_private_segment_size": 0,
    "system_sgpr_workgroup_id_x": 1,  # the grid has one dimension
    "system_sgpr_workgroup_id_y": 0,
    "system_sgpr_workgroup_id_z": 0,
    "system_sgpr_workgroup_info": 0,
}


@dataclass(frozen=True)
class Grid:
    blocks: int
    threads: int  # in each block
    extra_shared_bytes: int = 0  # beyond those that the kernel declares

    @property
    def waves_per_block(self) -> int:
        return -(-self.threads // LANES)


def require_modelled(program: Program) -> None:
    """Look at every instruction, even one that this launch would never reach."""
    for name, value in _REQUIRED_SETTINGS.items():
        if program.settings.get(name, value) != value:
            raise NotModelled(f"A kernel whose {name} is not {value} is not modelled.")
    for instruction in program.instructions:
        opcode = OPCODES.get(instruction.opcode)
        if opcode is None:
            raise NotModelled(f"The opcode of `{instruction.text}` is not modelled.")
        if unknown := instruction.modifiers.keys() - opcode.modifiers:
            raise NotModelled(f"The modifier {min(unknown)} of `{instruction.text}` is not modelled.")
        if len(instruction.operands) != opcode.operands:
            raise NotModelled(f"`{instruction.text}` should have {opcode.operands} operands.")
        if opcode.jumps and instruction.modifiers["label"] not in program.labels:
            raise NotModelled(f"`{instruction.text}` jumps to a label that does not exist.")


def _argument_block(program: Program, arguments: Sequence[bytes], grid: Grid) -> np.ndarray:
    """The caller's arguments, and after them the hidden ones that describe the grid."""
    hidden = {"hidden_block_count_x": grid.blocks, "hidden_group_size_x": grid.threads, "hidden_grid_dims": 1}
    hidden |= {f"hidden_{name}_{axis}": 1 for name in ("block_count", "group_size") for axis in "yz"}
    hidden |= {f"hidden_{name}_{axis}": 0 for name in ("remainder", "global_offset") for axis in "xyz"}
    explicit = [slot for slot in program.arguments if not slot.kind.startswith("hidden_")]
    if [slot.size for slot in explicit] != [len(each) for each in arguments]:
        raise LabError(f"The kernel takes arguments of {[slot.size for slot in explicit]} bytes, and was given others.")
    given = dict(zip(explicit, arguments, strict=True))
    block = bytearray(program.settings["kernarg_size"] + _ARGUMENT_PADDING)
    for slot in program.arguments:
        if slot not in given and slot.kind not in hidden:
            raise NotModelled(f"The argument {slot.kind} is not modelled.")
        value = given[slot] if slot in given else hidden[slot.kind].to_bytes(slot.size, "little")
        block[slot.offset : slot.offset + slot.size] = value
    return np.frombuffer(block, np.uint8)


def _start(program: Program, memory: Memory, argument_address: int, grid: Grid, blocks: range) -> Waves:
    """The waves of some blocks, with their registers as the hardware leaves them for the first instruction."""
    wave = np.arange(len(blocks) * grid.waves_per_block)[:, None]
    block = wave // grid.waves_per_block
    thread = wave % grid.waves_per_block * LANES + LANE
    if grid.waves_per_block == 1:
        thread = thread[:1]  # every wave has the same numbers, so what depends only on them is computed once

    shared_size = program.settings["group_segment_fixed_size"] + grid.extra_shared_bytes
    shared = memory.add(np.full(len(blocks) * shared_size, 0xFF, np.uint8))  # NaNs until they are written
    denormals = keeps_denormals(program.settings["float_denorm_mode_32"])
    waves = Waves(memory, shared + block.astype(I64) * shared_size, shared_size, denormals)

    waves.write(Operand("vector", 0), thread.astype(U32))
    waves.write(EXEC, thread < grid.threads)
    waves.write(Operand("scalar", 0, words=2), np.array([[argument_address]], U64))
    waves.write(Operand("scalar", program.settings["user_sgpr_count"]), (blocks.start + block).astype(U32))
    return waves


def _run_to_barrier(program: Program, groups: list[Waves], watch: Watcher | None) -> list[Waves]:
    """Run every group until it ends or reaches a barrier, and return those that wait at one."""
    waiting = []
    while groups:
        waves = groups.pop()
        while True:
            instruction = _step(program, waves)
            if watch:
                watch(instruction, waves)
            if instruction.opcode == "s_barrier":
                waiting.append(waves)
            if instruction.opcode in ("s_barrier", "s_endpgm"):
                break
            if decide := OPCODES[instruction.opcode].jumps:
                jumps = decide(waves)[:, 0]
                if jumps.any() and not jumps.all():
                    groups.append(waves.only(~jumps))
                    waves = waves.only(jumps)
                if jumps.any():
                    waves.next_instruction = program.labels[instruction.modifiers["label"]]
    return waiting


def _step(program: Program, waves: Waves) -> Instruction:
    if waves.next_instruction >= len(program.instructions):
        raise NotModelled("The kernel ran past its last instruction.")
    if waves.steps == _MOST_STEPS:
        raise LabError(f"The kernel has not ended after {_MOST_STEPS:,} instructions.")
    instruction = program.instructions[waves.next_instruction]
    waves.steps += 1
    waves.next_instruction += 1
    try:
        OPCODES[instruction.opcode].execute(waves, instruction)
    except ValueError as error:
        raise NotModelled(f"Cannot run `{instruction.text}`. {error}") from error
    return instruction


def _run_to_end(program: Program, waves: Waves, watch: Watcher | None) -> None:
    """A barrier opens once every wave has reached it, or has ended."""
    groups = [waves]
    with np.errstate(all="ignore"):  # a GPU overflows and divides by zero in silence
        while groups:
            groups = _run_to_barrier(program, groups, watch)


def launch(
    program: Program, memory: Memory, arguments: Sequence[bytes], grid: Grid, watch: Watcher | None = None
) -> None:
    """Run the kernel to its end. `arguments` holds the bytes of each one, and the results are left in `memory`."""
    if not 1 <= grid.threads <= MOST_THREADS:
        raise LabError(f"A block has from 1 to {MOST_THREADS} threads, not {grid.threads}.")
    require_modelled(program)
    argument_address = memory.add(_argument_block(program, arguments, grid))
    blocks_at_once = _WAVES_AT_ONCE // grid.waves_per_block
    for first in range(0, grid.blocks, blocks_at_once):
        blocks = range(first, min(first + blocks_at_once, grid.blocks))
        _run_to_end(program, _start(program, memory, argument_address, grid, blocks), watch)


def run_snippet(code: str, registers: dict[str, np.ndarray], memory: Memory | None = None) -> Waves:
    """Run a few lines of assembly on one wave, and return it. `registers` gives the first bits of some registers."""
    instructions, labels = read_code(f"{code}\ns_endpgm")
    program = Program(instructions, labels, settings={}, arguments=[])
    require_modelled(program)
    waves = Waves(memory or Memory(), np.zeros((1, 1), I64), shared_size=0, keeps_denormals=True)
    waves.write(EXEC, waves.active)
    for name, bits in registers.items():
        waves.write(read_operand(name), np.atleast_2d(bits))
    _run_to_end(program, waves, watch=None)
    return waves
