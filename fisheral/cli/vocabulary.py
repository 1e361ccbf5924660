"""The library's messages name its arguments; on the command line they name options."""

import re

_WORDS = {
    r"Gaussian\(scatter=\.*\)": "--scatter",
    r"give the learner a likelihood with a known scatter": "pass --scatter",
    r"Raise initial": "Raise --initial",
    r"The campaign needs": "With these --initial, --rounds and --batch, a campaign needs",
    r"\b(cost|value|keep|error|x_error|scatter|dispersion)=(?=[ .,]|$)": r"--\1",
    r"PerGroup\((least|most)=(\d+)\)": r"--\1 \2",
    r"Spacing\(([^)]*)\)": r"--spacing \1",
    r"SameLevel\(\)": "--same-level",
    r"Use DOptimal, AOptimal or IOptimal": "Use --strategy d-optimal, a-optimal or i-optimal",
    r"^until needs": "--until needs",
    r"add a prior": "add a --prior",
    r" Its columns are '_'\.": "",
}


def for_options(message: str) -> str:
    for pattern, replacement in _WORDS.items():
        message = re.sub(pattern, replacement, message)
    return message
