"""Argument checks. Each returns the validated value, or raises a ValueError with the name, value and allowed values."""

import difflib
import inspect
import logging
import math
import numbers
import os
from typing import Callable, Mapping, Optional, Sequence, TypeVar

import numpy as np

INT32_MAX = 2**31 - 1
INT64_MIN = -(2**63)
INT64_MAX = 2**63 - 1
MIN_NORMAL_FLOAT32 = float(np.finfo(np.float32).tiny)

_MAX_VALUE_LENGTH = 200
_MIN_KEYWORD_SIMILARITY = 0.75

_Choice = TypeVar("_Choice")


def make_argument_error(name: str, value: object, allowed: str) -> ValueError:
    """Returns the error for an argument `name` that is `value`. `allowed` completes "<name> must be ..."."""
    text = repr(value)
    if len(text) >= _MAX_VALUE_LENGTH:
        text = text[:_MAX_VALUE_LENGTH] + "..."
    return ValueError(f"{name} must be {allowed}, but is {text}")


def check_integer(name: str, value: object, low: int, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise make_argument_error(name, value, f"an integer from {low} to {high}")
    return int(value)


def check_number(name: str, value: object, low: float, high: float = math.inf, interval: str = "[]") -> float:
    """Returns `value` as a finite float. `interval` says, in interval notation, whether the bounds are included."""
    left = "(" if math.isinf(low) else interval[0]
    right = ")" if math.isinf(high) else interval[1]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (number == low and left == "[") or (number == high and right == "]"):
            return number
    raise make_argument_error(name, value, f"a number in {left}{low:g}, {high:g}{right}")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise make_argument_error(name, value, "True or False")
    return bool(value)


def check_string(name: str, value: object, max_length: int) -> str:
    if not isinstance(value, str) or not 1 <= len(value) <= max_length:
        raise make_argument_error(name, value, f"a string of 1 to {max_length} characters")
    return value


def check_choice(name: str, value: object, allowed: Sequence[_Choice]) -> _Choice:
    for choice in allowed:
        if type(value) is type(choice) and value == choice:
            return choice
    raise make_argument_error(name, value, "one of " + ", ".join(map(repr, allowed)))


def check_path(name: str, path: object) -> str:
    if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path) or "\0" in os.fsdecode(path):
        raise make_argument_error(name, path, "a path")
    return os.fsdecode(path)


def check_unknown_keywords(
    function: Callable[..., object],
    keywords: Mapping[str, object],
    aliases: Optional[Mapping[str, str]] = None,
    ignored_names: Sequence[str] = (),
) -> None:
    """Raises for a misspelled parameter of `function`, and warns about any other keyword that has a value.

    Args:
        function: The function that has received `keywords` through its `**` parameter.
        keywords: The values by name.
        aliases: Maps names that other libraries use to the parameter that is meant.
        ignored_names: Names that resemble a parameter, but have another meaning in scripts for Ascend mx_rec.
    """
    if not keywords:
        return
    parameters = inspect.signature(function).parameters.values()
    candidates = {item.name: item.name for item in parameters if item.kind is not item.VAR_KEYWORD}
    candidates.update(aliases or {})
    for name in keywords:
        matches = difflib.get_close_matches(name.lower(), candidates, 1, _MIN_KEYWORD_SIMILARITY)
        if matches and name not in ignored_names:
            raise ValueError(f"{function.__name__}() has no keyword {name!r}; did you mean {candidates[matches[0]]!r}?")
    names = [name for name, value in keywords.items() if value is not None]
    if names:
        message = "%s() ignores the keywords that it does not know: %s"
        logging.getLogger("mx_rec").warning(message, function.__name__, ", ".join(names))


def read_integer_variable(name: str, default: int, low: int, high: int = INT32_MAX) -> int:
    """Returns the environment variable `name`, or `default` if it is unset or empty."""
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    return check_integer(name, int(text) if text.isdecimal() else text, low, high)
