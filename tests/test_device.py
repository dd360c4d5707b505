"""The command that checks a device must fail when a result is wrong, and go on to the rest."""

import math
import runpy
from pathlib import Path

import pytest

import keras_gabor as kg


@pytest.fixture
def device():
    return runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "device.py"))


def test_a_wrong_penalty_fails_the_command(device, monkeypatch):
    arguments = ["--only", "correlated$"]
    device["main"](arguments)
    energy = kg.CorrelatedPrior.energy
    monkeypatch.setattr(kg.CorrelatedPrior, "energy", lambda *both: 1.01 * energy(*both))
    with pytest.raises(SystemExit, match="PriorRegularizer, correlated"):
        device["main"](arguments)


def test_an_exception_or_a_nan_fails_only_its_own_check(device):
    measures = {"raises": lambda: 1 / 0, "nan": lambda: math.nan, "right": lambda: 0.0}
    checks = [device["Check"](name, 0.1, measure) for name, measure in measures.items()]
    assert device["run"](checks) == ["raises", "nan"]
