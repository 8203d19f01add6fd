"""Put a reproduced rounding into words."""

import re
from dataclasses import replace

from aria_tiny_lab.diagnosis.findings import Finding, precision_defect
from aria_tiny_lab.diagnosis.formats import Mode
from aria_tiny_lab.diagnosis.reproduce import Search
from aria_tiny_lab.diagnosis.rounding import Rounded, Rounding
from aria_tiny_lab.diagnosis.wording import listed

# What transformers' variables hold.
_MEANINGS = {
    r"q|query.*|q_embed": "the queries",
    r"k|key.*|k_embed": "the keys",
    r"v|value.*": "the values",
    r".*inv_freq.*": "RoPE's frequencies",
    r"freqs|emb": "RoPE's angles",
    r"position_ids.*": "the positions",
}
_ARGUMENTS = {
    ("result", 0): "the result",
    ("softmax", 0): "the scores before the softmax",
    ("linear", 0): "the input of a matrix product",
}
_VERBS = {Mode.NEAREST: "rounding", Mode.TRUNCATED: "truncating", Mode.FLUSHED: "flushing the denormals of"}
_LISTED = 4


def _words(search: Search, rounding: Rounding) -> str:
    step, argument = search.steps[rounding.where], rounding.where.argument
    name = step.names.get(argument, "")
    if isinstance(constant := step.arguments[argument], float):
        return f"the constant {constant:.4g}"
    maker = getattr(step.maker_of(argument), "operation", None)
    if maker == "softmax":
        return "the softmax's probabilities"
    meanings = [meaning for pattern, meaning in _MEANINGS.items() if re.fullmatch(pattern, name)]
    fallback = f"`{name}`" if name else f"the result of `{maker}`" if maker else f"the input of `{step.operation}`"
    return meanings[0] if meanings else _ARGUMENTS.get((step.operation, argument), fallback)  # type: ignore[arg-type]


def _what(search: Search, roundings: list[Rounding]) -> str:
    """Those of one format."""
    things, format = list(dict.fromkeys(_words(search, each) for each in roundings)), roundings[0].format
    if len(things) > _LISTED:
        things = [*things[: _LISTED - 1], f"{len(things) - _LISTED + 1} more values"]
    return f"{_VERBS[format.mode]} {listed(things)} {'in' if format.mode == Mode.FLUSHED else 'to'} {format}"


def reproduced(search: Search, roundings: list[Rounding]) -> Finding:
    first, evidence = roundings[0], search.evidence
    bits = first.format.bits + 1
    if first.block:
        every = "every term" if first.block == 1 else f"every {first.block} terms"
        what = f"a running total after {every}" if first.is_running else f"the sum of {every}"
        sentence = f"too few bits: {_VERBS[first.format.mode]} {what} to {first.format} gives this error."
        return precision_defect("coarse sum", sentence, bits=bits, block=first.block)
    formats = dict.fromkeys(each.format for each in roundings)
    what = "; and ".join(_what(search, [each for each in roundings if each.format == format]) for format in formats)
    if first.format.mode == Mode.TRUNCATED:
        sentence = f"truncation: {what}, which errs toward zero, gives this error. Its bias is {evidence.gain:+.2%}."
        finding = precision_defect("truncation", sentence, bits=bits, bias=evidence.gain)
    else:
        finding = precision_defect("too few bits", f"too few bits: {what} gives this error.", bits=bits)
    steps = [search.steps[each.where] for each in roundings]
    rounded = [
        Rounded(each.format, step.operation, each.where.argument) for each, step in zip(roundings, steps, strict=True)
    ]
    return replace(finding, rounded=tuple(rounded))


def rounded_either_way(search: Search, rounding: Rounding) -> Finding:
    what, bits = _words(search, rounding), rounding.format.bits + 1
    sentence = f"too few bits: rounding {what} to {bits} significant bits, up or down at random, gives this error."
    return precision_defect("too few bits", sentence, bits=bits)


def out_of_range(search: Search, rounding: Rounding) -> Finding:
    largest, format = search.largest[rounding.where], rounding.format
    if largest < format.smallest:
        sentence = (
            f"underflow: {_words(search, rounding)} is at most {largest:.3g}, which is too small for {format.name}."
        )
        return precision_defect("underflow", sentence, largest=largest)
    outcome = "is clamped" if format.saturates else "becomes infinite"
    sentence = f"overflow: {_words(search, rounding)} reaches {largest:.3g}, which {outcome} in {format.name}."
    return precision_defect("overflow", sentence, largest=largest)
