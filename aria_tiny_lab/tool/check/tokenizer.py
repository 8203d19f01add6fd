"""Does text survive the checkpoint's tokenizer? The workloads cannot tell, since both sides are given the same ids.

Some tokenizers change text on purpose, for example to lower case. Such a change is excused only where it is reproduced,
by tokenizer.json when that is read on its own, or by the tokenizer's declared normaliser.
"""

import os
import unicodedata
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.tool.findings import Finding, logic_bug
from aria_tiny_lab.tool.prompt import PLACE

TOKENIZER = "tokenizer"  # the kind of finding
PROSE = "The ferry left the harbour at nine, and the gulls followed it."
TEXTS = (PROSE, "def half(x):\n    return x / 2  # 50%\n\n\tDone!", "Café, naïve, Привет, 你好, 🙂.")
_SHOWN = 40  # characters


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


def _through_the_file(file: Path, text: str) -> str:
    try:
        own = Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises no narrower type
        raise LabError(f"{file} is damaged: {one_line(error)}") from error
    own.no_truncation()
    own.no_padding()
    return str(own.decode(own.encode(text, add_special_tokens=False).ids, skip_special_tokens=False))


def _is_on_purpose(tokenizer: Any, file: Path, text: str, back: str) -> bool:
    normaliser = getattr(getattr(tokenizer, "backend_tokenizer", None), "normalizer", None)
    normalised = normaliser.normalize_str(text) if normaliser else text
    if back == normalised.strip():
        return True
    if text == PROSE and " " in normalised and " " not in back:  # words that run together are never meant
        return False
    if file.exists():
        return any(_through_the_file(file, each).strip() == back for each in (text, normalised))
    return text != PROSE or _letters(back) == _letters(text)  # SentencePiece's own rules cannot be read out


def tokenizer_fault(tokenizer: Any, folder: Path) -> Finding | None:
    """`tokenizer` is what transformers makes of the files in `folder`, and so what vLLM would serve with."""
    for text in TEXTS:
        ids = tokenizer.encode(text, add_special_tokens=False)
        back = tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()
        if back != text and not _is_on_purpose(tokenizer, folder / "tokenizer.json", text, back):
            start = max(len(os.path.commonprefix([text, back])) - _SHOWN // 4, 0)
            given, got = (each[start : start + _SHOWN] for each in (text, back))
            sentence = (
                f"text does not survive encoding and decoding: {given!r} comes back as {got!r}. transformers loads "
                f"the tokenizer as {type(tokenizer).__name__}, so check tokenizer_class in tokenizer_config.json."
            )
            return logic_bug(TOKENIZER, sentence).at(PLACE)
    return None
