"""Read the assembly that LLVM writes for an AMD GPU.

An instruction is an opcode, then its operands with the destination first, then any modifiers. For example,
`buffer_load_ushort v1, v2, s[4:7], 0 offen` loads into the vector register v1. It has four operands, of which
`s[4:7]` is four scalar registers taken together, and one modifier, `offen`.
"""

import re
import struct
from dataclasses import dataclass, field, replace
from typing import Literal

from aria_tiny_lab.core.errors import LabError


class NotModelled(LabError):
    """The code asks for something that this interpreter does not do. It never guesses, and never skips."""


@dataclass(frozen=True)
class Operand:
    kind: Literal["scalar", "vector", "constant", "off"]
    number: int = 0  # the first register, or the constant's value
    words: int = 1  # how many 32-bit registers it spans
    negated: bool = False  # written -v1
    absolute: bool = False  # written |v1|


# Registers with a job of their own, under the numbers that the hardware gives them.
VCC = Operand("scalar", 106, words=2)  # a bit for each lane: the result of a vector comparison
EXEC = Operand("scalar", 126, words=2)  # a bit for each lane: whether it takes part in vector instructions
SCC = Operand("scalar", 253)  # one bit: the result of a scalar comparison, or a carry
_NAMED = {
    "vcc": VCC,
    "vcc_lo": Operand("scalar", VCC.number),
    "vcc_hi": Operand("scalar", VCC.number + 1),
    "exec": EXEC,
    "off": Operand("off"),
}
_REGISTER_FILES: dict[str, Literal["scalar", "vector"]] = {"s": "scalar", "v": "vector"}
_ENCODING = re.compile(r"_(e32|e64|dpp|sdwa)$")  # how the instruction is stored, which its modifiers tell us anyway
_IGNORED_DIRECTIVES = (".p2align", ".loc", ".file", ".cfi_")  # padding, and notes for debuggers


@dataclass(frozen=True)
class Instruction:
    text: str
    opcode: str
    operands: tuple[Operand, ...] = ()
    modifiers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Argument:
    """A slot in the block of memory through which a kernel receives its arguments."""

    kind: str
    offset: int
    size: int


@dataclass(frozen=True)
class Program:
    """One kernel."""

    instructions: list[Instruction]
    labels: dict[str, int]  # the index of the instruction that each label stands before
    settings: dict[str, int]  # what the hardware must set up before the first instruction
    arguments: list[Argument]


def read_operand(text: str) -> Operand:
    if text in _NAMED:
        return _NAMED[text]
    if match := re.fullmatch(r"([sv])(\d+)", text):
        return Operand(_REGISTER_FILES[match[1]], int(match[2]))
    if match := re.fullmatch(r"([sv])\[(\d+):(\d+)\]", text):
        first, last = int(match[2]), int(match[3])
        return Operand(_REGISTER_FILES[match[1]], first, words=last - first + 1)
    if re.fullmatch(r"-?(0|[1-9]\d*|0x[0-9a-fA-F]+)", text) and -(2**31) <= int(text, 0) < 2**32:
        return Operand("constant", int(text, 0))
    if re.fullmatch(r"-?(0\.5|[124]\.0)", text):  # the floats that have an encoding of their own
        return Operand("constant", int.from_bytes(struct.pack("<f", float(text)), "little"))
    if match := re.fullmatch(r"-([sv|].+)", text):
        return replace(read_operand(match[1]), negated=True)
    if match := re.fullmatch(r"\|([sv].+)\|", text):
        return replace(read_operand(match[1]), absolute=True)
    raise NotModelled(f"The operand {text!r} is not modelled.")


def read_instruction(text: str) -> Instruction:
    opcode, _, rest = text.partition(" ")
    if opcode == "s_waitcnt":
        return Instruction(text, opcode)  # what it waits for does not matter here
    if opcode.startswith(("s_branch", "s_cbranch")):
        return Instruction(text, opcode, modifiers={"label": rest})
    if match := re.fullmatch(r"hwreg\((.*)\), (\S+)", rest):
        return Instruction(text, opcode, (read_operand(match[2]),), {"hwreg": match[1]})

    # Commas separate the operands, and spaces the modifiers that follow. A comma in [1,0] belongs to a modifier.
    operands, modifiers = [], {}
    for part in filter(None, re.split(r",\s*(?![^\[]*\])", rest)):
        operand, *words = part.split()
        operands.append(read_operand(operand))
        for word in words:
            name, _, value = word.partition(":")
            modifiers[name] = value
    return Instruction(text, _ENCODING.sub("", opcode), tuple(operands), modifiers)


def read_code(code: str) -> tuple[list[Instruction], dict[str, int]]:
    """The instructions and the labels in some lines of assembly."""
    instructions: list[Instruction] = []
    labels = {}
    for line in code.splitlines():
        text = " ".join(line.partition(";")[0].split())
        if text.endswith(":"):
            labels[text.removesuffix(":")] = len(instructions)
        elif text.startswith(".") and not text.startswith(_IGNORED_DIRECTIVES):
            raise NotModelled(f"The directive {text!r} is not modelled.")
        elif text and not text.startswith("."):
            instructions.append(read_instruction(text))
    return instructions, labels


def _only(pattern: str, listing: str, what: str) -> str:
    found = re.findall(pattern, listing, re.DOTALL | re.MULTILINE)
    if len(found) != 1:
        raise LabError(f"The assembly should hold {what} once, and holds it {len(found)} times.")
    return str(found[0])


def _read_arguments(listing: str, symbol: str) -> list[Argument]:
    """They are listed in the metadata at the end, which has one entry for each kernel."""
    entries = listing.partition(".amdgpu_metadata")[2].split("- .agpr_count")
    entry = "".join(each for each in entries if f"{symbol}.kd" in each)
    slots = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", entry)
    return [Argument(kind, int(offset), int(size)) for offset, size, kind in slots]


def read_program(listing: str, name: str) -> Program:
    """The one kernel in a compiler's listing whose symbol contains `name`."""
    symbol = _only(rf"\.amdhsa_kernel (\S*{re.escape(name)}\S*)$", listing, f"a kernel named {name}")
    quoted = re.escape(symbol)
    code = _only(rf"^{quoted}:(.*?)^\s*\.(?:section\s+\.rodata|amdhsa_kernel)", listing, "the kernel's code")
    descriptor = _only(rf"\.amdhsa_kernel {quoted}$(.*?)\.end_amdhsa_kernel", listing, "the kernel's settings")
    settings = {key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)$", descriptor, re.MULTILINE)}
    return Program(*read_code(code), settings, _read_arguments(listing, symbol))
