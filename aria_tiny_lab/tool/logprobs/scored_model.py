"""A model in transformers as one side of a comparison, answering as a server would."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial

import torch
from jinja2 import TemplateError

from aria_tiny_lab.core.devices import parse_dtype
from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Model, resolve
from aria_tiny_lab.core.models.features import has_experts
from aria_tiny_lab.core.models.prompts import encode, random_tokens, token_limit
from aria_tiny_lab.core.reply import UNKNOWN, Known, Reply, Token
from aria_tiny_lab.tool.logprobs.side import TOP, Readback, Tokenised
from aria_tiny_lab.tool.logprobs.thresholds import CONFIDENT_LEAD
from aria_tiny_lab.tool.prompt import Chat, tokens_of
from aria_tiny_lab.tool.reference import require_room_for

_RANDOM_LENGTH = 64  # tokens, for a model with no tokenizer


class ScoredModel:
    bits_per_weight: float | None = None

    def __init__(self, name: str, dtype: str = "float32") -> None:
        self.checkpoint = resolve(name)
        self.dtype = parse_dtype(dtype)
        self.name = self.model = self.checkpoint.label
        self.has_routers = has_experts(self.checkpoint.text_config)
        self.notes = [f"{self.name} ran in transformers, in {dtype} on the CPU."]
        require_room_for(self.checkpoint, self.dtype)

    @cached_property
    def _network(self) -> Model:
        return self.checkpoint.load(self.dtype)

    def names_of(self, tokens: Iterable[Token]) -> dict[Token, str]:
        tokenizer = self.checkpoint.tokenizer
        return {token: tokenizer.decode([token]) for token in tokens} if tokenizer else {}

    def tokenise(self, prompt: str | Chat) -> Tokenised | None:
        tokenizer = self.checkpoint.tokenizer
        if tokenizer is None or not (isinstance(prompt, str) or tokenizer.chat_template):
            return None
        if isinstance(prompt, str):
            encode(self.checkpoint, prompt, "text")  # so a text that is too long is refused before anything runs
        try:
            ids: list[Token] = list(tokens_of(tokenizer, prompt))
        except (TemplateError, TypeError):  # as when it has no system role, or takes no content in parts
            return None
        return Tokenised(len(ids), ids, self.names_of(set(ids)))

    def random_ids(self, rows: int) -> list[list[int]]:
        if self.checkpoint.tokenizer is not None:
            return []
        self.notes.append(f"{self.name} has no tokenizer, so the prompts were random tokens.")
        return random_tokens(self.checkpoint.text_config.vocab_size, rows, _RANDOM_LENGTH).tolist()

    @torch.no_grad()
    def _after_each_token(self, ids: list[int]) -> list[Known]:
        """The best tokens after each one, and the one that does follow."""
        if not all(0 <= token < self.checkpoint.text_config.vocab_size for token in ids):
            raise LabError(f"The other side has token ids that {self.name} lacks, so it is another model.")
        limit = token_limit(self.checkpoint)
        if len(ids) > limit:
            raise LabError(f"A sequence has {len(ids)} tokens, and the limit for {self.name} is {limit}. Shorten it.")
        logits = self._network(input_ids=torch.tensor([ids])).logits[0]
        listed = []
        for row, following in zip(logits, [*ids[1:], None], strict=True):
            logprobs = row.float().log_softmax(-1)
            tokens = logprobs.topk(min(TOP, len(logprobs))).indices.tolist()
            if following is not None:
                tokens.append(following)
            listed.append(dict(zip(tokens, logprobs[tokens].tolist(), strict=True)))
        return listed

    def _reply(self, tokens: list[Token], logprobs: list[Known]) -> Reply:
        names = self.names_of({token for known in logprobs for token in known} | set(tokens) - {UNKNOWN})
        return Reply([*tokens, UNKNOWN], [{}, *logprobs], len(tokens), names)

    def score(self, prompt: str | list[int], start: int = 1) -> Reply:
        ids = encode(self.checkpoint, prompt, "text") if isinstance(prompt, str) else prompt
        return self._reply(list(ids), self._after_each_token(ids))

    def after_each(self, prefixes: list[str]) -> Reply:
        """One pass gives every prefix whose tokens are the first ones of the longest."""
        longest = encode(self.checkpoint, prefixes[-1], "text")
        one_pass = self._after_each_token(longest)
        logprobs = []
        for prefix in prefixes:
            ids = encode(self.checkpoint, prefix, "text")
            rows = one_pass if ids == longest[: len(ids)] else self._after_each_token(ids)
            logprobs.append(rows[len(ids) - 1])
        return self._reply([UNKNOWN] * len(prefixes), logprobs)

    @cached_property
    def _eos_ids(self) -> set[int]:
        ids = self._network.generation_config.eos_token_id
        return {ids} if isinstance(ids, int) else set(ids or ())

    def _decoded(self, ids: list[int]) -> list[str]:
        """Without special tokens, which is usual, and with them."""
        if self.checkpoint.tokenizer is None:
            return []
        decode = partial(self.checkpoint.tokenizer.decode, ids, clean_up_tokenization_spaces=False)
        return [decode(skip_special_tokens=True), decode(skip_special_tokens=False)]

    def _is_special(self, token: int) -> bool:
        added = self.checkpoint.tokenizer.added_tokens_decoder if self.checkpoint.tokenizer else {}
        return token in self._eos_ids or (token in added and added[token].special)

    def _could_end(self, ids: list[int]) -> bool:
        """Servers also stop at other special tokens than the EOS, and some leave the last token out of their list."""
        if self._is_special(ids[-1]):
            return True
        following = self._after_each_token(ids)[-1]
        least = max(following.values()) - CONFIDENT_LEAD
        return any(following.get(token, -math.inf) >= least for token in self._eos_ids)

    def read_back(self, prompt: list[int], generated: list[int]) -> Readback:
        first_eos = next((at for at, token in enumerate(generated) if token in self._eos_ids), None)
        shown = generated[:-1] if self._is_special(generated[-1]) else generated
        echoes = self._decoded(prompt + shown)
        # SentencePiece drops the space before a text's first word, so a continuation may have one space more.
        continuations = [echo.removeprefix(start) for echo, start in zip(echoes, self._decoded(prompt), strict=True)]
        return Readback(continuations + self._decoded(shown), echoes, first_eos, self._could_end(prompt + generated))

    def _id_of(self, token: Token) -> int:
        if isinstance(token, int):
            return token
        tokenizer = self.checkpoint.tokenizer
        ids = tokenizer(token, add_special_tokens=False)["input_ids"] if tokenizer else []
        return ids[0] if len(ids) == 1 else UNKNOWN

    def ids_of_pieces(self, prompt: list[int], pieces: list[str]) -> list[int]:
        """A piece that is tokenised alone may become another token, so the ids must spell the pieces again."""
        ids = list(map(self._id_of, pieces))
        if UNKNOWN in ids:
            return []
        return ids if self._decoded(prompt + ids)[-1] == self._decoded(prompt)[-1] + "".join(pieces) else []

    def ids_of(self, saved: Reply) -> list[int]:
        """All of a saved reply's tokens, from its prompt's first."""
        prompt = saved.prompt_ids or []
        own = saved.tokens[len(prompt) :] if saved.holds_prompt else saved.tokens
        ids = prompt + list(map(self._id_of, own))
        if not (prompt or saved.holds_prompt) or UNKNOWN in ids:
            raise LabError(
                "A model can be compared with saved replies only if they hold all their tokens, the prompt's too. "
                'Ask with "return_token_ids": true and "return_tokens_as_token_ids": true, or give the live server.'
            )
        return ids

    def with_one_bos(self, ids: list[int]) -> list[int]:
        bos = getattr(self.checkpoint.tokenizer, "bos_token_id", None)
        return ids[1:] if ids[:2] == [bos, bos] else ids

    def replay(self, saved: Reply) -> Reply:
        """This model's logprobs at a saved reply's positions."""
        ids = self.ids_of(saved)
        whole = self.score(ids)
        logprobs = whole.logprobs[len(ids) - len(saved.tokens) : len(ids)]
        return replace(whole, tokens=[UNKNOWN] * len(logprobs), logprobs=logprobs, given=saved.given)
