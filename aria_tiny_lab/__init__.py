"""Tell a bug from rounding in LLM inference.

The names here are the public API; the modules behind them may change. They are imported on first use, because every
program that uses vLLM imports this package to look at its plugin.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aria_tiny_lab.diagnosis.check import check
    from aria_tiny_lab.diagnosis.diagnose import diagnose
    from aria_tiny_lab.diagnosis.logprobs import assert_logprobs_agree
    from aria_tiny_lab.diagnosis.report import Report
    from aria_tiny_lab.errors import LabError
    from aria_tiny_lab.kernels.fingerprint import fingerprint
    from aria_tiny_lab.tracing.recorder import record
    from aria_tiny_lab.tracing.trace import Trace
    from aria_tiny_lab.verdict import Verdict

__all__ = [
    "LabError",
    "Report",
    "Trace",
    "Verdict",
    "assert_logprobs_agree",
    "check",
    "diagnose",
    "fingerprint",
    "record",
]
_HOMES = {
    "LabError": "errors",
    "Report": "diagnosis.report",
    "Trace": "tracing.trace",
    "Verdict": "verdict",
    "assert_logprobs_agree": "diagnosis.logprobs",
    "check": "diagnosis.check",
    "diagnose": "diagnosis.diagnose",
    "fingerprint": "kernels.fingerprint",
    "record": "tracing.recorder",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
