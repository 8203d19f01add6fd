"""Coherence against TP."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.style import BLUE, RED, literal, new_figure

_PANELS = {
    "perplexity": "perplexity (lower is better)",
    "top1_agreement": "top-1 agreement with TP={}",
    "kl": "KL from TP={} (nats)",
}


def coherence_figure(*tables: pd.DataFrame) -> Figure:
    """Results of `sweep`. The first is drawn as lines with its spread, and the others as hollow marks on top."""
    if not tables or not all("baseline_tp" in getattr(table, "attrs", ()) for table in tables):
        raise LabError("coherence_figure draws one or more results of sweep.")
    figure, axes = new_figure(3, height=3.5)
    sizes = sorted({tp for table in tables for tp in table["tp"]})
    several = len({table.attrs["provenance"]["model"] for table in tables}) > 1
    for table, mark in zip(tables, "osD^", strict=False):
        about = table.attrs["provenance"]
        name = {"lab": "lab's engine", "vllm": f"vLLM {about['versions']['vllm']}"}[about["engine"]]
        for variant, colour, line in (("released", RED, "-"), ("fixed", BLUE, "--")):
            rows = table[table["variant"] == variant]
            x, label = rows["tp"].map(sizes.index), literal(f"{variant}, {name}" + f", {about['model']}" * several)
            for ax, column in zip(axes, _PANELS, strict=True):
                if table is tables[0]:
                    ax.fill_between(x, rows[f"{column}_low"], rows[f"{column}_high"], color=colour, alpha=0.18, lw=0)
                    ax.plot(x, rows[column], mark + line, color=colour, markersize=4, label=label)
                else:
                    ax.plot(x, rows[column], mark, color=colour, mfc="none", markersize=10, label=label)
    for ax, label in zip(axes, _PANELS.values(), strict=True):
        ax.set_xticks(range(len(sizes)), sizes)
        ax.set(xlabel="TP size (ranks)", ylabel=label.format(tables[0].attrs["baseline_tp"]))
    axes[0].set_yscale("log")
    axes[1].set_ylim(-0.04, 1.06)
    axes[1].yaxis.set_major_formatter(PercentFormatter(1))
    about = tables[0].attrs["provenance"]
    figure.suptitle(literal(f"{about['model']} in {about['dtype']}, measured on {about['device']}"), fontsize=10)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure
