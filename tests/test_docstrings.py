"""Every public docstring has Args, Returns, Raises and an example, where each applies."""

import ast
import dataclasses
import importlib.util
import inspect
import re
import runpy
import textwrap
from pathlib import Path

import pytest
from helpers import ROOT

MODULES = ["", ".steps", ".diagnostics", ".plot", ".bayes", ".data"]


def exported(module):
    """Read `__all__` from the source, so that collecting the tests loads no module."""
    source = Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")
    names = re.search(r"(?ms)^__all__ = (\[.*?\])", source)[1]
    return [f"{module}.{name}" for name in ast.literal_eval(names)]


def section(docstring, title):
    found = re.search(rf"(?m)^{title}:\n((?: .*\n?|\n)+)", docstring)
    return found[1] if found else ""


def entries(docstring, title):
    return set(re.findall(r"(?m)^    \**(\w+):", section(docstring, title)))


def attributes(cls):
    docstrings = [inspect.cleandoc(base.__doc__ or "") for base in cls.__mro__]
    return {name for docstring in docstrings for name in entries(docstring, "Attributes")}


def parameters(item):
    """A `*args` only passes arguments on, and a name with an underscore is private."""
    return {
        name
        for name, parameter in inspect.signature(item).parameters.items()
        if name not in ("self", "cls")
        and not name.startswith("_")
        and parameter.kind != parameter.VAR_POSITIONAL
    }


def raises(function):
    """Whether its own body raises, or calls one of the checks."""
    if not inspect.isfunction(function) or function.__code__.co_filename.startswith("<"):
        return False
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    calls = [ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]
    has_raise = any(isinstance(node, ast.Raise) for node in ast.walk(tree))
    return has_raise or any(name.startswith("check_") for name in calls)


def argument_faults(item, docstring):
    documented, names = entries(docstring, "Args"), parameters(item)
    for name in sorted(names - documented):
        yield f"Args lacks `{name}`"
    if inspect.getfullargspec(item).varkw is None:
        for name in sorted(documented - set(inspect.signature(item).parameters)):
            yield f"Args has `{name}`, which is no parameter"


def function_faults(function):
    docstring = inspect.cleandoc(function.__doc__ or "")
    if not docstring:
        yield "no docstring"
        return
    yield from argument_faults(function, docstring)
    returns = inspect.signature(function).return_annotation not in (None, "None")
    if returns and not (section(docstring, "Returns") or section(docstring, "Yields")):
        yield "no Returns"
    if raises(function) and not section(docstring, "Raises"):
        yield "no Raises"


def constructor_faults(cls):
    docstring = inspect.cleandoc(cls.__doc__ or "")
    if section(docstring, "Attributes") and not section(docstring, "Args"):
        # A result, which the library makes and a user only reads.
        fields = parameters(cls) if dataclasses.is_dataclass(cls) else set()
        for name in sorted(fields - attributes(cls)):
            yield f"Attributes lacks `{name}`"
        return
    yield from argument_faults(cls, docstring)
    constructors = [cls.__init__, getattr(cls, "__post_init__", None)]
    if any(map(raises, constructors)) and not section(docstring, "Raises"):
        yield "no Raises"


def member_faults(cls):
    """An override may go without a docstring, and so may a property listed under Attributes."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "__func__", getattr(member, "fget", member))
        if name.startswith("_") or not inspect.isfunction(function):
            continue
        is_override = sum(name in vars(base) for base in cls.__mro__) > 1
        is_excused = not function.__doc__ and (is_override or name in attributes(cls))
        if is_excused or not function.__module__.startswith(("keras_gabor", __name__)):
            continue
        if not (isinstance(member, property) and function.__doc__):
            yield from (f"{name}: {fault}" for fault in function_faults(function))


def faults(item):
    if inspect.isclass(item):
        found = [*constructor_faults(item), *member_faults(item)]
    else:
        found = list(function_faults(inspect.unwrap(item)))
    if ">>>" not in section(inspect.cleandoc(item.__doc__ or ""), "Example"):
        found.append("no Example")
    return found


@pytest.mark.parametrize(
    "name", [name for module in MODULES for name in exported("keras_gabor" + module)]
)
def test_a_public_docstring_is_complete(name):
    module, _, attribute = name.rpartition(".")
    try:
        item = getattr(importlib.import_module(module), attribute)
    except RuntimeError as error:
        if "TensorFlow back end" not in str(error):
            raise
        pytest.skip("needs the TensorFlow back end")
    found = faults(item)
    assert not found, "\n".join(found)


class Careless:
    """A class with every fault."""

    def __init__(self, size):
        raise ValueError(size)

    def bare(self) -> None:
        pass

    def scaled(self, factor) -> float:
        """Scale it.

        Args:
            scale: Renamed since.
        """
        raise ValueError(factor)


def test_each_fault_is_found():
    assert faults(Careless) == [
        "Args lacks `size`",
        "no Raises",
        "bare: no docstring",
        "scaled: Args lacks `factor`",
        "scaled: Args has `scale`, which is no parameter",
        "scaled: no Returns",
        "scaled: no Raises",
        "no Example",
    ]


def test_the_reference_lists_each_exception():
    markdown = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["_markdown"]
    docstring = "Load it.\n\nRaises:\n    OSError: If it is absent.\n    ValueError: If damaged."
    expected = "Load it.\n\nRaises:\n\n- `OSError`: If it is absent.\n- `ValueError`: If damaged."
    assert markdown(docstring) == expected
