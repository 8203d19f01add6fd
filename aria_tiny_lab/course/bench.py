"""A chapter's workbench: one import of a vLLM release, perhaps with a few lines changed, for several experiments."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Model
from aria_tiny_lab.core.processes.ranks import reason_of
from aria_tiny_lab.core.progress import quiet_transformers
from aria_tiny_lab.core.traces.rows import LOGITS, POSITION, REQUEST, STEP
from aria_tiny_lab.core.workload import Workload
from aria_tiny_lab.course.faults.in_vllm import Edit, edited
from aria_tiny_lab.tool.check.bisect import CANNOT_RUN
from aria_tiny_lab.tool.check.check import check_in
from aria_tiny_lab.tool.check.inputs import Inputs
from aria_tiny_lab.tool.check.run import plan_of, prepared
from aria_tiny_lab.tool.check.scope import is_fallback
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.workloads import RECIPES
from aria_tiny_lab.tool.report import Report, Row
from aria_tiny_lab.tool.survey.architectures import stored_config
from aria_tiny_lab.vllm_engine.engine import TESTED, LiveVllm, VllmEngine, why_not
from aria_tiny_lab.vllm_engine.recording import config_for
from aria_tiny_lab.vllm_engine.runtime import Runtime, choose_runtime

SUBJECTS = {"cohere2": 1, "aria": 2}  # each stand-in, with its TP size


def stand_in_config(name: str) -> dict[str, Any]:
    return stored_config(f"{name}/plain")


@dataclass
class Running:
    """A started engine, and the same model in transformers."""

    live: LiveVllm
    reference: Model
    inputs: Inputs

    @torch.no_grad()
    @quiet_transformers()
    def play(self, workload: Workload | str) -> pd.DataFrame:
        """A row for each token that vLLM computed: its request, position and step, and its logits' relative error."""
        if isinstance(workload, str):
            workload = RECIPES[workload].build(self.inputs)
        trace = self.live.record(workload)
        logits = trace.rows[LOGITS][0]
        requests, positions, steps = logits.tags.long().T[[REQUEST, POSITION, STEP]]
        right = self.reference(trace.input_ids).logits[requests, positions]  # padding comes last, and is never seen
        errors = (logits.values - right).norm(dim=-1) / right.norm(dim=-1)
        return pd.DataFrame({"request": requests, "position": positions, "step": steps - steps.min(), "error": errors})


class _OnTheCpu(VllmEngine):
    """vLLM through the CPU plugin, even where there is a GPU.

    The chapters' faults were chosen for this route. On a GPU, each release would also need a whole environment.
    """

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self.notes[:] = runtime.notes()
        self.versions["vllm"] = runtime.version

    def device(self, tp: int) -> str:
        return "cpu"


class Bench:
    """`edits` are made in a copy of the release. A model is the name of a stand-in, and runs in float32 on the CPU."""

    def __init__(self, release: str = TESTED, edits: Sequence[Edit] = ()) -> None:
        self.release, self.edits = release, edits

    def __enter__(self) -> Self:
        if reason := why_not():  # other releases need its dependencies
            raise LabError(reason)
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aria-lab-")))
            self.engine = stack.enter_context(self._new_engine())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _new_engine(self) -> VllmEngine:
        if self.edits:
            return _OnTheCpu(edited(self.release, self.edits, self.folder))
        return _OnTheCpu(choose_runtime(self.release, None))

    def _settings(self, model: str, changes: dict[str, Any], **options: Any) -> Settings:
        folder = self.folder / model
        config = stand_in_config(model) | changes
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config), "utf-8")
        return Settings(folder, dtype="float32", tiny=True, **options)

    def check(self, model: str, changes: dict[str, Any] | None = None, **options: Any) -> Report:
        """As `aria_tiny_lab.check`, with no search for the trigger. `changes` are made in the model's config."""
        return check_in(self.engine, self._settings(model, changes or {}, **options), find_trigger=False)

    @contextmanager
    def start(self, model: str, ready_for: Sequence[str] = ("single",), **options: Any) -> Iterator[Running]:
        """The engine gets the settings that those workloads need."""
        with prepared(self.engine, self._settings(model, {}, workloads=ready_for, **options)) as run:
            plans = [plan_of(name, run.inputs) for name in ready_for]
            with self.engine.launch(config_for(plans, run.config)) as live:
                run.inputs.block_tokens = live.block_tokens()
                yield Running(live, run.reference(), run.inputs)


def verdict_rows(reports: dict[str, Report]) -> pd.DataFrame:
    """A row for each workload of each named run."""
    rows = [(run, each.name, each.verdict, each.location) for run in reports for each in reports[run].workloads]
    return pd.DataFrame(rows, columns=["run", "workload", "verdict", "first faulty place"])


def _outcome(vllm: Bench, model: str, tp: int) -> Row:
    try:
        report = vllm.check(model, tp=tp, workloads=["single"])
    except LabError as error:
        return {"verdict": CANNOT_RUN, "place": None, "cause": reason_of(error), "error": None, "code": None}
    return {
        "verdict": str(report.verdict),
        "place": report.location,
        "cause": report.cause,
        "error": float(report.table["error"].max()),
        "code": "transformers'" if is_fallback(report.provenance["vllm_class"]) else "vLLM's own",
    }


def history_rows(release: str, subjects: Mapping[str, int]) -> list[Row]:
    with Bench(release) as vllm:
        return [{"model": name, "release": release} | _outcome(vllm, name, tp) for name, tp in subjects.items()]
