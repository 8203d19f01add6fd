"""What a diagnosis says, as text, as a table and as a figure. pandas and matplotlib are imported only on demand."""

import html
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from aria_tiny_lab.diagnosis.coverage import Coverage
from aria_tiny_lab.errors import printable
from aria_tiny_lab.verdict import Verdict

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

Row = dict[str, Any]  # one comparison: at least its place, what, error, floor and status


class _Table:
    """Given as a DataFrame or as its rows, and read as a DataFrame."""

    def __get__(self, report: "Report | None", _: type) -> "pd.DataFrame":
        if report is None:
            raise AttributeError("table")  # which tells `dataclass` that there is no default
        import pandas as pd

        if isinstance(vars(report)["table"], list):
            vars(report)["table"] = pd.DataFrame(vars(report)["table"])
        return vars(report)["table"]

    def __set__(self, report: "Report", table: "pd.DataFrame | list[Row]") -> None:
        vars(report)["table"] = table


@dataclass(frozen=True)
class WorkloadVerdict:
    name: str
    verdict: Verdict
    location: str | None


@dataclass(repr=False, eq=False)
class Report:
    """A verdict with its evidence. Print it, or leave it last in a notebook cell to see the figure too."""

    verdict: Verdict
    location: str | None  # the first faulty place
    cause: str | None  # None when no known kind of fault fits
    notes: list[str]
    table: _Table = _Table()  # a row for each comparison, in order
    provenance: dict[str, Any] = field(default_factory=dict)
    site: str | None = None  # `location`, or a module inside it if the fault can be placed more finely
    cause_kind: str | None = None
    cause_numbers: dict[str, float] = field(default_factory=dict)
    coverage: Coverage = field(default_factory=Coverage)
    workloads: list[WorkloadVerdict] = field(default_factory=list)
    trigger: str | None = None  # the least that shows the fault
    markdown: str | None = None  # for a bug tracker

    @property
    def _headline(self) -> str:
        return printable(f"{self.verdict} at {self.location}" if self.location else self.verdict)

    def __repr__(self) -> str:
        lines = [self._headline]
        if self.verdict.is_fault:
            lines.append(f"Cause: {self.cause or 'no known kind of fault fits the error.'}")
        if self.site not in (None, self.location):
            lines.append(f"Inside it, the fault starts at {self.site}.")
        if self.trigger:
            lines.append(f"Trigger: {self.trigger}.")
        return "\n".join(map(printable, lines + self.notes))

    def figure(self) -> "Figure":
        """Each comparison's error against its noise floor."""
        from aria_tiny_lab.diagnosis.figure import error_figure

        return error_figure(self.table, self._headline)

    def _repr_html_(self) -> str:
        from aria_tiny_lab.style import image_tag

        text = f'<pre style="white-space:pre-wrap">{html.escape(repr(self))}</pre>'
        if self.table.empty:
            return text
        image = image_tag(self.figure(), f"Error against its noise floor: {self._headline}", 110)
        caption = "Each mark is one comparison's measured error. The grey band is what rounding alone would give."
        return f"{text}<figure>{image}<figcaption>{caption}</figcaption></figure>"
