"""The program `fisheral`: it runs a command, and turns any failure into a one-line message."""

import io
import os
import sys

from fisheral.errors import Argument, FisheralError, optional

_OPTIONS = {
    "SameLevel": "--same-level",
    "Spacing": "--spacing",
    "strategy": "--strategy d-optimal, a-optimal or i-optimal",
}
"""The options that are not simply an argument's name with two hyphens before it."""


def main(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments`, which by default are the program's own.

    Returns:
        The exit status: 0 for success, 2 for a malformed command line and 1 for any other error.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack ±
    try:
        return optional("fisheral.cli.options", "cli").run(arguments or ["--help"])
    except Exception as error:
        if os.environ.get("FISHERAL_TRACEBACK"):
            raise
        print(f"error: {' '.join(_message(error).split())}", file=sys.stderr)
        return 2 if hasattr(error, "format_message") else 1


def _message(error: Exception) -> str:
    """Word an error for the command line, with options in place of the library's arguments."""
    if isinstance(error, FisheralError):
        return "".join(_option(p) if isinstance(p, Argument) else str(p) for p in error.args)
    if hasattr(error, "format_message"):  # typer found the command line malformed
        return error.format_message()
    return str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"


def _option(argument: Argument) -> str:
    """Return the option that sets an argument, followed by its value if the message gives one."""
    if argument.name == "PerGroup":  # "least=1, most=2" is two options
        return " ".join("--" + limit.replace("=", " ") for limit in argument.value.split(", "))
    option = _OPTIONS.get(argument.name, "--" + argument.name.replace("_", "-"))
    return f"{option} {argument.value}".rstrip()
