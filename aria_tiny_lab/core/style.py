"""The look that every figure shares, and a figure as HTML. Figures are white, so both themes show them as cards."""

import base64
import html
import io
import pickle
from typing import Any

from matplotlib.figure import Figure

from aria_tiny_lab.core.errors import printable

# Okabe and Ito's palette, which colour-blind readers can tell apart. The red is Paul Tol's, since theirs looks orange.
COLOURS = ("#0072B2", "#CC3311", "#009E73", "#E69F00", "#CC79A7", "#666666")
BLUE, RED, GREEN, ORANGE, PURPLE, GREY = COLOURS
_WIDTH, _PHONE_WIDTH = 7.6, 4.3  # inches


def new_figure(columns: int = 1, height: float = 3.2, rows: int = 1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH, height), layout="constrained", facecolor="white")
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


def for_phone(wide: Figure) -> Figure:
    """A narrow copy with its panels one under another. Merely shrunk, its text could not be read."""
    figure = pickle.loads(pickle.dumps(wide))  # the artists of a deep copy would still remove themselves from `wide`
    grid: Any = figure.axes[0].get_gridspec()
    height = wide.get_figheight() * max(1, 0.72 * grid.ncols) + 0.4 * len(figure.legends)
    figure.set_size_inches(_PHONE_WIDTH, height)
    for ax, place in zip(figure.axes, figure.add_gridspec(len(figure.axes)), strict=False):  # type: ignore[call-overload]
        ax.set_subplotspec(place)
        ax.tick_params(labelleft=True)  # a panel may have shared its neighbour's axis
        ax.set_ylabel(ax.get_ylabel() or figure.axes[0].get_ylabel())
        for text in ax.texts:
            text.set_fontsize(0.7 * float(text.get_fontsize()))
    for text in figure.texts:
        text.set_wrap(True)
    legends: list[Any] = list(figure.legends)
    for legend in legends:
        labels = [text.get_text() for text in legend.get_texts()]
        legend.remove()
        columns = 1 if max(map(len, labels)) > 22 else 2
        figure.legend(legend.legend_handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def image_tag(figure: Figure, alt: str, dpi: int = 140) -> str:
    narrow, wide = (
        f"data:image/png;base64,{base64.b64encode(png(each, dpi)).decode()}" for each in (for_phone(figure), figure)
    )
    return (
        f'<picture><source media="(max-width:540px)" srcset="{narrow}">'
        f'<img src="{wide}" alt="{html.escape(alt)}" style="width:100%;max-width:760px"></picture>'
    )
