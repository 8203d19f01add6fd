"""The built-in text: prompts to complete, and passages to score."""

import json

from aria_tiny_lab.core.files import DATA

_TEXTS = json.loads((DATA / "texts.json").read_bytes())
PROMPTS: list[str] = _TEXTS["prompts"]
PASSAGES: list[str] = _TEXTS["passages"]
