"""Drift per layer."""

import pandas as pd
from matplotlib.figure import Figure

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.style import BLUE, GREEN, ORANGE, PURPLE, RED, literal, new_figure
from aria_tiny_lab.incidents.rms_norm.experiment import first_draw, published_table

HEADERS = {
    "out_max": "largest difference",
    "out_n_diff": "values that differ",
    "out_mean_diff": "their mean difference",
    "h_drift_max": "drift of the stream",
}


def _title(tables: tuple[pd.DataFrame, ...]) -> str:
    """A GPU's drift is measured. An interpreter's is interpreted and an emulation's emulated, wherever they ran."""
    ways = sorted({f"{table.attrs['label']} on {table.attrs['ran_on']}" for table in tables})
    return "Drift from vLLM's native kernel, " + "\nand ".join(ways)


def drift_figure(*tables: pd.DataFrame) -> Figure:
    """One colour for each result of `drift`. Lines are its first draw, and bands the range over all its seeds."""
    if not tables or not all("native" in getattr(table, "attrs", ()) for table in tables):
        raise LabError("drift_figure draws one or more results of drift.")
    figure, (left, right) = new_figure(2, height=3.9)
    for table, colour in zip(tables, (RED, BLUE, GREEN, PURPLE, ORANGE), strict=False):
        about, kernel = table.attrs["provenance"], table.attrs["kernel"]
        kernels = literal(f"{kernel} ({table.attrs['label']}) against {table.attrs['native']}")
        label = f"{kernels},\nin {literal(about['model'])}"  # two lines, so that it fits on a phone
        for ax, experiment, column, style in (
            (left, "chain", "h_drift_max", "o-"),
            (right, "model", "out_relative_median", "o-"),
            (right, "model", "out_relative_max", "^:"),
        ):
            rows = first_draw(table, experiment)
            band = table[table["experiment"] == experiment].groupby("norm", sort=False)[column]
            if style == "o-":
                ax.fill_between(rows.index, band.min(), band.max(), color=colour, alpha=0.18, lw=0)
            values = rows[column] if style == "o-" else band.max().to_numpy()
            ax.plot(values, style, color=colour, markersize=4, label=label if ax is left else None)
            every = len(rows) // 6 + 1
            ax.set_xticks(rows.index[::every], rows["norm"][::every])
    if any(table.attrs["comparable"] for table in tables):
        left.plot(published_table()["h_drift_max"], "ks", mfc="none", markersize=10, label="published (vllm#36101)")
    for style, label in (("o-", "median token"), ("^:", "worst token of all seeds")):
        right.plot([], style, color="black", markersize=4, label=label)
    right.legend(frameon=False, fontsize=8, loc="center right")
    left.set(title="The norms alone", xlabel="norm (layer/place)", ylabel="largest difference in the stream")
    right.set(title="The whole model", xlabel="norm (layer/place)", ylabel="relative difference in the output")
    if any(table["out_relative_median"].max() > 0 for table in tables):
        right.set_yscale("log")
    left.set_ylim(bottom=0)
    figure.suptitle(_title(tables), fontsize=10)
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", frameon=False, fontsize=9)
    return figure
