"""Step through instructions on a published page, and see the bits of one value after each."""

import html
import struct
from collections.abc import Sequence

from aria_tiny_lab.course.page import range_input, show_html
from aria_tiny_lab.incidents.rms_norm.cast import Step

_STYLE = """<style>
.lab-steps ol { font: 0.8rem/1.5 monospace; text-align: left; margin: 0.6em 0; padding-left: 2em; }
.lab-steps li { padding: 0.1em 0.3em; overflow-wrap: anywhere; }
.lab-steps li[aria-current] { background: #e69f0055; font-weight: 700; }
.lab-steps p { text-align: left; min-height: 4.5em; }
.lab-bits { display: flex; flex-wrap: wrap; gap: 0.4em; margin: 0.6em 0; }
.lab-bits div { padding: 0.3em 0.5em; border: 2px solid #0072b2; font: 0.95rem monospace; text-align: left; }
.lab-bits div + div { border: 2px dashed #CC3311; }
.lab-bits small { display: block; font: 0.75rem sans-serif; }
</style>"""


def as_float(bits: int) -> float:
    return float(struct.unpack("<f", struct.pack("<I", bits))[0])


def _halves(step: Step, is_cast: bool) -> str:
    """The register's 32 bits. The upper half is spaced into sign, exponent and mantissa."""
    bits = f"{step.bits:032b}"
    upper = f"{bits[0]} {bits[1:9]} {bits[9:16]}"
    lower_title = "lower half: now another value" if is_cast else "lower half: 16 more bits"
    return (
        f'<div class="lab-bits"><div><small>{step.register}, upper half: a bfloat16</small>{upper}</div>'
        f"<div><small>{lower_title}</small>{bits[16:]}</div></div>"
    )


def _listing(steps: Sequence[Step], current: int) -> str:
    items = (
        f"<li{' aria-current=step' * (index == current)}>{html.escape(step.instruction)}</li>"
        for index, step in enumerate(steps)
    )
    return f"<ol>{''.join(items)}</ol>"


def stepper(steps: Sequence[Step], comments: Sequence[str], caption: str) -> None:
    """A slider over the result of `follow_value`, with a comment for each step. The last two come after the cast."""
    frames, plain = {}, []
    for index, (step, comment) in enumerate(zip(steps, comments, strict=True)):
        is_cast = index >= len(steps) - 2
        value = as_float(step.bits & 0xFFFF_0000 if is_cast else step.bits)
        sentence = f"<p>{html.escape(comment)} The value is <b>{value:.8g}</b>.</p>"
        frames[str(index + 1)] = _listing(steps, index) + _halves(step, is_cast) + sentence
        plain.append(f"{step.instruction}: {value:.8g}")
    markup = f'<figure class="lab-steps">{range_input("step", frames)}<figcaption>{caption}</figcaption></figure>'
    show_html(_STYLE + markup, "\n".join(plain))
