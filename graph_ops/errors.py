"""What a refused call raises."""

import re
from collections.abc import Iterable


class ArgumentError(ValueError):
    """An argument's shape or value does not fit the operator."""

    @property
    def code(self) -> str | None:
        """ATB's name for the error, where ATB has one."""
        # Read from the text, because TorchAir rebuilds exceptions from their message.
        found = re.search(r"\[(ERROR_[A-Z_]+)\]", str(self))
        return found[1] if found else None


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument's type or dtype does not fit the operator."""


def refusal(operator: str, argument: str, came: str, fits: str) -> str:
    return f"{operator}: {argument} {came}; expected {fits}"


def either(options: Iterable[object]) -> str:
    """Lists the distinct options as 'a, b or c'."""
    *others, last = dict.fromkeys(map(repr, options))
    return f"{', '.join(others)} or {last}" if others else last
