"""What a diagnosis says, as text, as a table and as a figure. pandas and matplotlib are imported only on demand.

A report is frozen. It holds findings and coverage, and its verdict, place and cause are read from `decide`.
"""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from aria_tiny_lab.core.errors import printable
from aria_tiny_lab.tool.findings import Coverage, Decision, Finding, Gravity, Verdict, decide

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_BY_PLACE = {
    "prompt": "compare the two sides' tokenizers and chat templates. No change to the model can make up for them.",
    "sampler": "look at the code that picks a token from the logits, and at the sampling settings that it was given.",
    "text": "look at the code that turns tokens into text and decides where to stop.",
    "parser": "look at the server's parser for tool calls and reasoning.",
    "image processor": "compare the two image processors and their settings.",
    "compiled graph": "run the model uncompiled until this is fixed, and compile one part at a time to narrow it down.",
}
_AT_THE_SCALES = "look at that matrix's scales: at the tool that wrote them, and at how they are loaded and sharded."
_BY_KIND = {
    "adapter not applied": "compare the adapter's keys with vLLM's module names, and look at the LoRA settings.",
    "stale adapter": "give each version of an adapter a new name, or reset the prefix cache when you reload it.",
    "overflow": "keep that value in bfloat16 or float32, which have a far wider range.",
    "other weights": "look at how that weight is loaded.",
    "shifted scales": _AT_THE_SCALES,
    "transposed scales": _AT_THE_SCALES,
    "repeated scales": _AT_THE_SCALES,
    "wrong scales": _AT_THE_SCALES,
    "one scale": _AT_THE_SCALES,
    "zero point": "compare the zero points that the quantising tool wrote for that matrix with those that are read.",
    "packing order": "compare the order in which that matrix's codes were packed with that in which they are unpacked.",
    "saturation": "quantise that matrix again, with scales that are large enough for its largest weights.",
    "ranks disagree": "look for a missing or misplaced all-reduce in that module.",
    "decoding": "look at what that module writes to its cache and reads from it, and at the positions that it uses.",
}
_BY_PATTERN = {  # in the logprobs of sampled tokens
    "temperature": "divide the logits by the same temperature on both sides, once, before the softmax.",
    "scale": "divide the logits by the temperature before the softmax, and take natural logarithms on both sides.",
    "processed": "have the engine return raw logprobs, or apply the same sampling settings in the trainer.",
    "shift": "check the slicing on both sides. The logits at one position score the token at the next.",
    "other tokens": "compare the two sides' token ids. The logits at one position score the token at the next.",
    "offset": "look at what each softmax sums over, such as a padded vocabulary or one rank's part of it.",
    "growth": "compare the two sides' position ids, RoPE settings, attention windows and cache dtypes.",
    "sequence": "score that sequence alone. If it then agrees, look at padding, packing and the cache.",
}

Row = dict[str, Any]  # one comparison: at least its place, what, error, floor and status
_NO_CAUSE = "no rounding gives this error, and no known kind of mistake fits it."


def next_step(fault: Finding, has_modules: bool) -> str:
    """`has_modules` says that the model was compared module by module, and not by its outputs alone."""
    if step := _BY_PLACE.get(fault.place or ""):
        return step
    if not has_modules and fault.kind in _BY_PATTERN:
        return _BY_PATTERN[fault.kind]
    if not has_modules:
        return "run `aria-lab check` or `diagnose` on this model, since outputs alone cannot say which module is wrong."
    if step := _BY_KIND.get(fault.kind or ""):
        return step
    if fault.gravity == Gravity.LOST_BITS:
        return "the formula is right, so use a kernel or a setting that keeps more bits there, or decide to accept it."
    return f"compare the candidate's code for {fault.site} with the reference's. A wider dtype will not mend this."


@dataclass(frozen=True)
class WorkloadVerdict:
    name: str
    verdict: Verdict
    location: str | None


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """A verdict with its evidence. Print it, or leave it last in a notebook cell to see the figure too."""

    findings: Sequence[Finding] = ()  # in the order in which the run met them
    coverage: Coverage = field(default_factory=Coverage)
    remarks: Sequence[str] = ()  # sentences that do not bear on the verdict
    rows: Sequence[Row] = ()  # one for each comparison, in order
    provenance: dict[str, Any] = field(default_factory=dict)
    workloads: Sequence[WorkloadVerdict] = ()
    trigger: str | None = None  # the least that shows the fault
    markdown: str | None = None  # for a bug tracker
    stages: dict[str, str] = field(default_factory=dict)  # what each stage of a user's own request gave

    def adding(self, *findings: Finding, remarks: Iterable[str] = ()) -> "Report":
        return replace(self, findings=(*self.findings, *findings), remarks=(*self.remarks, *remarks))

    def preceded_by(self, *findings: Finding) -> "Report":
        """For findings from an earlier stage of the run, such as its prompt."""
        return replace(self, findings=(*findings, *self.findings))

    @cached_property
    def decision(self) -> Decision:
        return decide(self.findings, self.coverage)

    @property
    def verdict(self) -> Verdict:
        return self.decision.verdict

    @property
    def fault(self) -> Finding | None:
        return self.decision.finding if self.verdict.is_fault else None

    @property
    def doubt(self) -> Finding | None:
        """Why the verdict is inconclusive, if it is."""
        return None if self.verdict.is_fault else self.decision.finding

    @property
    def location(self) -> str | None:
        return self.fault.place if self.fault else None

    @property
    def site(self) -> str | None:
        return self.fault.site if self.fault else None

    @property
    def cause(self) -> str | None:
        return self.fault.sentence if self.fault else None

    @property
    def cause_kind(self) -> str | None:
        return self.fault.kind if self.fault else None

    @property
    def cause_numbers(self) -> dict[str, float]:
        return dict(self.fault.numbers) if self.fault else {}

    @property
    def notes(self) -> list[str]:
        """The doubts, any further faults, and the remarks."""
        findings = [self.doubt, *self.findings] if self.doubt else self.findings
        others = [_as_note(finding) for finding in findings if finding is not self.fault]
        return list(dict.fromkeys([*others, *self.remarks]))

    @cached_property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows)

    @property
    def _headline(self) -> str:
        return printable(f"{self.verdict} at {self.location}" if self.location else self.verdict)

    def __repr__(self) -> str:
        lines = [self._headline]
        if self.verdict.is_fault:
            lines.append(f"Cause: {self.cause or _NO_CAUSE}")
        if self.site not in (None, self.location):
            lines.append(f"Inside it, the fault starts at {self.site}.")
        if self.trigger:
            lines.append(f"Trigger: {self.trigger}.")
        if self.fault:
            lines.append(f"Next: {next_step(self.fault, has_modules='layer' in (self.rows or [{}])[0])}")
        return "\n".join(map(printable, lines + self.notes))

    def figure(self) -> "Figure":
        """Each comparison's error against its noise floor."""
        from aria_tiny_lab.tool.report_figure import error_figure

        return error_figure(self.table, self._headline)

    def _repr_html_(self) -> str:
        from aria_tiny_lab.core.style import image_tag

        text = f'<pre style="white-space:pre-wrap">{html.escape(repr(self))}</pre>'
        if not self.rows:
            return text
        image = image_tag(self.figure(), f"Error against its noise floor: {self._headline}", 110)
        caption = "Each mark is one comparison's measured error. The grey band is what rounding alone would give."
        return f"{text}<figure>{image}<figcaption>{caption}</figcaption></figure>"


def _as_note(finding: Finding) -> str:
    if not finding.is_fault:
        return str(finding.sentence)
    inside = f", in {finding.site}" if finding.site not in (None, finding.place) else ""
    return f"There is another fault at {finding.place}{inside}: {finding.sentence or _NO_CAUSE}"
