"""Convert `-p NAME VALUE` text and keyword values to the type that the parameter declares."""

import ast
import math
import os
from annotationlib import type_repr
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from leafkit.errors import InputError

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "off", "0"), False
)
_DESCRIPTIONS: dict[Any, str] = {
    bool: "yes or no",
    int: "an integer without separators",
    float: "a number with a decimal point, such as 0.15",
    str: "text",
    list[int]: "a list of integers, such as 64,128",
    list[float]: "a list of numbers, such as 0.1,0.2",
    list[str]: "a list of names, such as A,B",
    list[list[str]]: 'a list of lists, such as [["A", "B"]]',
    NoneType: "none",
}
#: The types that a notebook may declare in papermill's comment `# type: NAME`.
_NOTEBOOK_TYPES = {type_repr(kind): kind for kind in _DESCRIPTIONS} | {"None": NoneType}


def parse_parameter(name: str, value: Any, annotation: Any) -> Any:
    """Convert `value` to the type `annotation`.

    Parameters
    ----------
    name : str
        The parameter's name, for the error message.
    value : object
        Text from the command line, or a Python value.
    annotation : type
        A scalar type, a list of one, or a union. Under any other annotation, text is read as a
        Python literal if it is one, and other values are returned unchanged.

    Raises
    ------
    InputError
        If `value` has no reading of that type.
    """
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if not all(kind in _DESCRIPTIONS for kind in kinds):
        return _parse_literal(value)
    for kind in sorted(kinds, key=lambda kind: (kind is not NoneType, kind is str)):
        with suppress(ValueError, TypeError, KeyError, OverflowError):
            return _convert_value(value, kind)
    expected = ", or ".join(_DESCRIPTIONS[kind] for kind in kinds)
    raise InputError(f"{name} must be {expected}; got {value!r}")


def parse_notebook_parameter(value: Any, declaration: Mapping[str, Any]) -> Any:
    """Convert `value` for one entry of `papermill.inspect_notebook`.

    The type is that of the default value. A default of None declares it as `# type: int`.
    """
    default = ast.literal_eval(declaration["default"])
    annotation: Any = _NOTEBOOK_TYPES[declaration["inferred_type_name"]]
    if annotation is NoneType:
        annotation = list[type(default[0])] if isinstance(default, list) else type(default)  # type: ignore[misc]
    elif default is None:
        annotation |= None
    return parse_parameter(declaration["name"], value, annotation)


def _parse_literal(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            keyword = value.lower() in ("true", "false", "none")
            return ast.literal_eval(value.capitalize() if keyword else value)
    return value


def _convert_value(value: Any, kind: Any) -> Any:
    """Return `value` as `kind`, or raise ValueError, TypeError or KeyError."""
    if kind is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if kind is str:
        return os.fspath(value)
    if get_origin(kind) is list:
        if isinstance(value, str):
            if value.lstrip().startswith(("[", "(")) and _parse_literal(value) is not value:
                value = _parse_literal(value)
            else:
                value = [item.strip() for item in value.strip("[] ").split(",")]
        items = [value] if isinstance(value, str | Real) else value
        return [_convert_value(item, *get_args(kind)) for item in items]
    if kind is NoneType and _parse_literal(value) is None:
        return None
    if kind is int and isinstance(value, str):
        return int(value)  # refuses "1.024", which may mean 1,024
    number = float(value) if isinstance(value, str) else value
    is_number = isinstance(number, Real) and not isinstance(number, bool) and math.isfinite(number)
    if is_number and (kind is float or (kind is int and number == int(number))):
        return kind(number)
    raise ValueError(value)
