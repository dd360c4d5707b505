"""Write docs/api.md from the docstrings: `python docs/make_api.py`."""

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import keras_gabor as kg

PAGE = Path(__file__).with_name("api.md")


def _signature(item: Callable[..., object]) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(item).parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(parameters))


def _markdown(docstring: str) -> str:
    blocks = []
    for block in inspect.cleandoc(docstring).split("\n\n"):
        title, _, rest = block.partition("\n")
        body = inspect.cleandoc("\n" + rest)
        if title == "Example:":
            block = f"```pycon\n{body}\n```"
        elif title in ("Args:", "Attributes:", "Raises:"):
            block = f"{title}\n\n" + re.sub(r"(?m)^([*\w]+):", r"- `\1`:", body)
        elif title in ("Returns:", "Yields:"):
            block = f"{title} {body}"
        blocks.append(block)
    return "\n\n".join(blocks)


def _entry(name: str, item: object, level: str) -> Iterator[str]:
    yield f"{level} `{name}`"
    if callable(item):
        yield f"`{name}{_signature(item)}`"
    yield _markdown(item.__doc__)
    for member, value in vars(item).items() if inspect.isclass(item) else []:
        source = getattr(value, "__func__", getattr(value, "fget", value))
        ours = inspect.isfunction(source) and source.__module__.startswith("keras_gabor")
        if ours and source.__doc__ and not member.startswith("_"):
            yield from _entry(f"{name}.{member}", getattr(item, member), level + "#")


def render() -> str:
    parts = ["# API reference", "Generated from the docstrings by `python docs/make_api.py`."]
    for module in (kg, kg.steps, kg.diagnostics, kg.plot, kg.bayes, kg.data):
        parts += [f"## `{module.__name__}`", _markdown(module.__doc__)]
        for name in module.__all__:
            parts += _entry(name, getattr(module, name), "###")
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
