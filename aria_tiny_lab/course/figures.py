"""The figures of the part "Under load"."""

import string

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from aria_tiny_lab.core.style import BLUE, COLOURS, GREY, RED, new_figure
from aria_tiny_lab.core.workload import Workload
from aria_tiny_lab.course.scheduler import BLOCK, Step

_LEAST_ERROR = 1e-8  # zero has no place on a logarithmic axis
_NO_RESULT = 1e-3  # the height at which a release that cannot run is drawn
_EARLIER = 0.35  # the opacity of what an earlier step wrote


def request_name(number: int) -> str:
    return string.ascii_uppercase[number]


def _doing(number: int, positions: range, workload: Workload) -> str:
    if positions.start >= len(workload.prompts[number]):
        return f"{request_name(number)} decodes position {positions.start}"
    return f"{request_name(number)} prefills {positions.start} to {positions.stop - 1}"


def step_figure(step: Step, now: int, workload: Workload) -> Figure:
    """The cache after one step: a row for each block, and a cell for each token's keys and values."""
    figure, ax = new_figure(height=3.6)
    labels = []
    for row, block in enumerate(step.blocks):
        holders = [number for number, table in step.tables.items() if row in table]
        labels.append(f"{row}: {' '.join(map(request_name, holders)) or 'free'}")
        for column, slot in enumerate(block.slots):
            look = {"facecolor": "white"}
            if slot:
                writer, when = slot
                is_live = bool(holders) and (writer in holders or block.prefix is not None)
                colour = COLOURS[writer % len(COLOURS)], 1 if when == now else _EARLIER
                look = {"facecolor": colour, "hatch": None if is_live else "////"}  # type: ignore[dict-item]
            ax.add_patch(Rectangle((column, row - 0.4), 1, 0.8, edgecolor=GREY, linewidth=0.6, **look))  # type: ignore[arg-type]
    ax.set(xlim=(0, BLOCK), ylim=(len(labels) - 0.5, -0.5), xticks=[], ylabel="block, and who holds it")
    ax.set_yticks(range(len(labels)), labels)
    ax.grid(visible=False)
    lines = [_doing(number, positions, workload) for number, positions in step.work.items()]
    lines += [""] * (len(workload.prompts) - len(lines))  # so that the blocks stay where they are
    ax.set_title("\n".join(lines), loc="left", fontsize=10)
    keys = [Patch(color=COLOURS[n % len(COLOURS)], label=request_name(n)) for n in range(len(workload.prompts))]
    keys.append(Patch(facecolor="white", edgecolor=GREY, hatch="////", label="left behind"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def errors_figure(runs: dict[str, pd.DataFrame]) -> Figure:
    """A panel for each run that `Running.play` gave, and a line for each request."""
    figure, _ = new_figure(len(runs), sharey=True)
    for ax, (name, rows) in zip(figure.axes, runs.items(), strict=True):
        for number, of_one in rows.groupby("request"):
            errors = of_one["error"].clip(lower=_LEAST_ERROR)
            ax.semilogy(of_one["position"], errors, marker=".", label=f"request {request_name(number)}")
        ax.set(title=name, xlabel="position", ylim=(_LEAST_ERROR, 10))
    figure.axes[0].set_ylabel("relative error of the logits")
    handles, labels = figure.axes[0].get_legend_handles_labels()
    if len(labels) > 1:
        figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def history_figure(history: pd.DataFrame, tried: list[str]) -> Figure:
    """One model's error in each release. `tried` are numbered, in their order."""
    figure, ax = new_figure(height=3.5)
    places = pd.Series(range(len(history)), history["release"])
    ax.semilogy(places, history["error"], color=GREY, linewidth=1)
    for verdict, rows in history.dropna(subset="error").groupby("verdict"):
        colour, marker = (BLUE, "o") if verdict == "rounding noise" else (RED, "X")
        ax.semilogy(places[rows["release"]], rows["error"], marker, color=colour, markersize=8, label=verdict)
    heights = history["error"].fillna(_NO_RESULT)
    if (crashed := history["error"].isna().to_numpy()).any():
        ax.plot(places[crashed], heights[crashed], "s", color=GREY, fillstyle="none", label="cannot run")
    for order, release in enumerate(tried, 1):
        point = places[release], heights.iloc[places[release]]
        ax.annotate(str(order), point, (0, 9), textcoords="offset points", ha="center", fontweight="bold")
    ax.set_xticks(places, places.index, rotation=60)
    ax.set(ylabel="largest relative error of a module", xlabel="release of vLLM", ylim=(_LEAST_ERROR, 100))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure
