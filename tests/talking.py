"""Small models with a real tokenizer and a chat template, and random requests for them."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.tool.tiny.tiny import random_model

ANSWER, END, OTHER_END = "<answer>", "</s>", "<end>"
TEMPLATE = (
    "{% for tool in tools or [] %}<s>tool {{ tool.function.name }}</s>{% endfor %}"
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<answer>{% endif %}"
)
LINE = {"type": "object", "properties": {"line": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "put", "parameters": LINE}}]
CHAT = [{"role": "user", "content": "Indent the line."}]
JSON_CALL = ["<tool_call>", '\n{"name": "put", ', '"arguments": {"line": "    pass"}}\n', "</tool_call>"]
_CERTAIN = 30  # the logit of a token that a script dictates


def tokenizer(pieces=()):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, specials = pre_tokenizers.ByteLevel.alphabet(), ["<s>", END, OTHER_END, ANSWER]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(PASSAGES, trainer)
    core.add_tokens([piece for piece in pieces if piece not in specials])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=END, chat_template=TEMPLATE)


@torch.no_grad()
def write_model(folder, says=(), **defaults):
    """A random Llama. In a chat it answers with the pieces that it `says`, which must all differ, and then stops."""
    words = tokenizer(says)
    sizes = dict(hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
    ends = words.convert_tokens_to_ids([END, OTHER_END])
    config = AutoConfig.for_model("llama", vocab_size=len(words), bos_token_id=0, eos_token_id=ends[0], **sizes)
    model = random_model(config)
    model.lm_head.weight *= 3  # so that its choices are as uneven as a trained model's
    script = words.convert_tokens_to_ids([ANSWER, *says, END]) if says else []
    for token, following in zip(script, script[1:], strict=False):
        embedding = model.model.embed_tokens.weight[token].mul_(300)  # the layers then add little to it
        seen = model.model.norm(embedding)
        model.lm_head.weight[following] = _CERTAIN * seen / seen.square().sum()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends} | defaults))
    return folder


def random_request(seed):
    """Every setting that the stages know is given in some. A request has at most one stop string."""
    draw = random.Random(seed)
    text = draw.choice(PASSAGES)[: draw.randrange(5, 60)]
    prompt = draw.choice([{"prompt": text}, {"prompt": [9, 8, 7]}, {"messages": [{"role": "user", "content": text}]}])
    choices = {
        "temperature": [0, 0.3, 0.7, 1, 1.5],
        "top_p": [0.3, 0.8, 0.95],
        "top_k": [1, 3, 40],
        "min_p": [0.02, 0.3],
        "repetition_penalty": [0.8, 1.3],
        "frequency_penalty": [-0.5, 1.5],
        "presence_penalty": [-1, 2],
        "logit_bias": [{"50": 6, "60": -100}],
        "stop": ["e", ["th"], " "],
        "stop_token_ids": [list(range(100, 160))],
        "min_tokens": [3],
        "seed": [seed],
        "n": [2],
        "stream": [True],
        "include_stop_str_in_output": [True],
        "skip_special_tokens": [False],
    }
    settings = {name: draw.choice(values) for name, values in choices.items() if draw.random() < 0.3}
    if settings.get("temperature") == 0:
        settings.pop("n", None)
    return prompt | settings | {"max_tokens": draw.randrange(4, 12)}
