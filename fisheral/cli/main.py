"""The program `fisheral`, which turns any failure into a short message."""

import io
import os
import sys

from fisheral.cli.vocabulary import for_options
from fisheral.errors import FisheralError, optional


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack ±
    try:
        return optional("fisheral.cli.commands", "cli").run(arguments or ["--help"])
    except Exception as error:
        if os.environ.get("FISHERAL_TRACEBACK"):
            raise
        usage = getattr(error, "format_message", None)
        if isinstance(error, FisheralError):
            message = for_options(error)
        elif usage:
            message = usage()
        else:
            message = (
                str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            )
        print(f"error: {' '.join(message.split())}", file=sys.stderr)
        return 2 if usage else 1
