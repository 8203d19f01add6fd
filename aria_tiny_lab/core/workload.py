"""Named requests, and the scheduling that they must meet."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

EngineArguments = dict[str, Any]  # as `vllm.LLM` takes them
LATER = -1  # an arrival: once every earlier request has finished


@dataclass(frozen=True)
class Request:
    """Its tokens are a row of the trace's `input_ids`."""

    prompt_length: int
    workload: str = ""
    sampled: list[int] = field(default_factory=list)  # what an engine chose greedily; the last was never fed back
    allowed_tokens: list[int] | None = None  # those that it could choose from, if not all
    reused_blocks: int = 0  # cache blocks and state slots that it took over from another request
    adapter: str | None = None  # one of the trace's `adapters`
    has_image: bool = False


class Picture(NamedTuple):
    """A request with an image goes to the engine as text, since its own processor must make the tokens."""

    text: str
    size: tuple[int, int]
    pixels: bytes  # RGB


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    decode_steps: int = 0
    step_tokens: int | None = None  # the most that one step may compute
    # These three are by the number of a prompt.
    arrivals: dict[int, int] = field(default_factory=dict)  # the step before which it is submitted, if not the first
    adapters: dict[int, str] = field(default_factory=dict)  # the folder of its LoRA adapter
    pictures: dict[int, Picture] = field(default_factory=dict)
    allowed_tokens: list[int] | None = None  # the only ones that may be sampled
    # By the number of a prompt, the one token that it may sample. So it is sure to accept a draft of that token, and
    # its next step is then given no draft.
    draftless: dict[int, int] = field(default_factory=dict)
    preempt_at: int | None = None  # the step before which every running request loses its cache
    recycles: bool = False  # whether freed blocks are the next to be handed out, as in a full cache
    reloads: bool = False  # whether its adapters have one name, so that each is loaded in the place of the last
    overwrites: bool = False  # whether they have one path too

    def allowed_for(self, number: int) -> list[int] | None:
        return [self.draftless[number]] if number in self.draftless else self.allowed_tokens

    def request(
        self, prompt: list[int], sampled: list[int], reused_blocks: int = 0, number: int = 0
    ) -> tuple[list[int], Request]:
        """All the tokens that a prompt was run on, and its entry in a trace."""
        entry = Request(len(prompt), self.name, sampled, self.allowed_for(number), reused_blocks)
        return prompt + sampled[: self.decode_steps], entry


def has_fp8_cache(engine_args: EngineArguments) -> bool:
    return str(engine_args.get("kv_cache_dtype")).startswith("fp8")
