"""The one loop that launches vLLM and records it. It uses as few starts of the engine as the workloads allow."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.processes.engine import RunConfig
from aria_tiny_lab.core.processes.ranks import RankFailure
from aria_tiny_lab.core.progress import phase
from aria_tiny_lab.core.traces.trace import Trace
from aria_tiny_lab.core.workload import EngineArguments
from aria_tiny_lab.vllm_engine.cpu import NoStandIn
from aria_tiny_lab.vllm_engine.engine import LiveVllm, VllmEngine


class DoesNotFit(LabError):
    """A workload cannot be played to this engine. Nothing has run, so the engine is still good for others."""


@dataclass(frozen=True)
class Plan:
    """One trace to record, and what the engine must be started with for it."""

    name: str
    play: Callable[[LiveVllm], Trace]
    tokens: int  # in its longest sequence
    engine_args: EngineArguments = field(default_factory=dict)
    start: str = ""  # plans that have the same word here share one start of the engine
    is_essential: bool = False  # if this one cannot run, then the model cannot


@dataclass
class Recording:
    """Each plan's name ends up in one of these."""

    traces: dict[str, Trace] = field(default_factory=dict)
    skipped: dict[str, LabError] = field(default_factory=dict)
    crashed: dict[str, LabError] = field(default_factory=dict)  # vLLM took the workload on, and failed

    def require_a_trace(self) -> None:
        if not self.traces:
            errors = [*self.crashed.values(), *self.skipped.values()]
            raise errors[0] if errors else LabError("Nothing can run.")


def config_for(plans: Sequence[Plan], config: RunConfig) -> RunConfig:
    """The engine that these plans need. The user's own arguments win."""
    needed = {name: value for plan in plans for name, value in plan.engine_args.items()}
    return replace(config, max_tokens=max(plan.tokens for plan in plans), engine_args=needed | config.engine_args)


def _play_all(live: LiveVllm, plans: list[Plan], recording: Recording) -> list[Plan]:
    """Returns the plans that still wait, if one of them ends the engine."""
    for number, plan in enumerate(plans):
        try:
            with phase(f"Running the workload {plan.name}"):
                recording.traces[plan.name] = plan.play(live)
        except DoesNotFit as error:
            recording.skipped[plan.name] = error
        except LabError as error:
            is_the_plugins = isinstance(error, RankFailure) and NoStandIn.__name__ in error.types
            failed = recording.skipped if is_the_plugins else recording.crashed
            failed[plan.name] = error
            return plans[number + 1 :]
    return []


def _start(engine: VllmEngine, config: RunConfig, plans: list[Plan], recording: Recording) -> list[Plan]:
    """One start of the engine. Returns the plans that need another."""
    try:
        with ExitStack() as running:
            with phase("Starting vLLM"):
                live = running.enter_context(engine.launch(config_for(plans, config)))
            return _play_all(live, plans, recording)
    except LabError as error:
        # The engine did not start. Blame what was added to the plain engine, if anything was.
        blamed = [plan for plan in plans if plan.engine_args] or plans
        recording.skipped |= {plan.name: error for plan in blamed}
        return [plan for plan in plans if plan not in blamed]


def record_plans(
    engine: VllmEngine, config: RunConfig, plans: Sequence[Plan], skipped: Mapping[str, LabError] | None = None
) -> Recording:
    """Raises LabError if the model itself cannot run. `skipped` are the workloads that could not even be planned."""
    recording = Recording(skipped=dict(skipped or {}))
    essential = [plan.name for plan in plans if plan.is_essential]
    for start in dict.fromkeys(plan.start for plan in plans):
        waiting = [plan for plan in plans if plan.start == start]
        while waiting:
            waiting = _start(engine, config, waiting, recording)
            failures = recording.skipped | recording.crashed
            for name in failures.keys() & essential:
                raise failures[name]
    recording.require_a_trace()
    return recording
