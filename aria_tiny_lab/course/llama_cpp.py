"""A second real engine to compare with: a llama checkpoint written as GGUF, and llama.cpp's server on loopback."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gguf
import httpx
import numpy as np
import torch
from safetensors.torch import load_file

from aria_tiny_lab.core.cache import cached
from aria_tiny_lab.core.errors import LabError, one_line
from aria_tiny_lab.core.models.checkpoint import Checkpoint, resolve
from aria_tiny_lab.core.models.hub import DONOR, weight_files
from aria_tiny_lab.vllm_engine.serving import LOOPBACK, free_port

KINDS = ("F16", "Q8_0", "Q4_0")
_START_SECONDS, _STOP_SECONDS, _POLL_SECONDS = 120, 10, 0.05
_CONTEXT = 1024
_PR_SET_PDEATHSIG = 1
_MOST_THREADS = 4  # the model is small, and idle threads spin

QUESTION = "Why does bread rise?"
ADDS_BOS = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")  # as Gemma's and Llama 3's tokenizers do
_NEW_TOKENS = 32
_TIMEOUT = 120  # seconds


def find_server() -> str | None:
    """On the PATH, or where .ci/run installs it."""
    return shutil.which("llama-server") or shutil.which("llama-server", path=Path(sys.prefix, "llama.cpp", "bin"))


def _add_sizes(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer = checkpoint.tokenizer
    ids = range(checkpoint.config.vocab_size)
    special = tokenizer.added_tokens_decoder.keys()
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _with_pairs_adjacent(weight: np.ndarray, head_size: int) -> np.ndarray:
    """RoPE pairs channel i with i + half a head in transformers, and with its neighbour in llama.cpp."""
    halves = weight.reshape(-1, 2, head_size // 2, weight.shape[-1])
    return halves.swapaxes(1, 2).reshape(weight.shape)


def _add_weights(writer: gguf.GGUFWriter, checkpoint: Checkpoint, kind: gguf.GGMLQuantizationType) -> None:
    config = checkpoint.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for file in weight_files(checkpoint.folder):
        for name, tensor in load_file(file).items():
            weight = tensor.float().numpy()
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = _with_pairs_adjacent(weight, config.head_dim)
            stored_as = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
            new_name = names.get_name(name, try_suffixes=[".weight"])
            assert new_name, f"GGUF has no name for {name}"
            writer.add_tensor(new_name, gguf.quantize(weight, stored_as), raw_dtype=stored_as)


def smollm2_gguf(kind: str = "F16") -> Path:
    """SmolLM2-135M-Instruct with every matrix, the embedding too, stored as that kind. It is built once."""
    if kind not in KINDS:
        raise LabError(f"Unknown kind of GGUF {kind!r}. Use one of {', '.join(KINDS)}.")

    def build(folder: Path) -> None:
        checkpoint = resolve(DONOR)
        writer = gguf.GGUFWriter(folder / f"{kind}.gguf", "llama")
        _add_sizes(writer, checkpoint)
        _add_tokenizer(writer, checkpoint)
        _add_weights(writer, checkpoint, gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return cached(f"smollm2-gguf-{kind}-v1", build) / f"{kind}.gguf"


def _is_healthy(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", timeout=1, trust_env=False).is_success
    return False


def _die_with_the_caller() -> None:
    """Even one that is killed, as a notebook's kernel may be."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


@contextmanager
def llama_server(model: Path, *arguments: str) -> Iterator[str]:
    """The address of `llama-server` with those further arguments, on the CPU, while the block lasts."""
    program = find_server()
    if not program:
        raise LabError("llama-server is not on the PATH. Install llama.cpp, which conda-forge has.")
    port = free_port(0)
    threads = min(torch.get_num_threads(), _MOST_THREADS)
    url = f"http://{LOOPBACK}:{port}"
    command = [program, "--model", str(model), "--device", "none", "--threads", str(threads)]
    command += ["--parallel", "1", "--ctx-size", str(_CONTEXT), "--cache-ram", "0"]
    command += [*arguments, "--host", LOOPBACK, "--port", str(port)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, preexec_fn=_die_with_the_caller
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise LabError(f"llama-server did not start. Its log ends: {one_line(log.read()[-300:])}")
                time.sleep(_POLL_SECONDS)
            yield url
        finally:
            process.terminate()  # killed outright, its OpenMP library leaves a file in shared memory
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


def _ask(server: httpx.Client, prompt: str | list[int]) -> dict[str, Any]:
    ids = prompt
    if isinstance(prompt, str):
        ids = server.post("/tokenize", json={"content": prompt, "add_special": True}).json()["tokens"]
    request = {"prompt": prompt, "n_predict": _NEW_TOKENS, "temperature": 0, "n_probs": 1, "cache_prompt": False}
    reply = server.post("/completion", json=request).raise_for_status().json()
    chosen = reply["completion_probabilities"]
    return {
        "prompt": ids,
        "prompt_tokens": reply["tokens_evaluated"],
        "text": reply["content"],
        "tokens": [each["id"] for each in chosen],
        "logprobs": [each["logprob"] for each in chosen],
    }


def ask_three_ways(question: str = QUESTION) -> dict[str, dict[str, Any]]:
    """Each greedy reply, with the prompt's tokens as the server made them."""
    tokenizer = resolve(DONOR).tokenizer
    chat = [{"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompts = {
        "the chat, as token ids": tokenizer.encode(text, add_special_tokens=False),
        "the chat, as text": text,
        "the bare question": question,
    }
    with (
        llama_server(smollm2_gguf(), *ADDS_BOS) as url,
        httpx.Client(base_url=url, timeout=_TIMEOUT, trust_env=False) as server,
    ):
        return {way: _ask(server, prompt) for way, prompt in prompts.items()}
