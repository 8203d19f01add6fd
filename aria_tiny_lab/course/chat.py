"""One question, put to a real llama.cpp in three ways."""

from typing import Any

import httpx

from aria_tiny_lab.course.llama_cpp import llama_server, smollm2_gguf
from aria_tiny_lab.models.checkpoint import resolve
from aria_tiny_lab.models.hub import DONOR

QUESTION = "Why does bread rise?"
ADDS_BOS = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")  # as Gemma's and Llama 3's tokenizers do
_NEW_TOKENS = 32
_TIMEOUT = 120  # seconds


def _ask(server: httpx.Client, prompt: str | list[int]) -> dict[str, Any]:
    ids = prompt
    if isinstance(prompt, str):
        ids = server.post("/tokenize", json={"content": prompt, "add_special": True}).json()["tokens"]
    request = {"prompt": prompt, "n_predict": _NEW_TOKENS, "temperature": 0, "n_probs": 1, "cache_prompt": False}
    reply = server.post("/completion", json=request).raise_for_status().json()
    chosen = reply["completion_probabilities"]
    return {
        "prompt": ids,
        "prompt_tokens": reply["tokens_evaluated"],
        "text": reply["content"],
        "tokens": [each["id"] for each in chosen],
        "logprobs": [each["logprob"] for each in chosen],
    }


def ask_three_ways(question: str = QUESTION) -> dict[str, dict[str, Any]]:
    """Each greedy reply, with the prompt's tokens as the server made them."""
    tokenizer = resolve(DONOR).tokenizer
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompts = {
        "the chat, as token ids": tokenizer.encode(text, add_special_tokens=False),
        "the chat, as text": text,
        "the bare question": question,
    }
    with (
        llama_server(smollm2_gguf(), *ADDS_BOS) as url,
        httpx.Client(base_url=url, timeout=_TIMEOUT, trust_env=False) as server,
    ):
        return {way: _ask(server, prompt) for way, prompt in prompts.items()}
