"""What several test files share. Rank processes import it too."""

import copy
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file

from aria_tiny_lab.core.processes import small_sums
from aria_tiny_lab.core.processes.group import Group

ROOT = Path(__file__).parent.parent
RECENT = "0.35.0"  # the release of vLLM that the tests run beside the installed one
MARK = "ARIA_LAB_TEST_MARK"
WORDS = [f"w{number}" for number in range(195)]


def write_small_aria(folder):
    """The real Aria's proportions: 20 heads, 64 experts, top 6, 2 shared, and bfloat16 weights in several files."""
    from transformers import AriaConfig

    from aria_tiny_lab.incidents.aria.model import aria_config, vision_weights
    from aria_tiny_lab.incidents.aria.weights import text_shapes

    sizes = dict(vocab_size=512, hidden_size=160, intermediate_size=104, num_hidden_layers=2, head_dim=8)
    moe = dict(moe_num_experts=64, moe_topk=6, moe_num_shared_experts=2)
    config = aria_config(**sizes, **moe, num_attention_heads=20, num_key_value_heads=20) | {"dtype": "bfloat16"}
    generator, tensors = torch.Generator().manual_seed(0), vision_weights(config)
    for name, shape in text_shapes(AriaConfig(**copy.deepcopy(config)).text_config).items():
        tensors[name] = 0.08 * torch.randn(shape, generator=generator) + (len(shape) == 1)
    files = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensor.bfloat16() for name, tensor in tensors.items() if files[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def small_model(kind="llama", dtype=torch.float32, seed=0, **changes):
    from transformers import AutoConfig

    from aria_tiny_lab.tool.tiny.tiny import random_model

    sizes = dict(vocab_size=200, hidden_size=64, num_hidden_layers=2, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    if kind != "mamba":
        sizes |= dict(intermediate_size=96, num_attention_heads=4, num_key_value_heads=2)
    return random_model(AutoConfig.for_model(kind, **sizes | changes), seed).to(dtype)


def word_tokenizer():
    """For `small_model`: one token for each of `WORDS`. It adds no BOS by itself."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: token for token, word in enumerate(["<unk>", "<s>", "</s>", "<turn>", "<bot>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "<s> {% for message in messages %}<turn> {{ message.content }} {% endfor %}<bot>"
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=template)


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def started():
    """The live processes that this test began, however far they have moved from their parent."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(MARK) == os.environ[MARK]:
                found += [process, *process.children(recursive=True)]  # vLLM's process titles overwrite the environment
    return list(set(found))


def mapped_files():
    """What live processes have mapped, which is how another program's shared memory is told from a leak."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, AttributeError):
            found |= {Path(region.path) for region in process.memory_maps()}
    return found


def launch(*arguments):
    """`aria-lab` in a process of its own, which takes Ctrl-C even if pytest runs in the background."""
    return subprocess.Popen(
        [sys.executable, "-m", "aria_tiny_lab", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def parsed_by_vllm(rank, rendezvous, arguments):
    """A worker: the norms' kernels, as vLLM's own argument class reads them. An unknown argument raises."""
    from vllm import EngineArgs

    priority = EngineArgs(**arguments).ir_op_priority
    return {"rms_norm": priority.rms_norm, "fused_add_rms_norm": priority.fused_add_rms_norm}


def script_output(rank, rendezvous, folder):
    """A worker: what a bug report's script prints. Only the CPU's own arguments are added to its `LLM`."""
    import vllm

    from aria_tiny_lab.vllm_engine.probe import RENDEZVOUS

    os.environ[RENDEZVOUS] = str(rendezvous.folder)
    os.chdir(folder)
    vllm.LLM = partial(
        vllm.LLM, worker_cls="aria_tiny_lab.vllm_engine.cpu.worker.CpuWorker", kv_cache_memory_bytes=2**25
    )
    with open("printed", "w") as printed, redirect_stdout(printed):
        runpy.run_path("script.py", run_name="__main__")
    return Path("printed").read_text()


def plant(model, module, rows=None):
    """In a live engine: make a module's first output wrong, in steps of that many rows if given."""

    def spoil(_, args, output):
        first = output[0] if isinstance(output, tuple) else output
        if rows in (None, len(first)):
            first.mul_(torch.linspace(0.7, 1.3, first.shape[-1]))

    model.planted = model.get_submodule(module).register_forward_hook(spoil)


def unplant(model):
    model.planted.remove()


class Threads:
    def __init__(self, rank, rendezvous):
        Group(rank, rendezvous)

    def count(self):
        return torch.get_num_threads()


class Unruly:
    """Rank 1 misbehaves on request, while the others wait for it in a collective."""

    def __init__(self, rank, rendezvous):
        self.group = Group(rank, rendezvous)

    def act(self, how):
        self.group.all_reduce(torch.ones(3), "agreed")
        if self.group.rank == 1:
            if how == "raise":
                raise KeyError("no such expert")
            if how == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "echo":  # it fails inside a collective at once, as it would if a peer had gone
                torch.distributed.all_reduce(torch.ones(5, dtype=torch.uint16))
            if how == "skip":
                return None
            if how == "sleep":
                time.sleep(600)
            if isinstance(how, int):
                return self.group.all_reduce(torch.ones(how), "disputed")
        return self.group.all_reduce(torch.ones(5), "disputed").tolist()


class Summer:
    def __init__(self, rank, rendezvous):
        self.group = Group(rank, rendezvous)

    def sum(self, length, dtype):
        own = torch.arange(length).remainder(7).add(self.group.rank).to(dtype)
        return self.group.all_reduce(own, "sum").tolist()

    def sum_random(self, shape, dtype):
        """Its own tensor, and the sum."""
        own = torch.randn(shape, generator=torch.Generator().manual_seed(self.group.rank)).mul(100).to(dtype)
        return own, self.group.all_reduce(own, "sum")

    def sum_in_pairs(self):
        """The first rank of the second pair is not the first of all."""
        pair, _ = torch.distributed.new_subgroups(2)
        own = torch.tensor([[0, 10.0**self.group.rank]])[:, 1]  # with an offset and a stride, and yet contiguous
        small_sums.all_reduce(own, group=pair)
        return own.item()

    def gather(self):
        whole = self.group.gather(torch.arange(2) + 2 * self.group.rank, "gather")
        return None if whole is None else whole.tolist()


def mask_padded_patches(model):
    """The fix for Aria's vision tower in vLLM."""
    model.vision_tower.apply_encoder_attention_mask = True
