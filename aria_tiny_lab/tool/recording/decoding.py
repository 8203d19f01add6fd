"""Check the inputs of `record`, and run a transformers model a step at a time: a prefill, and then single tokens."""

import inspect
from collections.abc import Iterator, Mapping

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.models.checkpoint import Model

Tokens = Tensor | ArrayLike
_CACHES = ("cache", "past_key_values", "cache_params", "state")


def _as_tensor(values: Tokens, name: str, device: torch.device) -> Tensor:
    try:
        return torch.as_tensor(values, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LabError(f"{name} must be a [batch, tokens] tensor: {one_line(error)}") from error


def _token_ids(tokens: Tokens, name: str, embedding: Tensor) -> Tensor:
    ids = _as_tensor(tokens, name, embedding.device)
    if ids.dim() != 2 or not ids.numel() or ids.is_floating_point():
        raise LabError(f"{name} must be integers of shape [batch, tokens], not {ids.dtype} {list(ids.shape)}.")
    if ids.min() < 0 or ids.max() >= len(embedding):
        raise LabError(f"{name} must lie from 0 to {len(embedding) - 1}, the model's vocabulary.")
    return ids.long()


def _mask(attention_mask: Tokens | None, ids: Tensor) -> Tensor:
    if attention_mask is None:
        return torch.ones_like(ids)
    mask = _as_tensor(attention_mask, "attention_mask", ids.device)
    if mask.shape != ids.shape or not mask.any(1).all():
        raise LabError(f"attention_mask must have the shape of input_ids, {list(ids.shape)}, and a 1 in every row.")
    return mask.bool().long()


def _cache_argument(model: Model, output: Mapping[str, object]) -> dict[str, object]:
    returned = [name for name in output if name in _CACHES]
    if not returned:
        raise LabError(f"{type(model).__name__} returns no cache, so decode_steps must be 0.")
    accepted = [name for name in _CACHES if name in inspect.signature(type(model).forward).parameters]
    return {(accepted or returned)[0]: output[returned[0]]}


def is_transformers(model: object) -> bool:
    """It may be wrapped, as by peft. A port may borrow its config, so that does not tell the two apart."""
    return hasattr(model, "get_input_embeddings") and hasattr(model, "can_generate")


def _embedding(model: Model) -> Tensor:
    """A port's is not known yet. Its longest matrix stands in, since no token id can lie beyond that."""
    if is_transformers(model):
        return model.get_input_embeddings().weight
    tensors = [*model.parameters(), *model.buffers()] if isinstance(model, nn.Module) else []
    matrices = [tensor for tensor in tensors if tensor.dim() == 2]
    if not matrices:
        raise LabError(f"record takes an nn.Module with weights, from token ids to logits, not {type(model).__name__}.")
    return max(matrices, key=len)


class Inputs:
    """Checks the arguments of `record`."""

    def __init__(
        self,
        model: Model,
        input_ids: Tokens,
        attention_mask: Tokens | None = None,
        decode_steps: int = 0,
        decode_tokens: Tokens | None = None,
    ) -> None:
        self.model = model
        if not isinstance(decode_steps, int) or decode_steps < 0:
            raise LabError(f"decode_steps must be a whole number, 0 or more, not {decode_steps!r}.")
        self.embedding = _embedding(model)
        self.ids = _token_ids(input_ids, "input_ids", self.embedding)
        self.mask = _mask(attention_mask, self.ids)
        self.decode_steps = decode_steps
        self.given: Tensor | None = None
        if decode_tokens is not None:
            self._feed(_token_ids(decode_tokens, "decode_tokens", self.embedding))

    def _feed(self, tokens: Tensor) -> None:
        batch, steps = tokens.shape
        if batch != len(self.ids):
            raise LabError(f"decode_tokens needs a row for each of the {len(self.ids)} in input_ids, and has {batch}.")
        if self.decode_steps not in (0, steps):
            raise LabError(f"decode_steps is {self.decode_steps}, and decode_tokens holds {steps}. Give only one.")
        self.given, self.decode_steps = tokens, steps


class Decoding(Inputs):
    """Runs a transformers model. `ids` and `mask` grow as the steps are taken."""

    def _forward(self, new: Tensor, mask: Tensor, **cache: object) -> Mapping[str, Tensor]:
        mask_or_none = None if mask.all() else mask
        use_cache = self.decode_steps > 0
        output = self.model(input_ids=new, attention_mask=mask_or_none, use_cache=use_cache, return_dict=True, **cache)
        if output.get("logits") is None:
            raise LabError(f"{type(self.model).__name__} returns no logits. Load it with AutoModelForCausalLM.")
        return output

    def steps(self) -> Iterator[Tensor]:
        """Each step's logits, [batch, tokens of the step, vocabulary]."""
        attends = hasattr(self.model.config.get_text_config(), "num_attention_heads")
        output = self._forward(self.ids, self.mask)
        yield output["logits"]
        for step in range(self.decode_steps):
            if self.given is None:
                new = output["logits"][:, -1:, : len(self.embedding)].argmax(-1)
            else:
                new = self.given[:, step : step + 1]
            self.ids = torch.cat([self.ids, new], 1)
            self.mask = nn.functional.pad(self.mask, (0, 1), value=1)
            mask = self.mask if attends else self.mask[:, -1:]  # a recurrent state has dealt with the padding already
            output = self._forward(new, mask, **_cache_argument(self.model, output))
            yield output["logits"]
