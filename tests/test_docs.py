"""Every example in the README, the docs and the docstrings runs."""

import doctest
import importlib
import pkgutil
import re
import runpy

import keras
import numpy as np
import pytest
from helpers import ROOT

import keras_gabor as kg

pytestmark = pytest.mark.tensorflow
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_in_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples.py").write_text("\n".join(examples(page)), encoding="utf-8")
    runpy.run_path("examples.py")


def test_examples_in_docstrings():
    names = [module.name for module in pkgutil.walk_packages(kg.__path__, "keras_gabor.")]
    imports = {"kg": kg, "keras": keras, "np": np}
    results = [doctest.testmod(importlib.import_module(name), extraglobs=imports) for name in names]
    assert sum(result.attempted for result in results) > 30
    assert not any(result.failed for result in results)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"]()
