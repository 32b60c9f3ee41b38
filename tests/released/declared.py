"""Prints what the Sottovoce on the path declares, as a JSON map from a topic to one-line facts.

The facts are so worded that an addition leaves each of them true, and a breaking change does not.
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import typer

import sottovoce
from sottovoce import api, methods
from sottovoce.cli.main import app

_PERSON = (
    *("embedding", "trait", "state", "code", "logits", "labels", "known"),
    *("recording", "visit", "follows", "facts", "noise", "progress"),
)
_OBJECTIVE = ("__init__", "loss", "helper_loss", "perturb", "noise_size", "describe", "lacks", "idle")
_VARIABLE = re.compile(r"[\"'](SOTTOVOCE_[A-Z]+|XDG_[A-Z]+_HOME|RAY_ADDRESS|NOTIFY_SOCKET)[\"']")


def command_facts(command, name):
    yield f"{name} needs {sum(parameter.required for parameter in command.params)} parameters"
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"argument {arguments.index(parameter) + 1}"]
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        for place in (f"{name} {spelling}" for spelling in spellings):
            yield f"{place} " + ("is required" if parameter.required else f"defaults to {parameter.default}")
            yield f"{place} takes " + ("no value" if getattr(parameter, "is_flag", False) else "a value")
            if parameter.multiple or parameter.nargs == -1:
                yield f"{place} repeats"
            if parameter.envvar:
                yield f"{place} reads {parameter.envvar}"
            yield from (f"{place} may be {choice}" for choice in getattr(parameter.type, "choices", ()))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from command_facts(subcommand, f"{name} {word}")


def signature_facts(function, name):
    parameters = inspect.signature(function).parameters.values()
    needed = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    yield f"{name} needs {len(needed)} arguments"
    for position, parameter in enumerate(parameters, 1):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at position {position}"
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            yield f"{name} takes {parameter.name} by name"
        if parameter.default is not parameter.empty:
            yield f"{name}: {parameter.name} defaults to {parameter.default!r}"


def attributes(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {name for name in (*fields, *dir(kind)) if not name.startswith("_")}


def python_facts():
    for module in (api, methods):
        yield from (f"{module.__name__} has {name}" for name in module.__all__ if hasattr(module, name))
    functions = [api.load_study, api.simulate, api.Run.save, api.Scorer.__init__, api.Scorer.score]
    for function in (*functions, *(getattr(methods.Objective, name) for name in _OBJECTIVE)):
        yield from signature_facts(function, function.__qualname__)
    for name, kind in {"Run": api.Run, "Score": api.Score, "Heard": methods.Heard}.items():
        yield from (f"{name} has {attribute}" for attribute in attributes(kind) - {"cache"})
    yield from (f"Person has {name}" for name in attributes(methods.Person).intersection(_PERSON))


def variables():
    for path in Path(sottovoce.__file__).parent.rglob("*.py"):
        yield from _VARIABLE.findall(path.read_text())


if __name__ == "__main__":
    facts = {
        "commands": command_facts(typer.main.get_command(app), "sottovoce"),
        "python": python_facts(),
        "variables": variables(),
    }
    print(json.dumps({topic: sorted(set(found)) for topic, found in facts.items()}))
