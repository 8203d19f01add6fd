import time

from aria_tiny_lab.core import progress


def test_a_log_gets_one_line_for_many_updates(capsys):
    for _ in progress.progress(range(1000), "Working", mininterval=0):
        pass
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Working")


def test_a_long_phase_shows_by_itself_and_a_short_one_does_not(capsys, monkeypatch):
    with progress.phase("Short"):
        pass
    monkeypatch.setattr(progress, "_SHORT_SECONDS", 0.05)
    monkeypatch.setattr(progress, "_TICK_SECONDS", 0.05)
    with progress.phase("Long"):
        time.sleep(1)
    assert capsys.readouterr().err == "Long: 00:00\n"
