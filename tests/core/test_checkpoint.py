import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import small_model
from transformers import logging

from aria_tiny_lab import LabError
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.core.models.texts import PASSAGES
from aria_tiny_lab.incidents.aria.model import DONOR, tiny_aria


@pytest.mark.parametrize("fraction", [1 / 8, 3 / 8])
@torch.no_grad()
def test_tiny_aria_computes_what_its_donor_does(fraction):
    aria = resolve(tiny_aria(fraction))
    model, ids = aria.load(), torch.tensor([aria.tokenizer.encode(PASSAGES[0])])
    assert type(model).__name__ == "AriaForConditionalGeneration"
    assert (model(ids).logits - resolve(DONOR).load()(ids).logits).abs().max() < 1e-3


@pytest.mark.parametrize("fraction", [0, 0.3, 1])
def test_the_shared_fraction_is_in_eighths(fraction):
    with pytest.raises(LabError, match="multiple of 0.125"):
        tiny_aria(fraction)


def test_coherence_is_measured_on_enough_text():
    assert sum(len(ids) - 1 for ids in resolve("tiny-aria").tokenizer(PASSAGES)["input_ids"]) >= 500


def test_tiny_mixtral_has_the_published_size():
    assert resolve("tiny-mixtral").parameters == 246_961_152


def test_a_missing_weight_is_never_left_random(tmp_path):
    small_model().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: t.clone() for name, t in tensors.items() if name != "model.norm.weight"}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    with pytest.raises(LabError, match="missing or misshapen, such as model.norm.weight"):
        resolve(tmp_path).load()


@pytest.mark.parametrize(
    ("dtype", "beside", "message"),
    [
        (torch.float8_e4m3fn, {"quantization": {"quant_algo": "FP8"}}, "cannot dequantise the method 'modelopt'"),
        (torch.float8_e4m3fn, None, "up_proj.weight is stored as F8_E4M3"),
        (torch.int8, None, "up_proj.weight is stored as I8"),
        (torch.bfloat16, None, "nothing applies the scale model.layers.0.mlp.up_proj.weight_scale"),
    ],
)
def test_codes_are_never_taken_for_weights(tmp_path, dtype, beside, message):
    small_model().save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    name = "model.layers.0.mlp.up_proj.weight"
    tensors |= {name: (100 * tensors[name]).to(dtype), f"{name}_scale": torch.tensor(0.01)}
    save_file(tensors, tmp_path / "model.safetensors")
    if beside:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(beside))
    with pytest.raises(LabError, match=message):
        resolve(tmp_path).load()


def test_pickled_weights_are_never_loaded(tmp_path):
    model = small_model()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(LabError, match="Pickled weights are never loaded"):
        resolve(tmp_path).load()


def test_loading_draws_no_bar_and_leaves_the_callers_settings(tmp_path, capfd):
    model, bars, verbosity = small_model(), [], logging.get_verbosity()
    model.save_pretrained(tmp_path)
    capfd.readouterr()
    before = logging.set_tqdm_hook(lambda bar, args, options: bars.append(options) or bar(*args, **options))
    try:
        resolve(tmp_path).load()
        assert not bars and capfd.readouterr() == ("", "") and logging.get_verbosity() == verbosity
        type(model).from_pretrained(tmp_path)
        assert bars
    finally:
        logging.set_tqdm_hook(before)
