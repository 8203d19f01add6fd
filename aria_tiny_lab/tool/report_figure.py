"""A report's table as a figure."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from aria_tiny_lab.core.style import BLUE, GREY, ORANGE, RED, literal, new_figure

_MARKS = {"noise": (".", BLUE), "doubtful": ("^", ORANGE), "fault": ("x", RED)}
_BELOW_THE_FLOOR, _TOP = 30, 1e3  # exact and non-finite values are drawn at these edges
_MAX_TICKS = 12


def _mark_layers(ax: Axes, table: pd.DataFrame) -> None:
    layers = table["layer"].dropna().astype(int)
    starts = layers[layers != layers.shift()]
    starts = starts.iloc[:: len(starts) // _MAX_TICKS + 1]
    ax.set_xticks(starts.index, starts)


def error_figure(table: pd.DataFrame, title: str) -> Figure:
    figure, ax = new_figure(height=2.9)
    table = table.reset_index(drop=True)
    bottom = table["floor"].median() / _BELOW_THE_FLOOR
    error, floor = table["error"].fillna(_TOP).clip(bottom, _TOP), table["floor"].clip(bottom)
    ax.fill_between(table.index, bottom / 2, floor, step="mid", color=GREY, alpha=0.25, lw=0, label="noise floor")
    statuses = table["status"].where(table["status"].isin(_MARKS), "noise")
    for status, (mark, colour) in _MARKS.items():
        if (statuses == status).any():
            ax.plot(error[statuses == status], mark, color=colour, markersize=4, label=status)
    if "layer" in table:
        _mark_layers(ax, table)
        ax.set(xlabel="layer (a mark for each input and output)", ylabel="relative error")
    else:
        ax.set(xlabel="the positions compared, in order", ylabel="error (nats)")
    ax.set(yscale="log", ylim=(bottom / 2, None))
    figure.suptitle(f"{literal(title)} (measured)", fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure
