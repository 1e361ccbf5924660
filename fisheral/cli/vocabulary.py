"""The library's messages name its arguments. On the command line they name options."""

from fisheral.errors import Argument, FisheralError

_OPTIONS = {
    "SameLevel": "--same-level",
    "Spacing": "--spacing",
    "strategy": "--strategy d-optimal, a-optimal or i-optimal",
}
"""The options that are not simply an argument's name with two hyphens before it."""


def for_options(error: FisheralError) -> str:
    """Write an error's message with each `Argument` as the option that sets it."""
    return "".join(
        _option(part) if isinstance(part, Argument) else str(part) for part in error.args
    )


def _option(argument: Argument) -> str:
    if argument.name == "PerGroup":  # each of its limits is an option
        return "--" + argument.value.replace("=", " ")
    option = _OPTIONS.get(argument.name, "--" + argument.name.replace("_", "-"))
    return f"{option} {argument.value}".rstrip()
