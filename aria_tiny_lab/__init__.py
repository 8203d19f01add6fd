"""Tell a bug from rounding in LLM inference. The names here are the public API.

`sweep`, `drift` and their two figures reproduce the book's incidents, and the rest is the tool for your own model.
`incidents` has the parts of those reproductions, and `course` what the chapters need besides.
"""

from typing import TYPE_CHECKING

from aria_tiny_lab.core.lazy import lazy_names

if TYPE_CHECKING:
    from aria_tiny_lab.core.errors import LabError as LabError
    from aria_tiny_lab.core.traces.trace import Trace as Trace
    from aria_tiny_lab.incidents.aria.experiment import sweep as sweep
    from aria_tiny_lab.incidents.aria.figure import coherence_figure as coherence_figure
    from aria_tiny_lab.incidents.rms_norm.experiment import drift as drift
    from aria_tiny_lab.incidents.rms_norm.figure import drift_figure as drift_figure
    from aria_tiny_lab.incidents.rms_norm.fingerprint import fingerprint as fingerprint
    from aria_tiny_lab.tool.check.check import check as check
    from aria_tiny_lab.tool.diagnose import diagnose as diagnose
    from aria_tiny_lab.tool.findings import Verdict as Verdict
    from aria_tiny_lab.tool.logprobs.judge import assert_logprobs_agree as assert_logprobs_agree
    from aria_tiny_lab.tool.logprobs.sampled import assert_sampled_logprobs_agree as assert_sampled_logprobs_agree
    from aria_tiny_lab.tool.recording.recorder import record as record
    from aria_tiny_lab.tool.report import Report as Report
else:
    __getattr__, __all__ = lazy_names(__name__, __file__)

    def __dir__() -> list[str]:
        return __all__
