"""A small model against servers of each habit, which run the same model or a spoilt one."""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from support import WORDS, small_model, word_tokenizer

from aria_tiny_lab import LabError
from aria_tiny_lab.diagnosis.prompt import tokens_of
from aria_tiny_lab.runs.compare import compare

TEXT = " ".join(WORDS[:14])


class Engine:
    """`habit` is whose API it has: vLLM's, llama.cpp's, Ollama's, or a gateway's, which is OpenAI's alone."""

    def __init__(self, model, habit):
        self.model, self.habit, self.tokenizer = copy.deepcopy(model), habit, word_tokenizer()
        self.base = ""
        self.added = []  # tokens that a request gets in front, and /tokenize does not

    def tops(self, ids):
        with torch.no_grad():
            best = self.model(torch.tensor([ids])).logits[0].log_softmax(-1).topk(5)
        return [dict(zip(*row, strict=True)) for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)]

    def ids(self, body):
        prompt = body.get("messages") or body["prompt"]
        if isinstance(prompt[0], int):
            return prompt
        return self.added + tokens_of(self.tokenizer, prompt)

    def next_token(self, ids):
        listed = [
            {"token": self.tokenizer.decode([token]), "logprob": value}
            | ({"id": token} if self.habit == "llama.cpp" else {})
            for token, value in self.tops(ids)[-1].items()
        ]
        return [listed[0] | {"top_logprobs": listed}]

    def complete(self, body):
        is_by_id = "prompt" in body and not isinstance(body["prompt"], str)
        if is_by_id and self.habit in ("Ollama", "gateway"):
            return 400, {"error": "the prompt must be a string"}
        ids, choice = self.ids(body), {}
        answer = {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}
        if self.habit == "Ollama":
            answer["usage"]["prompt_tokens"] += 9 * ("prompt" in body)  # it wraps a text in the chat template
            answer["system_fingerprint"] = "fp_ollama"
        elif self.habit == "vLLM":
            choice["prompt_token_ids"] = ids
            rows = [{key: {"logprob": value} for key, value in top.items()} for top in self.tops(ids)[:-1]]
            choice["prompt_logprobs"] = [None, *rows]
        else:
            choice["logprobs"] = {"content": self.next_token(ids)}
        return 200, answer

    def answer(self, path, body):
        if path == f"{self.base}/v1/models":
            return 200, {"data": [{"id": "small"}]}
        if path in (f"{self.base}/v1/completions", f"{self.base}/v1/chat/completions"):
            return self.complete(body)
        if (path, self.habit) == ("/tokenize", "llama.cpp"):
            ids = tokens_of(self.tokenizer, body["content"]) if "content" in body else []
            return 200, {"tokens": [{"id": token, "piece": self.tokenizer.decode([token])} for token in ids]}
        if (path, self.habit) == ("/apply-template", "llama.cpp"):
            text = self.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, tokenize=False)
            return 200, {"prompt": text}
        if (path, self.habit) == ("/api/generate", "Ollama"):
            ids = self.ids(body)
            return 200, {"done": True, "prompt_eval_count": len(ids), "logprobs": self.next_token(ids)}
        return 404, {"error": "not found"}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        status, answer = self.server.engine.answer(self.path, body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def model():
    model = small_model()
    model.lm_head.weight.data *= 4 / model(torch.tensor([[5, 6]])).logits.std().item()  # as peaked as a trained one
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    model.save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def serve(model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def start(habit):
            server.engine = Engine(model, habit)
            return f"http://127.0.0.1:{server.server_port}", server.engine

        yield start
        server.shutdown()


def spoil(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 3 * output)


@pytest.mark.parametrize("habit", ["vLLM", "llama.cpp", "Ollama", "gateway"])
def test_every_position_is_compared_whatever_the_server_can_do(folder, serve, habit):
    url, engine = serve(habit)
    report = compare(folder, url, TEXT)
    assert report.verdict == "rounding noise" and report.coverage.comparisons >= 13, report
    spoil(engine.model)
    assert compare(url, folder, TEXT).verdict == "logic bug"


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/completions"])
def test_a_server_may_lie_under_any_path(folder, serve, path):
    url, engine = serve("vLLM")
    engine.base = "/team/a"
    assert compare(folder, f"{url}/team/a{path}", TEXT).verdict == "rounding noise"


@pytest.mark.parametrize("habit", ["vLLM", "llama.cpp"])
def test_another_chat_template_is_a_fault_though_the_logprobs_agree(folder, serve, habit):
    url, engine = serve(habit)
    engine.tokenizer.chat_template = engine.tokenizer.chat_template.replace("<bot>", "")
    report = compare(folder, url, TEXT)
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", "prompt", "chat template")
    assert "lacks '<bot>'" in report.cause and "the verdict is: rounding noise" in str(report)


@pytest.mark.parametrize("habit", ["vLLM", "llama.cpp", "Ollama", "gateway"])
def test_a_bos_that_only_real_requests_get_is_never_clean(folder, serve, habit):
    url, engine = serve(habit)
    engine.added = [engine.tokenizer.bos_token_id]
    report = compare(folder, url, f"<s> {TEXT}")
    assert report.verdict != "rounding noise" and "doubled" in str(report), report


def test_two_models_are_compared_in_the_candidates_dtype(folder):
    report = compare(folder, folder, TEXT, dtype="bfloat16")
    assert not report.verdict.is_fault and report.table["error"].median() > 1e-3, report
    assert compare(folder, folder, TEXT).table["error"].max() == 0


def test_saved_replies_are_replayed_in_a_model(folder, model, tmp_path):
    def saved(prompt):
        (tmp_path / "reply").write_text(json.dumps(engine.complete({"prompt": prompt})[1]))
        return tmp_path / "reply"

    engine = Engine(model, "vLLM")
    assert compare(folder, saved(TEXT)).verdict == "rounding noise"
    assert compare(folder, saved(f"<s> <s> {TEXT}")).cause_kind == "doubled BOS"
    with pytest.raises(LabError, match="another model"):
        (tmp_path / "other").write_text(saved([5, 6]).read_text().replace("[5, 6]", "[5, 600]"))
        compare(folder, tmp_path / "other")
    spoil(engine.model)
    assert compare(saved(TEXT), folder).verdict == "logic bug"
    engine.habit = "llama.cpp"
    with pytest.raises(LabError, match="only if they hold all their tokens"):
        compare(folder, saved(TEXT))
