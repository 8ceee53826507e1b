"""The names that users' programs may rely on. Run as a script, it prints those of the installed rankup."""

import argparse
import dataclasses
import importlib
import inspect
import json

import rankup
from rankup.cli.main import COMMANDS


def flags(command):
    """Each spelling of each option, with how many words it takes and which."""
    actions = importlib.import_module(f"rankup.cli.{command}").build_parser()._actions
    return {
        spelling: {"nargs": action.nargs, "choices": dict.fromkeys(action.choices or (), True)}
        for action in actions
        for spelling in action.option_strings or [f"argument {action.metavar or action.dest}"]
    }


def defaults(command):
    """Those that the parser holds. An option without one is settled later."""
    actions = importlib.import_module(f"rankup.cli.{command}").build_parser()._actions
    return {
        action.option_strings[-1]: action.default
        for action in actions
        if action.option_strings
        and isinstance(action.default, (int, float, str))
        and action.default is not argparse.SUPPRESS
    }


def parameters(callable_):
    """Each one's place, or only its kind where it must be given by name."""
    return {
        name: each.kind.name if each.kind is each.KEYWORD_ONLY else f"{each.kind.name} {place}"
        for place, (name, each) in enumerate(inspect.signature(callable_).parameters.items())
    }


def public(thing):
    if isinstance(thing, type) and not dataclasses.is_dataclass(thing):
        return {base.__name__: True for base in thing.__mro__}
    attributes = {name: True for name in dir(thing) if not name.startswith("_")}
    return {**attributes, "parameters": parameters(thing)}


def interface():
    from rankup import causes
    from rankup.backend import errors

    return {
        "flags": {command: flags(command) for command in COMMANDS},
        "defaults": {command: defaults(command) for command in COMMANDS},
        "python": {name: public(getattr(rankup, name)) for name in rankup.__all__},
        "backend errors": {
            name: public(each)
            for name, each in vars(errors).items()
            if isinstance(each, type) and each.__module__ == errors.__name__
        },
        "causes": {str(each.id): True for each in causes.every()},
    }


if __name__ == "__main__":
    print(json.dumps(interface()))
