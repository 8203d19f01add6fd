"""A check's settings, completed once into a run. What the config rules out is refused before any weight is fetched."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

from aria_tiny_lab.core.devices import device_for, parse_dtype
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models import features, lengths
from aria_tiny_lab.core.models.checkpoint import Checkpoint, Model, resolve
from aria_tiny_lab.core.processes.capacity import dividing_sizes, require_division, require_memory
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.core.processes.ranks import RankFailure
from aria_tiny_lab.core.progress import phase
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.workload import EngineArguments, has_fp8_cache
from aria_tiny_lab.tool.check.adapters import read_adapter
from aria_tiny_lab.tool.check.checkable import require_a_decoder, require_draft_weights, require_drafts_fit_tiny
from aria_tiny_lab.tool.check.inputs import Inputs
from aria_tiny_lab.tool.check.own_request import own_workload, require_answerable
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.check.workloads import MAX_TOKENS, RECIPES
from aria_tiny_lab.tool.quantisation.checking import require_reference
from aria_tiny_lab.tool.reference import load_reference
from aria_tiny_lab.tool.tiny.images import sees_images
from aria_tiny_lab.tool.tiny.shrink import parameter_count
from aria_tiny_lab.tool.tiny.tiny import tiny_checkpoint
from aria_tiny_lab.vllm_engine import arguments, launcher
from aria_tiny_lab.vllm_engine.engine import LiveVllm, VllmEngine
from aria_tiny_lab.vllm_engine.recording import DoesNotFit, Plan, Recording, config_for, record_plans

_STAND_IN = "the real weights and sizes (a shrunken stand-in with random weights ran)"


def _play(name: str, inputs: Inputs, live: LiveVllm) -> Trace:
    inputs.block_tokens = live.block_tokens()
    try:
        workload = RECIPES[name].build(inputs)
    except LabError as error:
        raise DoesNotFit(str(error)) from error
    trace = live.record(workload)
    inputs.attach(workload, trace)
    return trace


def plan_of(name: str, inputs: Inputs) -> Plan:
    recipe = RECIPES[name]
    tokens = int(min(recipe.tokens(inputs), lengths.longest(inputs.fields)))
    start = name if recipe.starts_apart(inputs) else ""
    return Plan(name, partial(_play, name, inputs), tokens, recipe.needs(inputs), start, recipe.is_essential)


@dataclass(frozen=True)
class Run:
    engine: VllmEngine
    settings: Settings
    config: RunConfig
    inputs: Inputs
    given: Checkpoint  # as the user named it, before any shrinking
    dropped: list[str]  # what the checkpoint that runs lacks
    reference: Callable[[], Model]  # which is loaded when it is first asked for

    def _plan(self, name: str) -> Plan:
        """Raises LabError, with the reason, for a workload that cannot run here."""
        settings = self.settings
        if reason := settings.conflict(name) or RECIPES[name].obstacle(self.config, name in settings.required):
            raise LabError(reason)
        plan = plan_of(name, self.inputs)
        if plan.tokens > max(MAX_TOKENS, self.config.engine_args.get("max_model_len") or plan.tokens):
            raise LabError(f"it needs {plan.tokens} tokens, more than max_model_len")
        self.engine.require_fit(config_for([plan], self.config))
        return plan

    def plans(self, names: Sequence[str] = ()) -> tuple[list[Plan], dict[str, LabError]]:
        """For those workloads, or for all that the settings want. Also returns why each of the others cannot run."""
        has_tower = sees_images(self.config.checkpoint.config)
        plans: list[Plan] = []
        skipped: dict[str, LabError] = {}
        for name in names or self.settings.wanted:
            if RECIPES[name].needs_a_tower and not has_tower:
                continue
            try:
                plans.append(self._plan(name))
            except LabError as error:
                skipped[name] = error
        plans.sort(key=lambda plan: bool(plan.start))
        if launcher.is_one_rank():
            later = [plan for plan in plans if plan.start != plans[0].start]
            skipped |= {plan.name: LabError("under a launcher the engine starts only once") for plan in later}
        return [plan for plan in plans if plan.name not in skipped], skipped

    def record_plans(self, plans: Sequence[Plan], skipped: Mapping[str, LabError]) -> Recording:
        try:
            return record_plans(self.engine, self.config, plans, skipped)
        except LabError as error:
            architectures = self.config.checkpoint.config.architectures or []
            if last := arguments.last_release_with(architectures, self.engine.runtime.folder):
                dropped = f"vLLM dropped {architectures[0]} after {last}, and its Transformers backend cannot run it."
                raise RankFailure(f"{dropped} Use --vllm {last}.\n{error}", f"{dropped} Use --vllm {last}.") from error
            raise

    def record(self, names: Sequence[str] = ()) -> Recording:
        return self.record_plans(*self.plans(names))


def needs_triton(checkpoint: Checkpoint, engine_args: EngineArguments) -> bool:
    """Plain PyTorch stands in for none of these kernels."""
    text = checkpoint.text_config
    return features.is_hybrid(text) or features.has_latent_attention(text) or has_fp8_cache(engine_args)


def require_possible(settings: Settings) -> Checkpoint:
    """Returns the model, of which only the config has been fetched."""
    checkpoint = resolve(settings.model, weights=False, tokenizer=bool(settings.requests))
    require_a_decoder(checkpoint, settings.engine_args)
    if settings.tiny:
        require_drafts_fit_tiny(settings.engine_args)
    text = checkpoint.text_config
    require_division(checkpoint.name, dividing_sizes(text), [settings.tp])
    if device_for(settings.tp * settings.pp) == "cpu":
        arguments.require_for_a_cpu(settings.engine_args)
    if settings.ep and not features.has_experts(text):
        raise LabError(f"{checkpoint.name} has no experts, so --ep would change nothing.")
    if settings.pp > text.num_hidden_layers:
        raise LabError(f"{checkpoint.name} has {text.num_hidden_layers} layers, too few for {settings.pp} stages.")
    for name in settings.asked:
        if RECIPES[name].needs_a_tower and not sees_images(checkpoint.config):
            raise LabError(f"The workload {name} cannot run: {checkpoint.name} has no vision tower.")
    require_answerable(checkpoint, settings)
    require_reference(checkpoint, settings.tiny, settings.engine_args, settings.original)
    return checkpoint


def _with_weights(
    given: Checkpoint, settings: Settings, dtype: torch.dtype, device: str, folder: Path
) -> tuple[Checkpoint, list[str]]:
    """The checkpoint that runs, and what it lacks of the one that was given."""
    if settings.tiny:
        folder.mkdir()
        with phase("Making the tiny model"):
            small, dropped = tiny_checkpoint(
                given, settings.tp, folder, settings.pp, dtype, own_tokenizer=bool(settings.requests)
            )
        return small, [_STAND_IN, *dropped]
    weights = parameter_count(given.config) * dtype.itemsize
    require_memory(given.name, settings.tp * settings.pp, device, weights, 0, "Check its code with --tiny.")
    whole = resolve(given.name, for_vllm=True)
    whole.require_declared_format()
    require_draft_weights(whole, settings.engine_args)
    return whole, []


def _load_reference(checkpoint: Checkpoint, dtype: torch.dtype) -> Model:
    with phase("Loading the reference"):
        return load_reference(checkpoint, dtype)


@contextmanager
def prepared(engine: VllmEngine, settings: Settings, needed_args: EngineArguments | None = None) -> Iterator[Run]:
    """`needed_args` are engine arguments without which this model does not start. The user's own win."""
    arguments.require_known(settings.engine_args, engine.runtime.folder)
    asked_dtype = parse_dtype(settings.dtype) if settings.dtype else None
    given = require_possible(settings)
    adapter = None if settings.lora is None else read_adapter(settings.lora, given.config)
    device = engine.device(settings.tp * settings.pp)
    dtype = asked_dtype or given.default_dtype(device)
    engine_args = (needed_args or {}) | engine.arguments | settings.engine_args
    kernels = "triton" if device == "cpu" and needs_triton(given, engine_args) else settings.kernels
    engine.host(device, dtype)  # it imports vLLM meanwhile
    with tempfile.TemporaryDirectory(prefix="aria-lab-") as folder:
        checkpoint, dropped = _with_weights(given, settings, dtype, device, Path(folder, "model"))
        if settings.tiny and "max_model_len" in engine_args:  # a tiny model's lengths are cut too
            longest = lengths.longest(checkpoint.text_config.to_dict())
            engine_args["max_model_len"] = min(engine_args["max_model_len"], longest)
        config = RunConfig(
            checkpoint, dtype, settings.tp, device, MAX_TOKENS, engine_args, kernels, settings.ep, settings.pp
        )
        inputs = Inputs(
            checkpoint, Path(folder), adapter, settings.asked, own_workload=own_workload(checkpoint, settings)
        )
        inputs.lora_targets = engine_args.get("lora_target_modules") or ()
        reference = cache(partial(_load_reference, checkpoint, dtype))
        if settings.tiny:
            reference()  # while vLLM is imported. A large one waits until the ranks have gone
        yield Run(engine, settings, config, inputs, given, dropped, reference)


def engine_for(settings: Settings, preload: tuple[str, ...] = ()) -> VllmEngine:
    return VllmEngine(
        settings.engine_args, preload, vllm=settings.vllm, python=settings.python, kernels=settings.kernels
    )
