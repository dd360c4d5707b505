"""When progress shows, and how much of it a log gets. The clock is made up."""

import sys

import pytest
import tqdm.std

from keras_gabor.progress import progress


@pytest.fixture
def shown(monkeypatch, capsys):
    """A function that works through 500 items in so many seconds, and returns what was printed."""
    clock = [0.0]
    monkeypatch.setattr(tqdm.std, "time", lambda: clock[0])

    def work(seconds, verbose):
        items = []
        for item in progress(range(500), 500, "draw", verbose):
            items.append(item)
            clock[0] += seconds / 500
        assert items == list(range(500))
        printed = capsys.readouterr()
        assert not printed.err
        return printed.out

    return work


@pytest.mark.parametrize(("seconds", "verbose"), [(0.01, True), (2.5, None)])
def test_progress_shows_when_asked_or_slow(seconds, verbose, shown):
    last = shown(seconds, verbose).splitlines()[-1]
    assert "500/500" in last
    assert "draw" in last


@pytest.mark.parametrize(("seconds", "verbose"), [(1000, False), (1000, 0), (1.9, None)])
def test_progress_is_hidden_when_asked_or_quick(seconds, verbose, shown):
    assert shown(seconds, verbose) == ""


def test_a_log_gets_a_few_plain_updates(shown):
    log = shown(5000, True)
    assert 10 <= log.count("/500") <= 12
    assert "\x1b" not in log


def test_a_terminal_gets_every_update(shown, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert shown(5000, True).count("/500") >= 500
