"""Where a transformers module has its tokens. An engine says which token each row is; here only shapes can tell."""

from torch import Size, Tensor

FLAT = 0  # [batch * tokens, ...]
_AXES = (1, 2, FLAT)  # [batch, tokens, ...] is the usual one, and then [batch, heads, tokens, ...]


def _fits(shape: Size, axis: int, batch: int, tokens: int) -> bool:
    if len(shape) <= axis + 1:
        return False
    if axis == FLAT:
        return shape[0] == batch * tokens
    return shape[0] in (1, batch) and shape[axis] == tokens


def token_axis(shapes: list[Size], batch: int, step_lengths: list[int]) -> int | None:
    """The axis that has each step's number of tokens while the others stay the same, if there is one."""
    for axis in _AXES:
        other_axes = {(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}
        steps = zip(shapes, step_lengths, strict=True)
        if len(other_axes) == 1 and all(_fits(shape, axis, batch, tokens) for shape, tokens in steps):
            return axis
    return None


def tokens_second(tensor: Tensor, axis: int, batch: int) -> Tensor:
    """[batch, tokens, ...]"""
    return tensor.unflatten(0, (batch, -1)) if axis == FLAT else tensor.movedim(axis, 1)


def by_token(tensor: Tensor, batch: int, tokens: int) -> Tensor | None:
    """[batch, tokens, width], or None for a tensor that has no row for each token."""
    axis = token_axis([tensor.shape], batch, [tokens])
    return None if axis is None else tokens_second(tensor, axis, batch).flatten(2)
