"""The checkpoints and TP sizes that the environment adds to the notebooks, beside the stand-ins that always run."""

import os

from aria_tiny_lab.errors import LabError
from aria_tiny_lab.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.models.tiny_mixtral import REAL


def further_aria() -> Checkpoint:
    if (name := os.environ.get("ARIA_LAB_ARIA", "")) in ("", "tiny-aria"):
        raise LabError("Set ARIA_LAB_ARIA to a hub id or a folder, such as rhymes-ai/Aria, to add it.")
    return resolve(name)


def further_mixtral() -> Checkpoint:
    if name := os.environ.get("ARIA_LAB_MIXTRAL"):
        return resolve(name)
    try:
        return resolve(REAL)
    except LabError as error:
        raise LabError(f"The hub did not serve {REAL}. Set ARIA_LAB_MIXTRAL to a copy of it.") from error


def chosen_sizes() -> list[int]:
    """Empty when ARIA_LAB_TP is not set."""
    words = os.environ.get("ARIA_LAB_TP", "").replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise LabError(f"ARIA_LAB_TP must be whole numbers, such as '1 2 4', not {' '.join(words)!r}.")
    return list(map(int, words))
