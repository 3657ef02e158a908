"""The library's messages in the command line's words.

The library names an option as Python has it, in backticks: `n_models=`, `floor='oracles'`, `compact(prune=True)`.
"""

import re

import click

_COMMANDS = {"build_store": "ingest", "create_store": "create", "train_models": "train"}
_FLAGS = {"version": "--at", "kind": "--as", "start_from": "--from"}
_FLAGS |= dict.fromkeys(["settings", "params", "parameters"], "--param")
_ARGUMENT = re.compile(r"(\w+)=(\{[^}]*\}|[^,]*)")
_CALL_OR_ARGUMENT = re.compile(r"`(?:(?P<function>[a-z_]+)\((?P<arguments>[^`]*)\)|(?P<argument>[a-z_]+=[^`]*))`")


def in_flags(message: object, application: click.Group) -> str:
    """Respell a message's options as flags. What names no command or flag is a user's text, and stays."""

    def is_known(word: str) -> bool:
        options = (option for command in application.commands.values() for option in command.params)
        return word in application.commands or any(word in option.opts for option in options)

    def respell(match: re.Match[str]) -> str:
        arguments = _ARGUMENT.findall(match["argument"] or match["arguments"])
        words = [word for name, value in arguments for word in _flag(name, value)]
        if function := match["function"]:
            words.insert(0, _COMMANDS.get(function, function.replace("_", "-")))
        if not words or not is_known(words[0]):
            return match[0]
        return f"`{' '.join(words)}`" if function else " ".join(words)

    return _CALL_OR_ARGUMENT.sub(respell, str(message))


def _flag(name: str, value: str) -> list[str]:
    value = value.strip("{}").replace("'", "").replace(": ", "=")
    if name == "quantity":
        return [f"--{value}"]
    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if value in ("", "…", "True"):
        return [flag]
    return [flag, "none" if value == "None" else value]
