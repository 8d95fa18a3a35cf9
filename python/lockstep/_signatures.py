"""Checks the arguments of public functions against their annotations.

Otherwise a wrong one would raise in the bindings, on one rank and without its name.
"""

# ruff: noqa: ANN401

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import os
import re
import reprlib
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from types import EllipsisType, NoneType, UnionType
from typing import Any, TypeVar

import torch

from lockstep import _core
from lockstep._errors import Refusal, refuse

Function = TypeVar("Function", bound=Callable[..., Any])

# Lockstep's own classes are checked too. Arrays and models are left to `_arguments`.
_CHECKED: set[Any] = {str, NoneType, EllipsisType, timedelta, os.PathLike, torch.dtype, Callable}


def _is_integer(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def _fits(value: Any, annotation: Any) -> bool:
    """Numbers and lists count by what they can do, so NumPy's and PyTorch's will do."""
    if type(value) is annotation:
        return True
    kind, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is int:
        return _is_integer(value)
    if kind in (bool, float):
        return hasattr(value, f"__{kind.__name__}__")
    if kind is Mapping:
        return isinstance(value, Mapping) and all(
            _fits(key, parts[0]) and _fits(item, parts[1]) for key, item in value.items()
        )
    if kind in (Sequence, Iterable):
        if not isinstance(value, Collection):
            return kind is Iterable and isinstance(value, Iterable)  # Looking would use it up.
        return not isinstance(value, str | Mapping) and all(_fits(each, parts[0]) for each in value)
    is_ours = isinstance(kind, type) and kind.__module__.startswith("lockstep.")
    if kind in _CHECKED or (is_ours and typing.Protocol not in kind.__bases__):
        return isinstance(value, kind)
    return True


@functools.cache
def _annotations(annotated: Any) -> dict[str, Any]:
    annotations = typing.get_type_hints(annotated)
    for annotation in list(annotations.values()):
        if typing.get_origin(annotation) is typing.Unpack:
            annotations |= _annotations(*typing.get_args(annotation))
    annotations.pop("label", None)  # Whatever prints will do.
    return annotations


def require_types(annotated: Any, values: Iterable[tuple[str, object]]) -> None:
    """Raises a `Refusal` unless the values, by their names, fit a function's or a class's."""
    annotations = _annotations(annotated)
    for name, value in values:
        if name in annotations and not _fits(value, annotations[name]):
            expected = re.sub(r"\b[\w.]+\.(?=\w)", "", inspect.formatannotation(annotations[name]))
            raise Refusal(
                f"expected {expected} as {name}, got {reprlib.repr(value)}, of the type "
                f"{type(value).__name__}. Convert it, or check the order of the arguments."
            )


def _group_among(arguments: Mapping[str, object]) -> Any:
    for argument in arguments.get("group"), *arguments.values():
        group = getattr(argument, "_group", argument)
        if isinstance(getattr(group, "_core", None), _core.Group):
            return group
    return None


def _misfit(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Why the arguments do not fit the function's parameters; empty if they do."""
    signature = inspect.signature(function)
    # Options that are passed on have been listed in a TypedDict, or else may be any.
    takes_any = any(
        each.kind is each.VAR_KEYWORD and "Unpack" not in str(each.annotation)
        for each in signature.parameters.values()
    )
    known = dict.fromkeys([*signature.parameters, *_annotations(function), "label"])
    names = [name for name in known if name not in ("self", "return", "options")]
    if "label" not in signature.parameters and "options" not in signature.parameters:
        names.remove("label")
    expected = f"expected arguments among {', '.join(names)}"
    if unknown := [name for name in kwargs if name not in names and not takes_any]:
        return f"{expected}; got `{unknown[0]}`. Remove it."
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return f"{expected}; got a call with a fault: {error}. Correct it."
    return ""


def _checking(function: Function, *, is_collective: bool) -> Function:
    names = list(inspect.signature(function).parameters)
    operation = function.__qualname__.removeprefix("Group.").removesuffix(".__init__")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            require_types(function, itertools.chain(zip(names, args, strict=False), kwargs.items()))
        except Refusal as refusal:
            cause = refusal.cause
        else:
            try:
                return function(*args, **kwargs)
            except TypeError:
                if not (cause := _misfit(function, args, kwargs)):
                    raise
        arguments = dict(zip(names, args, strict=False), **kwargs)
        refuse(_group_among(arguments) if is_collective else None, operation, cause)

    return typing.cast(Function, call)


def checked(function: Function) -> Function:
    """For a call of this rank alone."""
    return _checking(function, is_collective=False)


def collective(function: Function) -> Function:
    """Refuses on every rank of `group`, or else of the first argument that is or has a group."""
    return _checking(function, is_collective=True)
