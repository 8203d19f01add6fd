"""Record a check's workloads, in as few starts of the engine as they allow."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models import lengths
from aria_tiny_lab.models.features import is_hybrid
from aria_tiny_lab.processes.ranks import RankFailure, reason_of
from aria_tiny_lab.processes.run_config import EngineArguments, RunConfig
from aria_tiny_lab.processes.workload import Workload
from aria_tiny_lab.runs.material import Material
from aria_tiny_lab.runs.workloads import LARGEST_BLOCK, MAX_TOKENS, RECIPES
from aria_tiny_lab.tracing.trace import Trace
from aria_tiny_lab.vllm_engine.cpu import NoStandIn
from aria_tiny_lab.vllm_engine.engine import LiveVllm, VllmEngine

_SPARE_TOKENS = 16  # for decoding


@dataclass
class Recording:
    traces: dict[str, Trace] = field(default_factory=dict)
    played: dict[str, tuple[RunConfig, Workload]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # each with its reason
    crashed: dict[str, LabError] = field(default_factory=dict)  # vLLM took the workload on, and failed


def _tokens_needed(name: str, material: Material) -> int:
    if name == "long":
        return material.long_tokens
    if name == "image":
        return material.image.inputs["input_ids"].shape[1] + _SPARE_TOKENS
    if name == "prefix" and is_hybrid(material.checkpoint.text_config):
        return 2 * LARGEST_BLOCK + _SPARE_TOKENS
    return MAX_TOKENS


def config_for(names: Sequence[str], config: RunConfig, material: Material) -> RunConfig:
    needs: EngineArguments = {}
    for name in names:
        needs |= RECIPES[name].needs(material)
    tokens = min(max(_tokens_needed(name, material) for name in names), lengths.longest(material.fields))
    return replace(config, max_tokens=int(tokens), engine_args=needs | config.engine_args)


def group_by_start(names: Sequence[str], material: Material) -> list[list[str]]:
    def starts_apart(name: str) -> bool:
        return RECIPES[name].starts_apart or (name == "long" and lengths.rope_depends_on_length(material.fields))

    groups = [[name for name in names if not starts_apart(name)], *([name] for name in filter(starts_apart, names))]
    return list(filter(None, groups))


class Recorder:
    def __init__(self, engine: VllmEngine, config: RunConfig, material: Material) -> None:
        self.engine, self.config, self.material = engine, config, material
        self.recording = Recording()
        self.refusal: LabError | None = None  # the first

    def _skip(self, name: str, error: LabError) -> None:
        self.recording.skipped[name] = reason_of(error)
        self.refusal = self.refusal or error

    def _fits(self, name: str) -> bool:
        try:
            config = config_for([name], self.config, self.material)
            if config.max_tokens > max(MAX_TOKENS, config.engine_args.get("max_model_len") or config.max_tokens):
                raise LabError(f"it needs {config.max_tokens} tokens, more than max_model_len")
            if name == "lora" and config.device != "cpu" and config.dtype.itemsize > 2:
                raise LabError("vLLM's LoRA kernels need a 16-bit dtype")
            self.engine.require_fit(config)
        except LabError as error:
            self._skip(name, error)
        return name not in self.recording.skipped

    def _play(self, live: LiveVllm, name: str) -> bool:
        """Returns whether the engine is still good for more."""
        try:
            workload = RECIPES[name].build(self.material)
        except LabError as error:
            self._skip(name, error)
            return True
        try:
            trace = live.record(workload)
        except LabError as error:
            if isinstance(error, RankFailure) and NoStandIn.__name__ in error.types:
                self._skip(name, error)
            else:
                self.recording.crashed[name] = error
            return False
        self.material.attach(workload, trace)
        self.recording.traces[name], self.recording.played[name] = trace, (live.config, workload)
        return True

    def _start(self, names: list[str]) -> list[str]:
        """Returns those that need another start."""
        waiting = list(names)
        try:
            with self.engine.launch(config_for(names, self.config, self.material)) as live:
                self.material.block_tokens = live.block_tokens()
                while waiting and self._play(live, waiting.pop(0)):
                    pass
        except LabError as error:
            # Blame what was added to the plain engine, if anything was.
            blamed = [name for name in names if RECIPES[name].needs(self.material)] or names
            for name in blamed:
                self._skip(name, error)
            if "single" in blamed:
                self.refusal = error
            return [name for name in names if name not in blamed]
        return waiting

    def record(self, names: Sequence[str]) -> Recording:
        """Raises LabError if the model itself cannot run."""
        for group in group_by_start(list(filter(self._fits, names)), self.material):
            while group:
                group = self._start(group)
                if "single" in self.recording.crashed:
                    raise self.recording.crashed["single"]
            if "single" in self.recording.skipped:
                break
        if not self.recording.traces:
            raise next(iter(self.recording.crashed.values()), None) or self.refusal or LabError("Nothing can run.")
        return self.recording
