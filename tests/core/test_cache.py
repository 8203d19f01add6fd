import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from aria_tiny_lab.core.cache import cached


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ARIA_LAB_CACHE", str(tmp_path))


def test_two_builders_build_once_and_both_get_a_whole_folder():
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        (folder / "weights").write_text("whole")

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: (cached("model", build) / "weights").read_text(), range(2)))
    assert found == ["whole", "whole"] and len(builds) == 1


def test_an_interrupted_build_leaves_nothing(tmp_path):
    def build(folder):
        (folder / "weights").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("model", build)
    assert list((tmp_path / "models").iterdir()) == []
