"""The shared progress bar."""

import re
import threading

from gpppl.utils.progress import log_iteration, show_progress


def test_progress_writes_last_update_to_stderr(capsys):
    with show_progress("Runs", 5, completed=1, last_column="count") as update:
        update("Runs (1 failed)", 3)
    output = capsys.readouterr()
    assert not output.out
    assert "Runs (1 failed)" in output.err
    assert "3/5" in output.err


def test_progress_writes_nothing_when_disabled(capsys):
    with show_progress("Runs", 5, enabled=False) as update:
        update("Runs", 3)
    assert capsys.readouterr() == ("", "")


def test_progress_is_logged_while_work_continues(monkeypatch):
    monkeypatch.setattr("gpppl.utils.progress.LINE_INTERVAL_SECONDS", 0.001)
    has_written = threading.Event()
    lines = []

    def record_line(line):
        lines.append(line)
        if "1/2" in line:
            has_written.set()

    monkeypatch.setattr("gpppl.utils.progress.log.info", record_line)
    for item in log_iteration("ab", "Testing", 2):
        assert item == "a" or has_written.wait(30)
    assert any(re.fullmatch(r"Testing 1/2 \(\d+ s\)", line) for line in lines)
