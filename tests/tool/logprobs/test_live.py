"""A small model against servers of each habit, which run the same model or a spoilt one."""

import copy
import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from support import WORDS, small_model, word_tokenizer

from aria_tiny_lab import LabError
from aria_tiny_lab.cli import run
from aria_tiny_lab.tool.compare import compare
from aria_tiny_lab.tool.logprobs.scored_model import ScoredModel
from aria_tiny_lab.tool.prompt import tokens_of

TEXT = " ".join(WORDS[:14])


class Engine:
    """`habit` is whose API it has: vLLM's, llama.cpp's, Ollama's, or a gateway's, which is OpenAI's alone."""

    def __init__(self, model, habit):
        self.model, self.habit, self.tokenizer = copy.deepcopy(model), habit, word_tokenizer()
        self.base = ""
        self.added = []  # tokens that a request gets in front, and /tokenize does not
        self.decoder = self.model  # what computes every token after the first
        self.rank = 0  # of the token that the sampler takes
        self.eos = model.config.eos_token_id
        self.deliver = lambda choice, body: None  # may change a choice before it is sent

    def tops(self, ids, model=None):
        with torch.no_grad():
            best = (model or self.model)(torch.tensor([ids])).logits[0].log_softmax(-1).topk(5)
        return [dict(zip(*row, strict=True)) for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)]

    def ids(self, body):
        prompt = body.get("messages") or body["prompt"]
        if isinstance(prompt[0], int):
            return prompt
        return self.added + tokens_of(self.tokenizer, prompt)

    def entry(self, token, logprob):
        text = self.spelt(token)
        if self.habit == "vLLM":
            return {"token": f"token_id:{token}", "bytes": list(text.encode()), "logprob": logprob}
        return {"token": text, "logprob": logprob} | ({"id": token} if self.habit == "llama.cpp" else {})

    def spelt(self, token):
        return f" {self.tokenizer.decode([token])}"

    def generate(self, ids, count):
        """The entries of the new tokens, their text, and why it ended."""
        entries, new = [], []
        while len(new) < count and self.eos not in new:
            top = self.tops(ids + new, self.decoder if new else self.model)[-1]
            listed = [self.entry(*each) for each in top.items()]
            new.append(list(top)[self.rank])
            entries.append(listed[self.rank] | {"top_logprobs": listed})
        text = "".join(self.spelt(token) for token in new if token not in self.tokenizer.all_special_ids + [self.eos])
        return entries, text, "stop" if self.eos in new else "length"

    def complete(self, body):
        is_by_id = "prompt" in body and not isinstance(body["prompt"], str)
        if is_by_id and self.habit in ("Ollama", "gateway"):
            return 400, {"error": "the prompt must be a string"}
        ids, choice = self.ids(body), {}
        answer = {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}
        if self.habit == "vLLM":
            choice["prompt_token_ids"] = ids
        if self.habit == "Ollama":
            answer["usage"]["prompt_tokens"] += 9 * ("prompt" in body)  # it wraps a text in the chat template
            answer["system_fingerprint"] = "fp_ollama"
        elif self.habit == "vLLM" and body.get("max_tokens", 1) == 1:
            rows = [{key: {"logprob": value} for key, value in top.items()} for top in self.tops(ids)[:-1]]
            choice["prompt_logprobs"] = [None, *rows]
        else:
            entries, text, finish = self.generate(ids, body.get("max_tokens", 1))
            choice |= {"logprobs": {"content": entries}, "message": {"content": text}, "finish_reason": finish}
            self.deliver(choice, body)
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
            entries, text, finish = self.generate(ids, body["options"]["num_predict"])
            ending = {"done": True, "done_reason": finish, "prompt_eval_count": len(ids)}
            return 200, {"response": text, "logprobs": entries} | ending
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
    with ExitStack() as servers:

        def start(habit):
            server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.engine = Engine(model, habit)
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            servers.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}", server.engine

        yield start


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


@pytest.mark.parametrize("habit", ["vLLM", "llama.cpp", "Ollama", "gateway"])
def test_a_fault_in_one_token_steps_alone_is_placed_in_decoding(folder, serve, habit):
    url, engine = serve(habit)
    engine.decoder = copy.deepcopy(engine.model)
    attention = engine.decoder.model.layers[0].self_attn
    attention.register_forward_hook(lambda module, args, output: (0 * output[0], *output[1:]))
    for reference in (folder, serve(habit)[0]):
        report = compare(reference, url, TEXT)
        assert report.verdict == "logic bug" and report.location.endswith("position 1, in decoding"), report


def take_the_second_best(engine):
    engine.rank = 1


def garble(engine):
    engine.deliver = lambda choice, body: choice.update(message={"content": "!!!!"})


def lose_the_spaces(engine):
    engine.deliver = lambda choice, body: choice.update(
        message={"content": choice["message"]["content"].replace(" ", "")}
    )


def claim_to_have_stopped(engine):
    engine.deliver = lambda choice, body: choice.update(finish_reason="stop")


def stop_at_a_word(engine):
    ids = tokens_of(engine.tokenizer, TEXT)[: 7 if engine.habit == "vLLM" else 8]
    engine.eos = int(Engine(engine.model, "vLLM").generate(ids, 4)[0][-1]["token"].removeprefix("token_id:"))


@pytest.mark.parametrize(
    ("plant", "place", "kind"),
    [
        (take_the_second_best, "sampler", "wrong token"),
        (garble, "text", "text"),
        (lose_the_spaces, "text", "text"),
        (claim_to_have_stopped, "text", "stop"),
        (stop_at_a_word, "text", "stop"),
    ],
)
@pytest.mark.parametrize("habit", ["vLLM", "gateway"])
def test_what_a_server_delivers_is_judged_against_a_model_or_a_server(folder, serve, habit, plant, place, kind):
    url, engine = serve(habit)
    plant(engine)
    for reference in (folder, serve("vLLM")[0]) if habit == "vLLM" else [folder]:
        report = compare(reference, url, TEXT)
        assert report.verdict == "logic bug" and (place, kind) in [(each.place, each.kind) for each in report.findings]


def test_a_server_must_stop_at_the_models_eos(model, serve, tmp_path):
    url, engine = serve("vLLM")
    stop_at_a_word(engine)
    model = copy.deepcopy(model)
    model.generation_config.eos_token_id = engine.eos
    model.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    assert compare(tmp_path, url, TEXT).verdict == "rounding noise"
    engine.eos = None
    report = compare(tmp_path, url, TEXT)
    assert (report.location, report.cause_kind) == ("text", "stop") and "does not stop" in report.cause


def test_two_servers_must_parse_the_same_tool_call(serve):
    def parser(line):
        def deliver(choice, body):
            if "tools" in body:
                call = {"function": {"name": "append", "arguments": json.dumps({"line": line})}}
                choice.update(message={"tool_calls": [call]}, finish_reason="tool_calls")

        return deliver

    (a, reference), (b, candidate) = serve("vLLM"), serve("vLLM")
    assert "tool calls" in compare(a, b, TEXT).coverage.not_exercised
    reference.deliver = candidate.deliver = parser("    pass")
    report = compare(a, b, TEXT)
    assert report.verdict == "rounding noise" and not report.coverage.not_exercised
    candidate.deliver = parser("pass")
    report = compare(a, b, TEXT)
    assert (report.verdict, report.location, report.cause_kind) == ("logic bug", "parser", "tool call")


def test_a_server_that_never_decodes_is_not_clean(folder, serve):
    url, engine = serve("llama.cpp")
    generate = engine.generate
    engine.generate = lambda ids, count: generate(ids, 1)
    report = compare(folder, url, TEXT)
    assert report.verdict == "inconclusive" and report.doubt.kind == "decoding not tested"


def test_a_saved_generation_is_read_back_by_a_model(folder, model, tmp_path):
    def judged(engine):
        (tmp_path / "reply").write_text(json.dumps(engine.complete({"prompt": TEXT, "max_tokens": 9})[1]))
        return compare(folder, tmp_path / "reply")

    engine = Engine(model, "vLLM")
    assert judged(engine).verdict == "rounding noise"
    engine.rank = 1  # which a temperature could have caused
    assert judged(engine).doubt.kind == "sampled"
    garble(engine)
    assert judged(engine).location == "text"


def test_a_chat_is_scored_as_its_tokens_and_not_as_json(folder, tmp_path, capsys):
    chat = [{"role": "user", "content": TEXT}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}) + "\n")
    assert run(["compare", str(folder), str(folder), "--text", str(tmp_path / "chat.jsonl"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["coverage"]["tokens"] == len(tokens_of(word_tokenizer(), chat))


def test_a_models_config_says_whether_it_has_routers(folder, tmp_path):
    small_model("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    assert ScoredModel(str(tmp_path)).has_routers and not ScoredModel(str(folder)).has_routers
