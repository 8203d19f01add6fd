import pytest

from aria_tiny_lab import LabError, check
from aria_tiny_lab.tool.survey.architectures import CONFIGS


@pytest.mark.vllm
def test_a_plugin_that_fails_to_import_stops_the_check(tmp_path, monkeypatch):
    (about := tmp_path / "my_model-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: my-model\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[vllm.general_plugins]\nmy_model = my_model:register\n")
    (tmp_path / "my_model.py").write_text("import a_library_that_is_missing")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LabError, match="plugin my_model cannot be imported.*a_library_that_is_missing"):
        check(CONFIGS / "llama", tiny=True, workloads=["single"])
