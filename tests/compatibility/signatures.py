"""Lists a package's public signatures, and finds what a later version breaks in such a listing.

As a script it writes the listing of the `fusedlayers` that it imports, so it uses nothing else of the tests:

    PYTHONPATH=<checkout of the release> python tests/compatibility/signatures.py fusedlayers_torch
"""

import ast
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

RELEASED = Path(__file__).parent / "released"
# A module's public names are its `__all__`, or else all that it defines without a leading underscore.
MODULES = {
    "fusedlayers": ("", ".dispatch", ".checkpoints"),
    "fusedlayers_torch": ("", ".functional", ".hf", ".hf.families"),
    "fusedlayers_paddle": ("", ".functional"),
}
# A named tuple cannot have keyword-only fields. Users build these and do not unpack them, so they may grow.
_MAY_GAIN_FIELDS = "fusedlayers_torch.hf.families:"


def _is_ours(value):
    return value.__module__.startswith("fusedlayers")


def _public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    names = []
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.append(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            names += [node.id for node in nodes if isinstance(node.ctx, ast.Store)]
    return [name for name in names if not name.startswith("_") and hasattr(module, name)]


def parameters(function):
    """Such as ["model", "*", "skip_padding=False"]. A function as a default stands as its name."""
    listed = []
    for name, parameter in inspect.signature(function).parameters.items():
        kind, default = parameter.kind, parameter.default
        if kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in listed):
            listed.append("*")
        text = {parameter.VAR_POSITIONAL: "*args", parameter.VAR_KEYWORD: "**kwargs"}.get(kind, name)
        text += "/" * (kind is parameter.POSITIONAL_ONLY)
        if default is not parameter.empty:
            text += f"={getattr(default, '__name__', None) or repr(default)}"
        listed.append(text)
    return listed


def flags(package):
    usage = subprocess.check_output([sys.executable, "-m", package, "--help"], text=True)
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage.partition("options:")[2])))


def _describe(path, value):
    if inspect.isclass(value):
        yield path, {"base": next(base.__name__ for base in value.__mro__ if not _is_ours(base))}
        for name in sorted({name for base in filter(_is_ours, value.__mro__) for name in vars(base)}):
            if name in ("__init__", "__new__", "_replace") or not name.startswith("_"):
                yield from _describe(f"{path}.{name}", getattr(value, name))
    else:
        yield path, {"parameters": parameters(value)} if inspect.isroutine(value) else {}


def listing(package):
    """By "module:name". A name that a module only exports is described once, where it is defined."""
    found = {}
    for suffix in MODULES[package]:
        module = importlib.import_module(package + suffix)
        if hasattr(module, "__all__"):
            found[f"{module.__name__}:__all__"] = {"contains": module.__all__}
        for name in _public_names(module):
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            is_code = inspect.isclass(value) or inspect.isroutine(value)
            home = f"{value.__module__}:{name}" if is_code else path
            found |= {path: {"is": home}} | dict(_describe(home, value))
    if package != "fusedlayers":
        found[package] = {"flags": flags(package)}
    return dict(sorted(found.items()))


def _split(listed):
    """The public ones that a call can give by position, and the rest."""
    end = next((index for index, text in enumerate(listed) if text.startswith("*")), len(listed))
    positions, rest = listed[:end], [text for text in listed[end:] if text != "*"]
    return [[text for text in part if not text.startswith("_")] for part in (positions, rest)]


def keeps(released, current, may_gain_positions=False):
    """Whether `current` is `released`, apart from new keyword-only parameters with defaults."""
    (old_positions, old_rest), (positions, rest) = _split(released), _split(current)
    while positions and positions[-1] in old_rest:  # TorchScript takes no keyword-only parameter
        rest.append(positions.pop())
    added = [text for text in rest if text not in old_rest]
    if may_gain_positions:
        positions, added = positions[: len(old_positions)], added + positions[len(old_positions) :]
        # A table's required field may also become optional, which no released call can notice.
        required = [text for text in old_positions if "=" not in text]
        positions = [name if (name := text.partition("=")[0]) in required else text for text in positions]
    return positions == old_positions and set(old_rest) <= set(rest) and all("=" in text for text in added)


def _holds(path, fact, expected):
    if fact == "flags":
        return set(expected) <= set(flags(path))
    value = pkgutil.resolve_name(path)
    if fact == "parameters":
        is_table = path.startswith(_MAY_GAIN_FIELDS) and path.endswith(".__new__")
        return keeps(expected, parameters(value), is_table)
    if fact == "base":
        return expected in [base.__name__ for base in value.__mro__]
    if fact == "contains":
        return set(expected) <= set(value)
    return value is pkgutil.resolve_name(expected)


def broken(released):
    """A line for each entry of the listing `released` that no longer holds."""
    problems = []
    for path, facts in released.items():
        try:
            pkgutil.resolve_name(path)
            changed = [fact for fact in facts.items() if not _holds(path, *fact)]
            problems += [f"{path} was released with {fact}: {expected}" for fact, expected in changed]
        except (ImportError, AttributeError) as error:
            problems.append(f"{path} is gone: {error}")
    return problems


if __name__ == "__main__":
    for package in sys.argv[1:]:
        lines = [f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in listing(package).items()]
        (RELEASED / f"{package}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
