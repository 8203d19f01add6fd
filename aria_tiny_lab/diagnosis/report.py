"""What a diagnosis says, as text, as a table and as a figure."""

import html
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from aria_tiny_lab.errors import printable
from aria_tiny_lab.verdict import Verdict

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False, eq=False)
class Report:
    """A verdict with its evidence. Print it, or leave it last in a notebook cell to see the figure too."""

    verdict: Verdict
    location: str | None  # the first faulty place
    cause: str | None  # None when no known kind of fault fits
    notes: list[str]
    table: pd.DataFrame  # one row for each comparison, in order, with its `error` and its noise `floor`
    provenance: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"{self.verdict} at {self.location}" if self.location else str(self.verdict)]
        if self.verdict.is_fault:
            lines.append(f"Cause: {self.cause or 'no known kind of fault fits the error.'}")
        return "\n".join(map(printable, lines + self.notes))

    def figure(self) -> "Figure":
        """Each comparison's error against its noise floor."""
        from aria_tiny_lab.style import BLUE, GREY, ORANGE, RED, literal, new_figure

        figure, ax = new_figure(height=2.9)
        table, least = self.table.reset_index(drop=True), self.table["floor"].median() / 30
        error = table["error"].fillna(1e3).clip(least, 1e3)  # exact and non-finite values go to the edges
        floor = table["floor"].clip(least)
        ax.fill_between(table.index, least / 2, floor, step="mid", color=GREY, alpha=0.25, lw=0, label="noise floor")
        marks = {"noise": (".", BLUE), "doubtful": ("^", ORANGE), "fault": ("x", RED)}
        statuses = table["status"].where(table["status"].isin(marks), "noise")
        for status, (mark, colour) in marks.items():
            if (chosen := statuses == status).any():
                ax.plot(error[chosen], mark, color=colour, markersize=4, label=status)
        if "layer" in table:
            starts = table.dropna(subset="layer").drop_duplicates("layer")["layer"].astype(int)
            starts = starts.iloc[:: len(starts) // 12 + 1]
            ax.set_xticks(starts.index, starts)
            ax.set(xlabel="layer (a mark for each input and output)", ylabel="relative error")
        else:
            ax.set(xlabel="the positions compared, in order", ylabel="error (nats)")
        ax.set(yscale="log", ylim=(least / 2, None))
        figure.suptitle(literal(repr(self).partition("\n")[0]) + " (measured)", fontsize=10)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        return figure

    def _repr_html_(self) -> str:
        from aria_tiny_lab.style import image_tag

        text = f'<pre style="white-space:pre-wrap">{html.escape(repr(self))}</pre>'
        if not len(self.table):
            return text
        headline = repr(self).partition("\n")[0]
        image = image_tag(self.figure(), f"Error against its noise floor: {headline}", 110)
        caption = "Each mark is one comparison's measured error. The grey band is what rounding alone would give."
        return f"{text}<figure>{image}<figcaption>{caption}</figcaption></figure>"
