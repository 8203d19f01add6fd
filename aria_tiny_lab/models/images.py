"""A picture for a vision-language model, and what transformers' processor makes of it."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from aria_tiny_lab.errors import LabError, one_line
from aria_tiny_lab.models.checkpoint import Checkpoint, Config
from aria_tiny_lab.models.quiet import quiet_transformers
from aria_tiny_lab.models.tiny_processor import placeholder_for

_SIZE = (168, 112)  # not square, so that swapped axes show
_GRAIN = 48  # of 255: noise makes every patch differ from the others
_QUESTION = "What is in this picture?"


def sees_images(config: Config) -> bool:
    return getattr(config, "vision_config", None) is not None


def picture() -> Image.Image:
    """A house under the sun."""
    image = Image.new("RGB", _SIZE, (110, 160, 200))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 84, 168, 112), (50, 130, 60))
    draw.rectangle((30, 52, 86, 92), (190, 170, 140))
    draw.polygon([(24, 52), (58, 24), (92, 52)], (160, 40, 30))
    draw.ellipse((122, 10, 152, 40), (205, 190, 40))
    grain = np.random.default_rng(0).integers(_GRAIN, size=(*_SIZE[::-1], 3), dtype=np.uint8)
    return Image.fromarray(np.asarray(image) + grain)


@dataclass(frozen=True)
class ImagePrompt:
    text: str
    image: Image.Image
    inputs: dict[str, Tensor]  # the arguments of the model in transformers


@quiet_transformers()
def image_prompt(checkpoint: Checkpoint) -> ImagePrompt:
    from transformers import AutoProcessor

    try:
        processor, image = AutoProcessor.from_pretrained(checkpoint.folder, trust_remote_code=False), picture()
        if processor.chat_template:
            chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]
            text = processor.apply_chat_template(chat, add_generation_prompt=True)
        else:
            text = placeholder_for(checkpoint.config, processor) + _QUESTION
        inputs = processor(text=[text], images=[image], return_tensors="pt")
        if "image_grid_thw" in inputs and "mm_token_type_ids" not in inputs:  # positions in a grid need them
            inputs = processor(text=[text], images=[image], return_tensors="pt", return_mm_token_type_ids=True)
    except Exception as error:  # each architecture's processor fails in its own way
        raise LabError(f"transformers has no working image processor for it ({one_line(error, 200)})") from error
    return ImagePrompt(text, image, {name: value for name, value in inputs.items() if isinstance(value, Tensor)})
