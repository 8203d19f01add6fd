"""A live server as one side of a comparison: find out how it can be asked to tokenise, score and generate."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.progress import progress
from aria_tiny_lab.core.reply import UNKNOWN, Known, Reply, Token
from aria_tiny_lab.tool.logprobs import replies
from aria_tiny_lab.tool.logprobs.client import SERVER_ERROR, Client, Refused
from aria_tiny_lab.tool.logprobs.documents import Json
from aria_tiny_lab.tool.logprobs.replies import text_of
from aria_tiny_lab.tool.logprobs.side import TOP, Readback, Tokenised
from aria_tiny_lab.tool.logprobs.spelling import plain_spaces
from aria_tiny_lab.tool.prompt import Chat, is_chat

WHOLE_CHARACTER = {"grammar": 'root ::= "a"'}

Prompt = str | list[int]
Way = Callable[[Prompt], Reply | None]  # of asking for the token after a prompt
_FEW = 5  # the most logprobs that OpenAI's completions allow
_BY_ID = {"return_tokens_as_token_ids": True}  # as text, tokens can overwrite each other
# Ways to ask, best first: for the logprobs of a whole prompt.
_PROMPT_FORMS: list[Json] = [
    {"echo": True, "logprobs": TOP} | _BY_ID,
    {"echo": True, "logprobs": _FEW},
    {"prompt_logprobs": _FEW},
]
# vLLM takes a repetition penalty from the model's generation_config.json, even at temperature 0.
# The second field is llama.cpp's name for it.
_NO_PENALTY = {"repetition_penalty": 1, "repeat_penalty": 1}


def gave(answer: Json) -> bool:
    """Whether an answer of the OpenAI API is Ollama's."""
    return answer.get("system_fingerprint") == "fp_ollama"


def generate(client: Client, text: str, tokens: int = 1) -> Json:
    """Greedy, without the penalty that Ollama applies by default. Empty from any other server."""
    body = {"prompt": text, "raw": True, "stream": False, "logprobs": True, "top_logprobs": TOP}
    options = {"num_predict": tokens, "temperature": 0, "repeat_penalty": 1}
    return client.native("/api/generate", body | {"options": options})


class OneToken:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._needs_grammar = False

    def ask(self, endpoint: str, body: Json) -> Json:
        body = body | {"max_tokens": 1, "temperature": 0}
        if self._needs_grammar:
            return self.client.api(endpoint, body | WHOLE_CHARACTER)
        try:
            return self.client.api(endpoint, body)
        except Refused as error:
            if error.status == SERVER_ERROR:
                with suppress(Refused):
                    answer = self.client.api(endpoint, body | WHOLE_CHARACTER)
                    self._needs_grammar = True
                    return answer
            raise error


def _read_tokens(answer: Json) -> Tokenised | None:
    """llama.cpp lists each id with its piece. vLLM lists the ids, and their pieces apart."""
    with suppress(KeyError, TypeError, ValueError):
        listed = answer["tokens"]
        pieces = answer.get("token_strs") or []
        if all(isinstance(each, dict) for each in listed):
            pieces = [each["piece"] for each in listed]
            listed = [each["id"] for each in listed]
        ids: list[Token] = list(map(int, listed))
        names = {token: plain_spaces(text_of(piece, piece)) for token, piece in zip(ids, pieces, strict=False)}
        return Tokenised(len(ids), ids, names) if ids else None
    return None


def _ask_tokenizer(client: Client, prompt: str | Chat) -> Tokenised | None:
    """Each server ignores the other's fields."""
    if isinstance(prompt, str):
        for_llama_cpp = {"content": prompt, "add_special": True, "with_pieces": True}
        for_vllm = {"prompt": prompt, "return_token_strs": True}
        return _read_tokens(client.native("/tokenize", for_llama_cpp | for_vllm))
    if tokens := _read_tokens(client.native("/tokenize", {"messages": prompt, "return_token_strs": True})):
        return tokens
    text = client.native("/apply-template", {"messages": prompt}).get("prompt")
    return _ask_tokenizer(client, text) if isinstance(text, str) else None


def _read_answer(answer: Json) -> Tokenised | None:
    try:
        reply = replies.sequences([answer], "The answer")[0]
    except (LabError, IndexError):
        return None
    if reply.prompt_ids:
        return Tokenised(len(reply.prompt_ids), list(reply.prompt_ids))
    if reply.holds_prompt:
        return Tokenised(len(reply.tokens) - 1, reply.tokens[:-1])
    return Tokenised(reply.prompt_length) if reply.prompt_length else None


def _ask_for_a_token(one_token: OneToken, prompt: str | Chat) -> Tokenised | None:
    """The reply may hold the prompt's tokens, or their number."""
    endpoint, body = "/chat/completions", {"messages": prompt}
    forms: list[Json] = [{"return_token_ids": True}, {}]
    if isinstance(prompt, str):
        endpoint, body = "/completions", {"prompt": prompt}
        forms = [{"return_token_ids": True, "echo": True, "logprobs": 1}, {"echo": True, "logprobs": 1}, {}]
    for form in forms:
        try:
            answer = one_token.ask(endpoint, body | form)
        except Refused as error:
            if error.is_of_the_form:
                continue
            if isinstance(prompt, str):  # it would refuse to score one too
                raise
            return None
        if isinstance(prompt, str) and gave(answer):
            answer = generate(one_token.client, prompt)
        return _read_answer(answer)
    return None


def tokenise(one_token: OneToken, prompt: str | Chat) -> Tokenised | None:
    """What a real request shows comes first, since /tokenize is other code, and may not add what a request adds."""
    ran = _ask_for_a_token(one_token, prompt)
    listed = _ask_tokenizer(one_token.client, prompt)
    if not (ran and listed):
        return ran or listed
    if ran.ids:
        return replace(ran, names=listed.names)
    return listed if listed.length == ran.length else ran


def _token_forms(prompt: Prompt | Chat) -> list[Json]:
    """A text is sent only if a side takes no ids, and then tokens are compared by their text."""
    if is_chat(prompt):
        return [{"logprobs": True, "top_logprobs": TOP} | _BY_ID, {"logprobs": True, "top_logprobs": _FEW}]
    return [{"logprobs": TOP} | ({} if isinstance(prompt, str) else _BY_ID), {"logprobs": _FEW}]


class Server:
    has_routers = False

    def __init__(self, client: Client) -> None:
        self.client = client
        self.name = client.name
        self.model = client.model
        self.notes: list[str] = []
        self.bits_per_weight = client.bits_per_weight
        self._one_token = OneToken(client)
        self._prompt_forms = _PROMPT_FORMS  # those that are still worth trying
        self._refusal: Refused | None = None  # the latest
        self._names: dict[Token, str] = {}

    def tokenise(self, prompt: str | Chat) -> Tokenised | None:
        return tokenise(self._one_token, prompt)

    def random_ids(self, rows: int) -> list[list[int]]:
        return []

    def ids_of_pieces(self, prompt: list[int], pieces: list[str]) -> list[int]:
        return []

    def read_back(self, prompt: list[int], generated: list[int]) -> Readback | None:
        return None

    def _read(self, answer: Json) -> Reply:
        try:
            found = replies.sequences([answer], f"The answer of {self.name}")
        except LabError as error:
            raise LabError(self.client.quoted(str(error))) from None
        reply = found[0] if found else Reply([], [])
        self._names |= reply.names
        return reply

    def _complete(self, prompt: Prompt, form: Json) -> Reply:
        """Only its logprobs are kept. Answers are judged in `generate`'s replies."""
        return replace(self._read(self._one_token.ask("/completions", {"prompt": prompt} | form)), answer=None)

    def _try(self, prompt: Prompt, form: Json) -> Reply | None:
        """None if it refuses that form, or makes more or fewer tokens of a prompt that is given as ids."""
        try:
            reply = self._complete(prompt, form)
        except Refused as error:
            if not error.is_of_the_form:
                raise
            self._refusal = error
            return None
        is_changed = isinstance(prompt, list) and reply.prompt_length not in (None, len(prompt))
        return None if is_changed else reply

    def _whole_prompt(self, prompt: Prompt) -> Reply | None:
        for form in self._prompt_forms:
            reply = self._try(prompt, form)
            if reply and reply.holds_prompt and len(reply.tokens) > 1:
                self._prompt_forms = [form]
                reply.given = reply.given or len(reply.tokens) - 1
                return reply
        return None

    def _from_completions(self, form: Json, prompt: Prompt) -> Reply | None:
        reply = self._try(prompt, form)
        if reply and not reply.tokens:
            return self._try(prompt, form | WHOLE_CHARACTER)
        return reply

    def _from_ollama(self, prompt: Prompt) -> Reply | None:
        answer = generate(self.client, prompt) if isinstance(prompt, str) else None
        return self._read(answer) if answer else None

    def _next_token(self, way: Way, prompt: Prompt) -> Known:
        """Empty if that way of asking gives no logprobs."""
        reply = way(prompt)
        return reply.logprobs[0] if reply and reply.tokens else {}

    def _after_each(self, prefixes: Sequence[Prompt]) -> list[Known] | None:
        """None if no way of asking works. The longest is tried first, so a text that is too long fails at once."""
        ways: list[Way] = [partial(self._from_completions, form) for form in _token_forms(prefixes[-1])]
        for way in [*ways, self._from_ollama]:
            if last := self._next_token(way, prefixes[-1]):
                rest = progress(prefixes[:-1], "Asking at each prefix", unit="token", mininterval=1)
                return [*(self._next_token(way, prefix) for prefix in rest), last]
        return None

    def score(self, prompt: Prompt, start: int = 1) -> Reply | None:
        if reply := self._whole_prompt(prompt):
            return reply
        if isinstance(prompt, str):
            return None
        logprobs = self._after_each([prompt[:length] for length in range(start, len(prompt) + 1)])
        if logprobs is None:
            return None
        self._prompt_forms = []
        self.notes = [f"{self.name} does not score a prompt, so it was asked for one token after each prefix."]
        return Reply([UNKNOWN] * (len(prompt) + 1), [{} for _ in range(start)] + logprobs, len(prompt), self._names)

    def after_each(self, prefixes: list[str]) -> Reply:
        self._refusal = None
        logprobs = self._after_each(prefixes)
        if logprobs is None:
            raise self._refusal or LabError(f"{self.name} returns no logprobs, however they are asked for.")
        return Reply([UNKNOWN] * (len(prefixes) + 1), [{}, *logprobs], len(prefixes), self._names)

    def _ask_to_generate(self, prompt: Prompt | Chat, tokens: int, fields: Json) -> Iterator[Json]:
        """Its answers to each way of asking that it takes, the best way first."""
        endpoint, name = ("/chat/completions", "messages") if is_chat(prompt) else ("/completions", "prompt")
        request = {name: prompt, "max_tokens": tokens, "temperature": 0} | fields
        best, plain = _token_forms(prompt)
        for form in (best | _NO_PENALTY, plain | _NO_PENALTY, plain):
            with suppress(Refused):
                answer = self.client.api(endpoint, request | form)
                if gave(answer):  # which cannot turn its penalty off here
                    break
                yield answer
        if isinstance(prompt, str) and (answer := generate(self.client, prompt, tokens)):
            yield answer

    def generate(self, prompt: Prompt | Chat, tokens: int, fields: Json = None) -> Reply | None:
        """A greedy reply with its logprobs. None if it gives none, or changes a prompt that is given as ids."""
        for answer in self._ask_to_generate(prompt, tokens, fields or {}):
            reply = self._read(answer)
            is_changed = isinstance(prompt[0], int) and reply.prompt_length not in (None, len(prompt))
            if reply.tokens and not reply.holds_prompt and not is_changed:
                return reply
        return None
