"""Named requests, and the scheduling that they must meet."""

from dataclasses import dataclass

from aria_tiny_lab.tracing.rows import Request


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]  # submitted together
    decode_steps: int = 0
    step_tokens: int | None = None  # the most that one step may compute

    def request(self, prompt: list[int], sampled: list[int]) -> tuple[list[int], Request]:
        """All the tokens that a prompt was run on, and its entry in a trace."""
        return prompt + sampled[: self.decode_steps], Request(len(prompt), self.name, sampled)
