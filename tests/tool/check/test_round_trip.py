"""The tokenizer is tried on text."""

import pytest
import support
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import BertTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from aria_tiny_lab.core.models.checkpoint import resolve
from aria_tiny_lab.incidents.aria.model import DONOR
from aria_tiny_lab.tool.check.tokenizer import PROSE, tokenizer_fault


def byte_level(normaliser=None, prefix_space=False):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space), decoders.ByteLevel()
    core.normalizer = normaliser
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator([PROSE], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=core)


def uncased_word_pieces():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", ".", *PROSE.lower().replace(",", "").split()]
    return BertTokenizer(vocab={word: number for number, word in enumerate(dict.fromkeys(words))})


@pytest.mark.parametrize(
    "make",
    [
        byte_level,
        lambda: byte_level(prefix_space=True),
        lambda: byte_level(normalizers.Sequence([normalizers.NFKD(), normalizers.Lowercase()])),
        uncased_word_pieces,
        support.word_tokenizer,
    ],
)
def test_a_tokenizer_that_changes_text_on_purpose_or_not_at_all_passes(make, tmp_path):
    make().save_pretrained(tmp_path)
    assert tokenizer_fault(resolve(tmp_path).tokenizer, tmp_path) is None


def test_a_published_tokenizer_passes():
    donor = resolve(DONOR)
    assert tokenizer_fault(donor.tokenizer, donor.folder) is None


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_class_that_drops_every_space_is_a_logic_bug_at_the_prompt(tmp_path, is_saved_again):
    """Some releases of transformers choose this class whenever tokenizer_config.json names it."""
    byte_level().save_pretrained(tmp_path)
    wrong = LlamaTokenizer.from_pretrained(tmp_path)
    if is_saved_again:  # and then the file has the fault too
        wrong.save_pretrained(tmp_path)
    fault = tokenizer_fault(wrong, tmp_path)
    assert (fault.is_fault, fault.place) == (True, "prompt") and "comes back as 'Theferry" in fault.sentence


def test_a_loss_that_the_file_does_not_have_is_a_fault_even_if_prose_survives(tmp_path):
    tokenizer = byte_level()
    tokenizer.save_pretrained(tmp_path)
    without_indents = pre_tokenizers.Split("    ", "removed")
    backend = tokenizer.backend_tokenizer
    backend.pre_tokenizer = pre_tokenizers.Sequence([without_indents, backend.pre_tokenizer])
    assert "return" in tokenizer_fault(tokenizer, tmp_path).sentence
