"""Play a workload to a live engine, one step at a time. Only a driver imports this file."""

from PIL import Image
from vllm import LLM, RequestOutput, SamplingParams
from vllm.lora.request import LoRARequest

from aria_tiny_lab.processes.workload import LATER, Workload
from aria_tiny_lab.tracing.rows import Request
from aria_tiny_lab.vllm_engine import compat

_IDLE_STEPS = 1000  # in which no request gets a token, before the engine counts as stuck


class Traffic:
    """Requests are named by number, from `first_id`."""

    def __init__(self, llm: LLM, workload: Workload, first_id: int) -> None:
        self.llm, self.engine, self.workload, self.first_id = llm, llm.llm_engine, workload, first_id
        self.waiting = list(range(len(workload.prompts)))
        self.answers: dict[str, RequestOutput] = {}
        self.tokens_so_far: dict[str, int] = {}  # kept apart, since vLLM extends an answer's list in place
        self.owners: dict[int, str] = {}  # the request that held each block last
        self.inherited: dict[str, set[int]] = {}  # the blocks that each request took over from another

    def _name(self, number: int) -> str:
        return str(self.first_id + number)

    def _submit(self, number: int) -> None:
        workload = self.workload
        greedy = SamplingParams(
            temperature=0,
            max_tokens=workload.decode_steps + 1,
            ignore_eos=True,
            detokenize=False,
            allowed_token_ids=workload.allowed_for(number),
        )
        prompt: dict[str, object] = {"prompt_token_ids": workload.prompts[number]}
        if picture := workload.pictures.get(number):
            image = Image.frombytes("RGB", picture.size, picture.pixels)
            prompt = {"prompt": picture.text, "multi_modal_data": {"image": image}}
        adapter = None
        if folder := workload.adapters.get(number):
            adapter = LoRARequest(folder, 1 + sorted(set(workload.adapters.values())).index(folder), folder)
        self.engine.add_request(self._name(number), prompt, greedy, lora_request=adapter)

    def _admit(self, step: int) -> None:
        while self.waiting:
            arrival, is_idle = self.workload.arrivals.get(self.waiting[0], 0), not self.engine.has_unfinished_requests()
            if not is_idle and (arrival == LATER or arrival > step):
                return
            self._submit(self.waiting.pop(0))

    def _note_blocks(self) -> None:
        for name, blocks in compat.blocks_held(self.llm).items():
            for block in blocks:
                if self.owners.get(block, name) != name:
                    self.inherited.setdefault(name, set()).add(block)
                self.owners[block] = name

    def _withhold_drafts(self, answers: list[RequestOutput]) -> None:
        """From those draftless requests that got several tokens in this step, and so accepted a draft."""
        for answer in answers:
            name = answer.request_id
            new_tokens = len(answer.outputs[0].token_ids) - self.tokens_so_far.get(name, 0)
            if new_tokens > 1 and int(name) - self.first_id in self.workload.draftless:
                compat.drop_drafts(self.llm, name)

    def _step(self, step: int) -> bool:
        """Returns whether any request got a token."""
        if step == self.workload.preempt_at:
            self.llm.reset_prefix_cache(reset_running_requests=True)
        self._admit(step)
        if self.workload.recycles:
            compat.hand_out_first(self.llm, self.owners.keys())
        answers = self.engine.step()
        if self.workload.recycles:
            self._note_blocks()
        self._withhold_drafts(answers)
        self.answers |= {answer.request_id: answer for answer in answers}
        self.tokens_so_far |= {answer.request_id: len(answer.outputs[0].token_ids) for answer in answers}
        return bool(answers)

    def _request(self, number: int) -> tuple[list[int], Request]:
        answer, reused = self.answers[self._name(number)], len(self.inherited.get(self._name(number), ()))
        return self.workload.request(list(answer.prompt_token_ids), list(answer.outputs[0].token_ids), reused, number)

    def run(self) -> dict[str, tuple[list[int], Request]]:
        step = last_progress = 0
        with compat.limiting_steps(self.llm, self.workload.step_tokens):
            while self.waiting or self.engine.has_unfinished_requests():
                if self._step(step):
                    last_progress = step
                step += 1
                if step - last_progress > _IDLE_STEPS + max(map(len, self.workload.prompts)):
                    raise RuntimeError("vLLM's scheduler makes no progress. Is its cache too small?")
        return {self._name(number): self._request(number) for number in range(len(self.workload.prompts))}
