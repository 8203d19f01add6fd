"""A chapter in a learner's hands: a live kernel, and changes to every parameter that its visible cells show."""

import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from run_chapters import on_sockets_in

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
LIGHT = (1, 7, 9, 10, 15)  # under half a minute each, with no vLLM

# For each chapter, rounds of changes. A round makes its replacements together, and runs every cell.
CHANGES = {
    1: [{"8, 16, 4": "8, 16, 3"}, {"8, 16, 4": "512, 2048, 1", "seed(0)": "seed(5)"}, {"8, 16, 4": "1, 2, 8"}],
    2: [
        {"[1, 2, 4, 8]), 10": "[2]), 1", "tp, reply = 4": "tp, reply = 1", '"max_tokens": 30': '"max_tokens": 3'},
        {"[1, 2, 4, 8]), 10": "[1]), 2", "tp, reply = 4": "tp, reply = 2", '"max_tokens": 30': '"max_tokens": 9999'},
    ],
    3: [
        {"(1, 4), 10": "(2,), 3", "0, 0, [1, 2, 3, 4, 6]": "7, 3, [2, 5, 8]", "64, 6": "8, 8", "[0])": "[1])"},
        {"(1, 4), 10": "(1, 2), 1", "capital of France?": "largest planet?", "randn(1000": "randn(1", "(4, len": "(1, len"},
    ],
    4: [{"[2, 4]  #": "[1]  #", "= 4, None": "= 2, None", "atol=1e-3": "atol=100"}, {"[2, 4]  #": "[8]  #", "length=5": "length=2"}],
    5: [{"[1, 2, 3], [2, 4], 8": "[2], [8], 2", "PASSAGES[0], PROMPTS[0]": "PASSAGES[1], PROMPTS[1]"}],
    6: [
        {
            "interpreted_or_emulated()": '"native"',
            "kernel, published=True)]": "kernel, published=False)]",
            "rows=8, length=12": "rows=2, length=3",
            '    "merged remedy: both native": (native, native),\n': '    "two casts": ("transformers", "transformers"),\n',
        }
    ],
    7: [
        {"[1.0, 1.0078125": "[256, 0, 1e-45, 1e300, float('nan')", "[0.1, 1, 2, 20, 256]": "[0, -256]"},
        {"(0.5 + torch.rand(width))": "torch.ones(width)", "[torch.bfloat16, torch.float16, ": "[torch.float64, "},
        {"64, 1024": "1, 3", "seed(0)\nx": "seed(1)\nx"},
    ],
    8: [{"500, 0.016": "20, 0.5", "512, 1e-5": "7, 0.1", "32000, 4096": "100, 64", "rows=8, length=12": "rows=2, length=4"}],
    9: [
        {"range(60)": "range(1)", "range(160)": "range(3)", "range(10)": "range(7)", "randn(256, 1024)": "randn(1, 8)"},
        {"range(60)": "range(5, 25)", "range(160)": "range(400)", "32, 1024": "2, 100"},
    ],
    10: [{"width=1024": "width=100", "lane = 5": "lane = 63"}, {"F.rms_norm(x, x.shape[-1:], weight, eps)": "x * weight"}],
    11: [
        {
            "= 5, 2": "= 1, 1",
            "3.00, 2.99, 2.5, 2.4, 2.3, 2.2, 2.1": "1.0, 2.99, 2.5, 2.4, 2.3, 2.2",
            '"plain": "truncate", "fused": "truncate"': '"plain": "native", "fused": "transformers"',
        }
    ],
    12: [{"range(10, 13), 2": "range(1), 1", "mlp_times(2)": "mlp_times(1)", "mlp_times(1.25)": "mlp_times(0)"}],
    13: [
        {
            'get_kernel("truncate")': 'get_kernel("native")',
            "rows=1, length=32": "rows=2, length=3",
            "decode_steps=4": "decode_steps=0",
            '"tiny-aria"), 4': '"tiny-aria"), 1',
            "[:24]": "[:5]",
            "torch.float8_e4m3fn, 0.03": "torch.bfloat16, 0.5",
            "[*SUBJECTS, *HELD_OUT], seed=0": '["olmo2"], seed=3',
        }
    ],
    14: [{"checked = 2": "checked = 1", '"new": 2': '"new": 1', '"logprobs": 5': '"logprobs": 1', "S[0]": "S[2]"}],
    15: [
        {"Mystery(146)": "Mystery(109)", "(9, 25, 31, 84)": "(14, 36, 109)", "Mystery(1)": "Mystery(47)", "100, 110": "2"},
        {"Mystery(146)": "Mystery(33)", '"inconclusive", place=None': '"Logic bug", place="mlp"', "100, 110": "0"},
    ],
    16: [{"sample, [1, 2, 4]": '["aria", "phimoe"], [1, 2]'}, {"sample, [1, 2, 4]": '["olmoe"], [4]'}],
    17: [
        {"Why does bread rise?": "Hi", "0.6, 200_000": "0.01, 3", "capital of France": "largest planet"},
        {"0.6, 200_000": "0.9, 200_000"},
    ],
    18: [{"step_tokens=24": "step_tokens=13", "blocks=6": "blocks=9", "text[20:21]": "text[20:22]", "(2, 8, 64, 1024)": "(1,)"}],
    19: [{'spoilt = "model.layers.10.mlp.up': 'spoilt = "model.layers.0.self_attn.v', "[forget]": "[]", '"TF32": 10': '"TF32": 1'}],
    20: [{"(1, 16, 32, 100)": "(7,)", '"acc = acc")': '"acc = 0 * acc")', "48, 8, range(6, 38)": "20, 32, range(3)"}],
    21: [{'"cohere2", "0.24.0", "0.34.0"': '"cohere2", "0.30.0", "0.33.0"', '["0.24.0", "0.34.0"]': '["0.24.0"]'}],
    22: [{"count=3, seed=0": "count=4, seed=5", "count=4, seed=0": "count=6, seed=1"}],
    23: [{"0.8, 32": "1.0, 8", "20, 0.04": "5, 0.5"}],
}  # fmt: skip


def read(number):
    return nbformat.read(NOTEBOOKS[number - 1], 4)


def markdown(path):
    if path.suffix == ".md":
        return path.read_text()
    cells = read(NOTEBOOKS.index(path) + 1).cells
    return "\n\n".join(cell.source for cell in cells if cell.cell_type == "markdown")


def is_folded(cell):
    return "hide-input" in cell.metadata.get("tags", ())


def code_cells(notebook):
    """All but the first, which only installs the package."""
    return [cell for cell in notebook.cells if cell.cell_type == "code"][1:]


def solutions(notebook):
    """The code that the chapter prints behind its exercises."""
    pattern = r"(?s)<summary>(?:Solution|Let the tool solve it)<.*?```python\n(.*?)```"
    return [code for cell in notebook.cells for code in re.findall(pattern, cell.source)]


def changed_sources(number, changes):
    cells = code_cells(read(number))
    for old, new in changes.items():
        visible = [cell for cell in cells if not is_folded(cell) and old in cell.source]
        assert visible, f"Chapter {number} shows no {old!r}"
        visible[0].source = visible[0].source.replace(old, new, 1)
    return [cell.source for cell in cells]


def _text(output):
    data = output.get("data", {})
    traceback = "".join(output.get("traceback", ()))
    return output.get("text") or data.get("text/markdown") or data.get("text/plain") or traceback


@contextmanager
def kernel(strict):
    """Yields a function that runs code. It returns whether that ran to its end, and the text that it showed."""
    stops = []
    client = NotebookClient(
        nbformat.v4.new_notebook(),
        kernel_name="python3",
        allow_errors=True,
        startup_timeout=300,
        on_cell_executed=lambda execute_reply, **_: stops.append(execute_reply["content"]["status"] != "ok"),
    )

    def run(source):
        client.nb.cells.append(cell := nbformat.v4.new_code_cell(source))
        client.execute_cell(cell, len(client.nb.cells) - 1)
        return not stops[-1], "\n".join(map(_text, cell.outputs))

    settings = {"ARIA_LAB_STRICT": str(int(strict)), "JUPYTER_PREFER_ENV_PATH": "1"}
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        client.update_config(on_sockets_in(folder))
        with client.setup_kernel(env=os.environ | settings):
            yield run


def play(number):
    """Every round of a chapter's changes in one live kernel. Returns what each round showed."""
    shown = []
    with kernel(strict=False) as run:
        for changes in CHANGES[number]:
            texts = []
            for source in changed_sources(number, changes):
                ended, text = run(source)
                assert ended, f"Chapter {number} with {changes}: {text}"
                texts.append(text)
            shown.append("\n".join(texts))
    return shown
