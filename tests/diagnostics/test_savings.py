import pytest

from keras_gabor.diagnostics.savings import training_saved


def test_training_saved_interpolates_in_log_steps():
    scores = [70, 76, 80]
    assert training_saved([1, 2, 4], scores, 78, 0.25).factor == pytest.approx(8**0.5 / 1.25)
    assert [str(training_saved([1, 2, 4], scores, s)) for s in (60, 81)] == [
        "under 1.0",
        "over 4.0",
    ]
