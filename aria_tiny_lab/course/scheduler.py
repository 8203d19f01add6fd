"""A model of vLLM's scheduler and prefix cache, small enough to read. It never preempts, and never speculates."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.workload import Workload

BLOCK = 16  # tokens


@dataclass
class Block:
    slots: list[tuple[int, int] | None] = field(default_factory=lambda: [None] * BLOCK)  # who wrote each, and when
    prefix: tuple[int, ...] | None = None  # once it is full: every token up to its end. vLLM keeps a hash of them


@dataclass
class Request:
    number: int
    prompt: list[int]
    length: int  # with the tokens that it will decode
    computed: int = 0
    blocks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    work: dict[int, range]  # the positions that each request computed
    tables: dict[int, list[int]]  # the blocks that each running request holds
    blocks: list[Block]


class Scheduler:
    def __init__(self, blocks: int) -> None:
        self.blocks = [Block() for _ in range(blocks)]
        self.free = list(range(blocks))  # a freed block joins the end, and keeps its contents
        self.running: list[Request] = []

    def admit(self, request: Request) -> None:
        """It takes over every cached block of its prompt. The last token is always computed, for its logits."""
        cached = {block.prefix: number for number, block in enumerate(self.blocks)}
        for end in range(BLOCK, len(request.prompt), BLOCK):
            number = cached.get(tuple(request.prompt[:end]))
            if number is None:
                break
            if number in self.free:
                self.free.remove(number)
            request.blocks.append(number)
            request.computed = end
        self.running.append(request)

    def _new_block(self) -> int:
        if not self.free:
            raise LabError("The cache is full. vLLM would now hold a request back, or preempt one. Add blocks.")
        number = self.free.pop(0)
        self.blocks[number].prefix = None
        return number

    def compute(self, request: Request, budget: int, step: int) -> range:
        """As much of the prompt as the budget allows, or else one new token."""
        wanted = max(len(request.prompt) - request.computed, 1)
        positions = range(request.computed, request.computed + min(wanted, budget))
        for position in positions:
            if position % BLOCK == 0:
                request.blocks.append(self._new_block())
            block = self.blocks[request.blocks[-1]]
            block.slots[position % BLOCK] = (request.number, step)
            if position % BLOCK == BLOCK - 1 and position < len(request.prompt):
                block.prefix = tuple(request.prompt[: position + 1])
        request.computed = positions.stop
        return positions

    def finish(self, request: Request) -> None:
        self.running.remove(request)
        shared = {number for other in self.running for number in other.blocks}
        self.free += [number for number in reversed(request.blocks) if number not in shared]


def schedule(workload: Workload, blocks: int) -> Iterator[Step]:
    """Running requests are served first, and newcomers get what is left of the step's budget."""
    if (workload.step_tokens or 0) < 1 or not all(workload.prompts):
        raise LabError("A step's budget and each prompt need at least one token.")
    scheduler, step = Scheduler(blocks), 0
    waiting = [Request(n, prompt, len(prompt) + workload.decode_steps) for n, prompt in enumerate(workload.prompts)]
    while waiting or scheduler.running:
        budget, work, queue = workload.step_tokens or 0, {}, list(scheduler.running)
        while budget:
            if not queue:
                if not waiting or (scheduler.running and workload.arrivals.get(waiting[0].number, 0) > step):
                    break
                queue.append(waiting.pop(0))
                scheduler.admit(queue[0])
            request = queue.pop(0)
            work[request.number] = scheduler.compute(request, budget, step)
            budget -= len(work[request.number])
        yield Step(work, {each.number: list(each.blocks) for each in scheduler.running}, deepcopy(scheduler.blocks))
        for request in [each for each in scheduler.running if each.computed == each.length]:
            scheduler.finish(request)
        step += 1
