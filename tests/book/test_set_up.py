"""A checkout can be mounted into several containers, and its stamp goes with it."""

import sys
from types import SimpleNamespace

import pytest
import set_up


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("")
    monkeypatch.setattr(set_up, "ROOT", tmp_path)
    return tmp_path


def test_a_second_container_with_the_same_paths_is_set_up_too(checkout, monkeypatch):
    installs, packages = [], ["torch"]

    def install(scratch):
        installs.append(scratch)
        packages.append("aria-tiny-lab")
        return True

    def distributions():
        return [SimpleNamespace(metadata={"Name": name}, version="1") for name in packages]

    monkeypatch.setattr(sys, "argv", ["set_up.py", "--into"])
    monkeypatch.setattr(set_up, "install_here", install)
    monkeypatch.setattr(set_up, "metadata", SimpleNamespace(distributions=distributions))
    set_up.main()
    set_up.main()
    assert len(installs) == 1
    packages.remove("aria-tiny-lab")  # a fresh container from the same image
    set_up.main()
    assert len(installs) == 2


def test_a_venv_whose_python_is_in_another_container_is_named(checkout, monkeypatch):
    (checkout / ".venv/bin").mkdir(parents=True)
    (checkout / ".venv/bin/python").symlink_to(checkout / "elsewhere")
    (checkout / ".venv/set-up").write_text("done")
    monkeypatch.setattr(sys, "argv", ["set_up.py"])
    with pytest.raises(SystemExit, match="Python that is not on this machine"):
        set_up.main()
