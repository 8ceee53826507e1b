"""`rankup completion`: a completion script for a shell, generated from the commands' own parsers."""

from __future__ import annotations

import argparse
import copy
import importlib
import sys

from rankup.cli import main as entry

SHELLS = ("bash", "zsh", "fish")

_BACKENDS = ("nccl", "gloo", "rankup")
_PATH_METAVARS = {"FILE", "PATH", "SCRIPT", "DIR", "COMMAND"}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankup completion",
        description="Print a script that makes the Tab key complete rankup's commands and options.",
        epilog="examples:\n"
        "  rankup completion bash > ~/.local/share/bash-completion/completions/rankup\n"
        "  rankup completion fish > ~/.config/fish/completions/rankup.fish\n"
        '  eval "$(rankup completion zsh)"    # in ~/.zshrc, after compinit',
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("shell", choices=SHELLS, help="the shell to write for")
    return parser


def main(argv: list[str]) -> int:
    shell = build_parser().parse_args(argv).shell
    import shtab

    sys.stdout.write(shtab.complete(_all_commands(), shell) + "\n")
    return 0


def _all_commands() -> argparse.ArgumentParser:
    """The one parser with subcommands that rankup would have, if start-up time did not matter."""
    root = argparse.ArgumentParser(prog="rankup")
    root.add_argument("--version", action="store_true", help="print the version")
    commands = root.add_subparsers()
    for name, summary in entry.COMMANDS.items():
        merged = commands.add_parser(name, help=summary, description=summary, add_help=False)
        for action in importlib.import_module(f"rankup.cli.{name}").build_parser()._actions:
            merged._add_action(_with_candidates(action))
    return root


def _with_candidates(original: argparse.Action) -> argparse.Action:
    """`action.completions` lists values that are offered but not enforced. A metavar can ask for paths."""
    import shtab

    action = copy.copy(original)
    action.choices = getattr(action, "completions", action.choices)
    if action.dest == "backend":
        action.choices = action.choices or _BACKENDS
    if not action.option_strings and action.help == argparse.SUPPRESS:
        action.help = action.dest  # shtab would skip it, as it does hidden options.
    if isinstance(action.metavar, str):
        action.metavar = action.metavar.replace(":", " ")  # zsh would take the rest for the candidates.
    if not action.choices and (action.metavar in _PATH_METAVARS or action.nargs == argparse.REMAINDER):
        action.complete = shtab.FILE  # type: ignore[attr-defined]
    elif action.metavar in ("PID", "RUN"):
        # After an argument that has no candidates, zsh offers no options either.
        action.complete = {"zsh": "_pids"}  # type: ignore[attr-defined]
    return action
