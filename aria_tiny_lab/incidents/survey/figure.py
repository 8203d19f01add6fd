"""The survey as a matrix: a row for each architecture, a column for each TP size."""

import math

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from aria_tiny_lab.incidents.survey.experiment import CANNOT_RUN, UNEXPLAINED
from aria_tiny_lab.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, literal, new_figure

_MARKS = {  # each kind has a shape of its own, so colour is never needed
    "rounding noise": ("o", BLUE, 4),
    "upstream bug": ("X", RED, 10),
    "ignored option": ("s", ORANGE, 7),
    "deliberate difference": ("D", GREEN, 7),
    "cannot tell": ("^", PURPLE, 8),
    UNEXPLAINED: ("$?$", "black", 10),
    CANNOT_RUN: ("_", GREY, 9),
}


def _style(kind: str) -> dict:
    marker, colour, size = _MARKS[kind]
    return {"marker": marker, "color": colour, "markersize": size, "linestyle": ""}


def matrix(table: pd.DataFrame) -> Figure:
    """`table` comes from `survey`. A star marks what ran in vLLM's Transformers backend."""
    kinds = table.pivot(index="architecture", columns="tp", values="kind")
    starred = set(table.loc[table["fallback"], "architecture"])
    half = math.ceil(len(kinds) / 2)
    figure, axes = new_figure(2, 1.4 + 0.22 * half)
    for ax, part in zip(axes, (kinds.iloc[:half], kinds.iloc[half:]), strict=True):
        for y, row in enumerate(part.itertuples(index=False)):
            for x, kind in enumerate(row):
                ax.plot(x, y, **_style(kind))
        ax.set_yticks(range(len(part)), [literal(name) + "*" * (name in starred) for name in part.index])
        ax.set_xticks(range(len(part.columns)), part.columns)
        ax.set(xlim=(-0.5, len(part.columns) - 0.5), ylim=(half - 0.5, -0.5))
        ax.set_title("TP size", fontsize=10)
        ax.tick_params(length=0, labeltop=True, labelbottom=False)
        ax.spines[:].set_visible(False)
        ax.grid(False, axis="x")
    shown = [Line2D([], [], label=kind, **_style(kind)) for kind in _MARKS if kind in set(table["kind"])]
    figure.legend(handles=shown, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("vLLM against transformers, on tiny stand-ins (measured)", fontsize=10)
    return figure
