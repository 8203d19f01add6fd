"""From a check's options to what it runs. What the config rules out is refused before any weight is fetched."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from aria_tiny_lab.devices import device_for, parse_dtype
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models import features
from aria_tiny_lab.models.adapters import read_adapter
from aria_tiny_lab.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.models.images import sees_images
from aria_tiny_lab.models.shrink import parameter_count
from aria_tiny_lab.models.tiny import tiny_checkpoint
from aria_tiny_lab.processes.capacity import dividing_sizes, require_division, require_memory
from aria_tiny_lab.processes.ranks import RankFailure
from aria_tiny_lab.processes.run_config import RunConfig
from aria_tiny_lab.runs.material import LONG_BY_DEFAULT, Material
from aria_tiny_lab.runs.options import Options
from aria_tiny_lab.runs.quantised import require_reference
from aria_tiny_lab.runs.starts import Recorder, Recording, group_by_start
from aria_tiny_lab.runs.workloads import MAX_TOKENS
from aria_tiny_lab.vllm_engine import arguments, launcher
from aria_tiny_lab.vllm_engine.engine import VllmEngine

_STAND_IN = "the real weights and sizes (a shrunken stand-in with random weights ran)"


@dataclass
class Setup:
    engine: VllmEngine
    options: Options
    config: RunConfig
    material: Material
    dropped: list[str]  # what the checkpoint that runs lacks
    given: Checkpoint  # as the user named it, before any shrinking

    def record(self) -> Recording:
        options = self.options
        names = [name for name in options.wanted if name != "image" or sees_images(self.config.checkpoint.config)]
        skipped = {name: conflict for name in names if (conflict := options.conflict(name))}
        if options.pp > 1 and "speculative" in set(names) - set(options.required):
            skipped["speculative"] = "vLLM's first model runner fails on drafts in a pipeline, so it runs only if named"
        names = [name for name in names if name not in skipped]
        if launcher.is_one_rank():
            apart = [name for group in group_by_start(names, self.material)[1:] for name in group]
            skipped |= dict.fromkeys(apart, "under a launcher the engine starts only once")
        recording = self._record([name for name in names if name not in skipped])
        recording.skipped = skipped | recording.skipped
        return recording

    def _record(self, names: list[str]) -> Recording:
        try:
            return Recorder(self.engine, self.config, self.material).record(names)
        except LabError as error:
            architectures = self.config.checkpoint.config.architectures or []
            if last := arguments.last_release_with(architectures, self.engine.runtime.folder):
                dropped = f"vLLM dropped {architectures[0]} after {last}, and its Transformers backend cannot run it."
                raise RankFailure(f"{dropped} Use --vllm {last}.\n{error}", f"{dropped} Use --vllm {last}.") from error
            raise


def needs_triton(config: RunConfig) -> bool:
    """Plain PyTorch stands in for none of these kernels."""
    text = config.checkpoint.text_config
    has_fp8_cache = str(config.engine_args.get("kv_cache_dtype")).startswith("fp8")
    return features.is_hybrid(text) or features.has_latent_attention(text) or has_fp8_cache


def require_possible(options: Options) -> Checkpoint:
    """Returns the model, of which only the config has been fetched."""
    checkpoint = resolve(options.model, weights=False)
    text = checkpoint.text_config
    require_division(checkpoint.name, dividing_sizes(text), [options.tp])
    if device_for(options.tp * options.pp) == "cpu":
        arguments.require_for_a_cpu(options.engine_args)
    if options.ep and not features.has_experts(text):
        raise LabError(f"{checkpoint.name} has no experts, so --ep would change nothing.")
    if options.pp > text.num_hidden_layers:
        raise LabError(f"{checkpoint.name} has {text.num_hidden_layers} layers, too few for {options.pp} stages.")
    if "image" in options.asked and not sees_images(checkpoint.config):
        raise LabError(f"The workload image cannot run: {checkpoint.name} has no vision tower.")
    require_reference(checkpoint, options)
    return checkpoint


def _with_weights(config: RunConfig, tiny: bool, folder: Path) -> tuple[Checkpoint, list[str]]:
    checkpoint = config.checkpoint
    if tiny:
        folder.mkdir()
        small, dropped = tiny_checkpoint(checkpoint, config.tp, folder, config.pp, config.dtype)
        return small, [_STAND_IN, *dropped]
    weights = parameter_count(checkpoint.config) * config.dtype.itemsize
    require_memory(checkpoint.name, config.ranks, config.device, weights, 0, "Check its code with --tiny.")
    whole = resolve(checkpoint.name, for_vllm=True)
    whole.require_declared_format()
    return whole, []


@contextmanager
def set_up(engine: VllmEngine, options: Options) -> Iterator[Setup]:
    arguments.require_known(options.engine_args, engine.runtime.folder)
    dtype = parse_dtype(options.dtype) if options.dtype else None
    with engine.on_one_device([options.tp * options.pp]):
        config = engine.configure(require_possible(options), options.tp, dtype, MAX_TOKENS)
    config = replace(config, ep=options.ep, pp=options.pp, kernels=options.kernels)
    if config.device == "cpu" and needs_triton(config):
        config = replace(config, kernels="triton")
    adapter = None if options.lora is None else read_adapter(options.lora, config.checkpoint.config)
    engine.host(config.device, config.dtype)  # it imports vLLM meanwhile
    with tempfile.TemporaryDirectory(prefix="aria-lab-") as folder:
        checkpoint, dropped = _with_weights(config, options.tiny, Path(folder, "model"))
        farthest = float("inf") if "long" in options.asked else LONG_BY_DEFAULT
        material = Material(checkpoint, Path(folder), adapter, farthest)
        yield Setup(engine, options, replace(config, checkpoint=checkpoint), material, dropped, config.checkpoint)


def engine_for(options: Options) -> VllmEngine:
    return VllmEngine(options.engine_args, vllm=options.vllm, python=options.python, kernels=options.kernels)
