import pandas as pd
import pytest

from aria_tiny_lab import LabError

page = pytest.importorskip("aria_tiny_lab.course.page")


@pytest.fixture
def shown(monkeypatch):
    outputs = []
    monkeypatch.setattr(page, "display", lambda bundle, **_: outputs.append(bundle["text/html"]))
    return outputs


def test_a_models_text_stays_text(shown):
    page.table(pd.DataFrame({"<i>": ["<script>\n"]}), "Measured.")
    page.note("<script>")
    page.choices("<script>", {"<script>": "<script>"})
    assert all("<script>" not in markup and "&lt;script&gt;" in markup for markup in shown) and "<i>" not in shown[0]


@pytest.mark.parametrize(("error", "said"), [(LabError("no GPU"), "Not run here"), (AssertionError(), "not agree")])
def test_only_an_optional_series_may_fail(shown, error, said):
    with page.optional("it"):
        raise error
    assert said in shown[0]
    with pytest.raises(type(error)), page.optional("it", required=True):
        raise error


def test_a_name_breaks_between_its_words_and_garbage_anywhere(shown):
    page.table(pd.DataFrame({"text": ["layers.0.mlp.shared_experts.down_proj", "x" * 30]}), "Measured.")
    assert "mlp.<wbr>shared_<wbr>experts.<wbr>down_<wbr>proj" in shown[0]
    assert f"{'x' * 20}<wbr>{'x' * 10}" in shown[0]
