"""Write api.md from the docstrings."""

import inspect
import re
import textwrap
from pathlib import Path

import polymlp
from polymlp import activations, losses, schedules


def entry(level, name, thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        call = str(inspect.Signature(plain))
    except TypeError, ValueError:  # a property, or an exception
        call = ""
    text = inspect.cleandoc(thing.__doc__ or "")
    text = "" if text.startswith(f"{name.split('.')[-1]}(") else text  # made up by `dataclass`
    text, _, arguments = text.partition("Args:\n")
    bullets = re.sub(r"(?m)^(\S+):", r"- `\1`:", textwrap.dedent(arguments))
    signature = "\n".join(textwrap.wrap(name + call, 96, subsequent_indent="    "))
    parts = f"{'#' * level} {name}", call and f"```text\n{signature}\n```", text.strip(), bullets
    return [part for part in parts if part]


def members(kind):
    """Those that polymlp defines and documents, not those of scikit-learn's base classes."""
    found = {}
    for base in kind.__mro__:
        for name in vars(base) if base.__module__.startswith("polymlp") else ():
            member = getattr(kind, name)
            described = (
                inspect.isroutine(member) or isinstance(member, property)
            ) and member.__doc__
            if described and not name.startswith(("_", "set_")):
                found.setdefault(name, member)
    return found


def page():
    parts = ["# API reference", "Made from the docstrings by `python docs/make_api.py`."]
    for name in sorted(polymlp.__all__, key=str.lower):
        thing = getattr(polymlp, name)
        if not inspect.ismodule(thing):
            parts += entry(2, name, thing)
        for member, value in members(thing).items() if inspect.isclass(thing) else ():
            parts += entry(3, f"{name}.{member}", value)
    bases = (
        (activations, polymlp.Activation),
        (losses, polymlp.Loss),
        (schedules, schedules.Schedule),
    )
    for module, base in bases:
        prefix = module.__name__.removeprefix("polymlp.")
        parts += [f"## {prefix}", module.__doc__]
        for name, kind in vars(module).items():
            if inspect.isclass(kind) and base in kind.__bases__ and name != "ValidatedActivation":
                parts += entry(3, f"{prefix}.{name}", kind)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
