"""Text as a model's tokens, and random tokens for a model that has no tokenizer."""

import torch

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint
from aria_tiny_lab.core.models.texts import PASSAGES as PASSAGES, PROMPTS as PROMPTS

MAX_TOKENS = 4096  # scoring keeps a float32 for every position and vocabulary entry


def random_tokens(vocab_size: int, rows: int, length: int, seed: int = 0) -> torch.Tensor:
    """Seeded tokens that avoid both ends of the vocabulary, where special tokens live."""
    margin = vocab_size // 10
    return torch.randint(margin, vocab_size - margin, (rows, length), generator=torch.Generator().manual_seed(seed))


def token_limit(checkpoint: Checkpoint) -> int:
    return min(getattr(checkpoint.text_config, "max_position_embeddings", MAX_TOKENS), MAX_TOKENS)


def encode(checkpoint: Checkpoint, text: str, what: str, at_least: int = 1, spare: int = 1) -> list[int]:
    """Tokens for `text`, leaving `spare` positions for the model's answer."""
    if not text.strip():
        raise LabError(f"The {what} is empty.")
    if checkpoint.tokenizer is None:
        raise LabError(
            f"{checkpoint.name} has no tokenizer, so it cannot read a {what}. Leave it out for random tokens."
        )
    ids = checkpoint.tokenizer(text, verbose=False)["input_ids"]
    limit = token_limit(checkpoint) - spare
    if len(ids) < at_least:
        raise LabError(f"The {what} is too short: it has {len(ids)} token, and scoring needs {at_least}.")
    if len(ids) > limit:
        raise LabError(f"The {what} is too long: it has {len(ids)} tokens, and the limit is {limit}. Shorten it.")
    if max(ids) >= checkpoint.text_config.vocab_size:
        raise LabError(f"The tokenizer of {checkpoint.name} gives token {max(ids)}, which the model does not have.")
    return ids


def own_or_random(checkpoint: Checkpoint, texts: list[str], length: int, seed: int = 0) -> list[list[int]]:
    """Our own texts as tokens, or as many rows of `length` random tokens for a model with no real tokenizer."""
    if checkpoint.tiny_seed is not None or checkpoint.tokenizer is None:
        return random_tokens(checkpoint.text_config.vocab_size, len(texts), length, seed).tolist()
    return [encode(checkpoint, text, "built-in text") for text in texts]


def decode(checkpoint: Checkpoint, ids: list[int]) -> str:
    return " ".join(map(str, ids)) if checkpoint.tokenizer is None else checkpoint.tokenizer.decode(ids)
