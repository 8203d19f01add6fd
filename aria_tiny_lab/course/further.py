"""The checkpoints and TP sizes that the environment adds to the notebooks, beside the stand-ins that always run."""

import os
from collections.abc import Sequence

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.incidents.rms_norm.model import REAL


def further_aria() -> Checkpoint:
    if (name := os.environ.get("ARIA_LAB_ARIA", "")) in ("", "tiny-aria"):
        raise LabError("To add it, set ARIA_LAB_ARIA to a folder, or to a name on Hugging Face such as rhymes-ai/Aria.")
    return resolve(name)


def further_mixtral() -> Checkpoint:
    if name := os.environ.get("ARIA_LAB_MIXTRAL"):
        return resolve(name)
    try:
        return resolve(REAL)
    except LabError as error:
        raise LabError(f"The hub did not serve {REAL}. Set ARIA_LAB_MIXTRAL to a copy of it.") from error


def chosen_sizes(among: Sequence[int] = ()) -> list[int]:
    """Those that ARIA_LAB_TP names. With `among`, those of them that it names, or all of them if it names none."""
    words = os.environ.get("ARIA_LAB_TP", "").replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise LabError(f"ARIA_LAB_TP must be whole numbers, such as '1 2 4', not {' '.join(words)!r}.")
    chosen = list(map(int, words))
    if not among:
        return chosen
    return [tp for tp in among if tp in chosen] or list(among)
