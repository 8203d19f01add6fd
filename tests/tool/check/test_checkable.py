"""What a check cannot run is refused from its config alone."""

import json

import pytest
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from aria_tiny_lab.core.errors import LabError
from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.tool.check.checkable import _pools, require_a_decoder
from aria_tiny_lab.tool.check.run import require_possible
from aria_tiny_lab.tool.check.settings import Settings
from aria_tiny_lab.tool.survey.architectures import CONFIGS
from aria_tiny_lab.tool.tiny.images import image_prompt
from aria_tiny_lab.tool.tiny.tiny import tiny_checkpoint


def written(folder, model_type, architecture=None, **fields):
    fields |= {"model_type": model_type, "architectures": architecture and [architecture]}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def refusal(folder, **engine_args):
    with pytest.raises(LabError) as caught:
        require_possible(Settings(folder, tiny=True, engine_args=engine_args))
    [line] = str(caught.value).splitlines()
    return line


@pytest.mark.parametrize(
    ("model_type", "architecture", "kind"),
    [
        ("bert", "BertForSequenceClassification", "pooling"),
        ("qwen3", "Qwen3ForSequenceClassification", "pooling"),
        ("qwen2", "Qwen2ForProcessRewardModel", "pooling"),
        ("mistral", "MistralModel", "pooling"),
        ("xlm-roberta", "XLMRobertaModel", "not run as a decoder"),
        ("modernbert", "ModernBertForMaskedLM", "not run as a decoder"),
        ("clip", "CLIPModel", "not run as a decoder"),
        ("whisper", "WhisperForConditionalGeneration", "audio"),
        ("qwen2_audio", "Qwen2AudioForConditionalGeneration", "audio"),
        ("voxtral", "VoxtralForConditionalGeneration", "audio"),
        ("granite_speech", "GraniteSpeechForConditionalGeneration", "audio"),
        ("bart", "BartForConditionalGeneration", "encoder-decoder"),
        ("t5", "T5ForConditionalGeneration", "encoder-decoder"),
        ("florence2", "Florence2ForConditionalGeneration", "encoder-decoder"),
    ],
)
def test_another_kind_of_model_is_named(tmp_path, model_type, architecture, kind):
    line = refusal(written(tmp_path, model_type, architecture))
    assert kind in line.removeprefix(str(tmp_path)) and "is not checked" in line


def test_a_decoder_that_is_served_for_its_embeddings_is_refused(tmp_path):
    written(tmp_path, "qwen3", "Qwen3ForCausalLM")
    assert "pooling model" in refusal(tmp_path, runner="pooling")
    (tmp_path / "modules.json").write_text("[]")
    assert "pooling model" in refusal(tmp_path)
    require_possible(Settings(tmp_path, tiny=True, engine_args={"runner": "generate"}))


def test_a_model_that_only_its_own_code_defines_is_refused(tmp_path):
    assert "code of its own" in refusal(written(tmp_path, "home_made", auto_map={"AutoConfig": "own.Config"}))


@pytest.mark.parametrize("drafts", [{"method": "mtp"}, {"method": "eagle3", "model": "a/b"}, {"model": "a/b"}])
def test_a_tiny_model_has_no_weights_to_draft_with(tmp_path, drafts):
    assert "Leave out --tiny" in refusal(written(tmp_path, "llama"), speculative_config=drafts)


def test_no_surveyed_model_is_refused():
    for file in CONFIGS.rglob("config.json"):
        require_a_decoder(resolve(file.parent), {})


def test_a_tiny_models_picture_is_cut_into_tiles(tmp_path):
    full = resolve(written(tmp_path, "idefics3", "Idefics3ForConditionalGeneration", scale_factor=4))
    (tmp_path / "tiny").mkdir()
    small, _ = tiny_checkpoint(full, 1, tmp_path / "tiny")
    assert image_prompt(small).inputs["pixel_values"].shape[1] > 1


def test_no_class_that_writes_text_is_taken_for_a_pooling_model(tmp_path):
    """transformers lists some of them as base models too, as it does Llama 4."""
    heads = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    also_base = [kind for kind, name in heads.items() if modeling_auto.MODEL_MAPPING_NAMES.get(kind) == name]
    assert "llama4" in also_base
    for kind in also_base:
        AutoConfig.for_model(kind, architectures=[heads[kind]]).save_pretrained(tmp_path / kind)
        assert not _pools(resolve(tmp_path / kind, weights=False), {}), kind
