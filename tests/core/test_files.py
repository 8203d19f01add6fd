import pytest
from hypothesis import given, strategies as st

from aria_tiny_lab.core.errors import LabError, printable
from aria_tiny_lab.core.files import atomic_path, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "t").write_bytes(f"café{newline}東京".encode(encoding))
    assert read_text(tmp_path / "t", 100) == "café\n東京"


@pytest.mark.parametrize(
    ("content", "message"), [(b"caf\xe9", "not UTF-8"), (b"abc\0d", "NUL bytes"), (b"x" * 101, "too long")]
)
def test_unreadable_text_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(LabError, match=message):
        read_text(tmp_path / "t", 100)


def test_an_interrupted_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    (tmp_path / "f").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "f") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"f": "old"}


@given(st.text())
def test_no_text_can_steer_a_terminal(text):
    assert printable(text + "\x1b[2J\u202e").isprintable()
