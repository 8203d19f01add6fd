"""Tell a bug from rounding in LLM inference. The names here are the public API.

`sweep`, `drift` and their two figures reproduce the book's incidents, and the rest is the tool for your own model.
`incidents` has the parts of those reproductions, and `course` what the chapters need besides.
"""

from typing import TYPE_CHECKING

from aria_tiny_lab import _moved
from aria_tiny_lab._lazy import lazy_names

if TYPE_CHECKING:
    from aria_tiny_lab.diagnosis.diagnose import diagnose as diagnose
    from aria_tiny_lab.diagnosis.report import Report as Report
    from aria_tiny_lab.errors import LabError as LabError
    from aria_tiny_lab.incidents.aria.experiment import sweep as sweep
    from aria_tiny_lab.incidents.aria.figure import coherence_figure as coherence_figure
    from aria_tiny_lab.incidents.rms_norm.experiment import drift as drift
    from aria_tiny_lab.incidents.rms_norm.figure import drift_figure as drift_figure
    from aria_tiny_lab.kernels.fingerprint import fingerprint as fingerprint
    from aria_tiny_lab.runs.check import check as check
    from aria_tiny_lab.servers.logprobs import assert_logprobs_agree as assert_logprobs_agree
    from aria_tiny_lab.tracing.recorder import record as record
    from aria_tiny_lab.tracing.trace import Trace as Trace
    from aria_tiny_lab.verdict import Verdict as Verdict

__getattr__, __all__ = lazy_names(
    __name__,
    {
        "incidents.aria.experiment": "sweep",
        "incidents.aria.figure": "coherence_figure",
        "incidents.rms_norm.experiment": "drift",
        "incidents.rms_norm.figure": "drift_figure",
        "diagnosis.diagnose": "diagnose",
        "diagnosis.report": "Report",
        "errors": "LabError",
        "kernels.fingerprint": "fingerprint",
        "runs.check": "check",
        "servers.logprobs": "assert_logprobs_agree",
        "tracing.recorder": "record",
        "tracing.trace": "Trace",
        "verdict": "Verdict",
    },
)
_moved.install()


def __dir__() -> list[str]:
    return __all__
