"""The look that every figure shares, and a figure as HTML. Figures are white, so both themes show them as cards."""

import base64
import html
import io
from typing import Any

from matplotlib.figure import Figure

from aria_tiny_lab.errors import printable

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, RED, GREEN, ORANGE, PURPLE, SKY, GREY = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#E69F00",
    "#CC79A7",
    "#56B4E9",
    "#666666",
)
COLOURS = (BLUE, RED, GREEN, ORANGE, PURPLE, SKY, GREY)


def new_figure(columns: int = 1, height: float = 3.2, rows: int = 1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(7.6, height), layout="constrained", facecolor="white")
    axes = figure.subplots(rows, columns, **options)
    for ax in figure.axes:
        ax.set_prop_cycle(color=COLOURS)
        ax.spines[["top", "right"]].set_visible(False)
        ax.grid(color="#e8e8e8")
        ax.set_axisbelow(True)
    return figure, axes


def literal(text: str) -> str:
    """A user's text for a label: matplotlib would read dollars as mathematics."""
    return printable(text).replace("$", r"\$")


def png(figure: Figure, dpi: int = 140) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def image_tag(figure: Figure, alt: str, dpi: int = 140) -> str:
    data = base64.b64encode(png(figure, dpi)).decode()
    return f'<img src="data:image/png;base64,{data}" alt="{html.escape(alt)}" style="width:100%;max-width:760px">'
