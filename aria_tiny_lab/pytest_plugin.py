"""The `aria_lab` fixture. pytest loads this module in every run, so torch is imported only when a test calls for it."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import aria_tiny_lab

if TYPE_CHECKING:
    from aria_tiny_lab import Report, Trace
    from aria_tiny_lab.core.models.checkpoint import Model
    from aria_tiny_lab.tool.recording.decoding import Tokens

Writer = Callable[[Path], object]
_NAME_LENGTH = 100  # of a kept file; file systems allow 255 bytes


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "the folder in which the aria_lab fixture keeps a failed test's trace, from the root directory"
    parser.addini("aria_lab_traces", about, default="aria-lab-traces")


def _file_name(test: str) -> str:
    """Tests whose names differ only in punctuation, or in their files, get different ones."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", test.rpartition("::")[2])[:_NAME_LENGTH].strip("-")
    return f"{readable}-{hashlib.sha256(test.encode()).hexdigest()[:8]}.safetensors"


class Lab:
    """Each method prints and returns a report of rounding noise. Any other report fails the test, as its message."""

    def __init__(self, trace_path: Path) -> None:
        self._trace_path = trace_path

    def _keep(self, write: Writer) -> str:
        """Says where the trace is. A folder that cannot take it must not hide the report."""
        from aria_tiny_lab.core.files import atomic_path

        try:
            self._trace_path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(self._trace_path) as path:
                write(path)
        except (OSError, aria_tiny_lab.LabError) as error:
            return f"The trace could not be kept: {error}"
        return f"The trace is kept in {self._trace_path}"

    def _conclude(self, report: "Report", write_trace: Writer | None) -> "Report":
        __tracebackhide__ = True
        if report.verdict == aria_tiny_lab.Verdict.NOISE:
            print(report)
            return report
        raise AssertionError(f"{report}\n{self._keep(write_trace)}" if write_trace else repr(report))

    def check(self, model: str | Path, tp: int = 1, **options: Any) -> "Report":
        """Check a model in vLLM. The options are those of `aria_tiny_lab.check`."""
        __tracebackhide__ = True
        with tempfile.TemporaryDirectory(prefix="aria-lab-") as folder:
            recorded = options.pop("keep_trace", None) or Path(folder, "trace.safetensors")
            report = aria_tiny_lab.check(model, tp, keep_trace=recorded, **options)
            return self._conclude(report, partial(shutil.copyfile, recorded))

    def diagnose(
        self,
        reference: "Model",
        candidate: "Model | Trace",
        input_ids: "Tokens | None" = None,
        *,
        attention_mask: "Tokens | None" = None,
        decode_steps: int = 0,
        **options: Any,
    ) -> "Report":
        """Judge a trace, or a model on `input_ids`. The options are those of `aria_tiny_lab.diagnose`."""
        __tracebackhide__ = True
        if isinstance(candidate, aria_tiny_lab.Trace):
            if input_ids is not None or attention_mask is not None or decode_steps:
                raise aria_tiny_lab.LabError("A trace is judged as it was recorded. Give no inputs with it.")
            trace = candidate
        elif input_ids is None:
            raise aria_tiny_lab.LabError("Give the input_ids to run the candidate on, or a Trace in its place.")
        else:
            trace = aria_tiny_lab.record(candidate, input_ids, attention_mask=attention_mask, decode_steps=decode_steps)
        return self._conclude(aria_tiny_lab.diagnose(reference, trace, **options), trace.save)

    def compare(self, reference: str | Path, candidate: str | Path, **options: Any) -> "Report":
        """Judge two servers, models or files of replies by their outputs, as `aria-lab compare` does."""
        __tracebackhide__ = True
        from aria_tiny_lab.tool.compare import compare

        return self._conclude(compare(reference, candidate, **options), None)


@pytest.fixture
def aria_lab(request: pytest.FixtureRequest) -> Lab:
    """Fails the test unless a model's errors are rounding noise: `check`, `diagnose` and `compare`."""
    folder = request.config.rootpath / request.config.getini("aria_lab_traces")
    return Lab(folder / _file_name(request.node.nodeid))
