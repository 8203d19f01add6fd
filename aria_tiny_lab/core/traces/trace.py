"""A recorded run, as its user sees it."""

from pathlib import Path

from torch import Tensor

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.traces import trace_file
from aria_tiny_lab.core.traces.contents import Contents
from aria_tiny_lab.core.traces.rows import LOGITS, Key
from aria_tiny_lab.core.traces.sites import Role


def _spelt_out(part: str) -> str:
    kind, number = ("output", part[3:]) if part.startswith("out") else ("input", part[2:])
    return kind if number in ("", "0") else f"{kind} {number}"


class Trace(Contents):
    """What went into and came out of each module in one run. Make one with `record`; judge it with `diagnose`."""

    def __repr__(self) -> str:
        batch, tokens = self.input_ids.shape
        prompt = max(request.prompt_length for request in self.requests)
        steps = f"{batch} x {prompt} tokens + {tokens - prompt} decoded"
        return f"Trace({self.model['model_type']}, {self.dtype}, {steps}, {len(self.rows)} tensors)"

    @property
    def modules(self) -> list[str]:
        """The names that `output` takes, in the order in which the modules finished."""
        hidden = {LOGITS.label} | {site.label for site in self.sites if site.role == Role.INNER}
        return list(dict.fromkeys(key.label for key in self.rows if key.part == "out0" and key.label not in hidden))

    def _require(self, module: str, call: int) -> None:
        if Key(module, call, "out0") not in self.rows:
            some = ", ".join(self.modules[:4])
            raise LabError(f"The trace has no output of {module!r} (call {call}). Its modules start with: {some}.")

    def output(self, module: str, call: int = 0) -> Tensor:
        """What a module returned, with all steps joined along the token axis. "logits" gives the logits."""
        self._require(module, call)
        return self.as_batch(Key(module, call, "out0"))[0]

    def values(self, module: str, call: int = 0) -> dict[str, Tensor]:
        """All that was recorded of a module: its "input", its "output", and any further "output 1" and so on."""
        self._require(module, call)
        keys = [key for key in self.rows if (key.label, key.call) == (module, call)]
        return {_spelt_out(key.part): self.as_batch(key)[0] for key in keys}

    def save(self, path: str | Path) -> None:
        """Write the trace. An existing file is replaced only once the new one is whole."""
        trace_file.write(self, path)

    @classmethod
    def load(cls, path: str | Path) -> "Trace":
        return cls(**vars(trace_file.read(path)))
