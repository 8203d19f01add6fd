"""Ask a server which tokens it makes of a text or a chat."""

from contextlib import suppress
from dataclasses import replace

from aria_tiny_lab.diagnosis.prompt import Chat
from aria_tiny_lab.errors import LabError
from aria_tiny_lab.servers import ollama, replies
from aria_tiny_lab.servers.client import Client, Refused
from aria_tiny_lab.servers.documents import Json
from aria_tiny_lab.servers.one_token import OneToken
from aria_tiny_lab.servers.replies import Token, text_of
from aria_tiny_lab.servers.side import Tokenised
from aria_tiny_lab.servers.spelling import plain_spaces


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
        if isinstance(prompt, str) and ollama.gave(answer):
            answer = ollama.generate(one_token.client, prompt)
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
