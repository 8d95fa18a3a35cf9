"""Reports the bad arguments of public functions.

Note [Bad arguments]
Code that finds a bad argument, in Python or in the bindings, raises an `ArgumentError` with the
cause and the remedy. The decorator of the public function adds the operation and the rank. For a
`collective` function, the decorator also takes the place of the rank's next collective call, so
that every rank raises. Both decorators first check the arguments against the annotations.
"""

from __future__ import annotations

import functools
import inspect
import re
import reprlib
import traceback
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import UnionType
from typing import Any, TypeVar

import numpy as np
import typeguard
from torch import Tensor

from lockstep import _core
from lockstep._support.errors import ArgumentError, raise_locally
from lockstep._support.runtime import describe_file

Function = TypeVar("Function", bound=Callable[..., Any])
Item = TypeVar("Item")

# What a name in an annotation stands for in the check. The code that converts a tensor, an array or
# a model has a better remedy to offer than a check of the type could.
_MEANINGS: dict[str, Any] = {
    "bool": int | None,
    "Sequence": list,
    "Iterable": list[Item] | Iterator[Any],  # type: ignore[valid-type]
    **dict.fromkeys(("Tensor", "Array", "Model", "Samples", "Value", "Output", "Module"), Any),
    **dict.fromkeys(("Optimizer", "ParamsT", "Stateful", "StateDict"), Any),
}
# A label may be anything that prints, and the core lists the names that `op` may have.
_UNCHECKED = {"label", "op", "options", "return"}


def _as_builtin(value: Any) -> Any:
    """NumPy's and PyTorch's numbers count as Python's, and any other collection as a list."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_as_builtin(key): _as_builtin(item) for key, item in value.items()}
    is_listed = isinstance(value, Collection) and not isinstance(value, str | bytes)
    return list(map(_as_builtin, value)) if is_listed else value


@functools.cache
def _checks_of(annotated: Any) -> dict[str, tuple[Any, tuple[type, ...]]]:
    """Each hint that says something, with the classes that satisfy it without a closer look."""
    checks = {}
    for name, hint in typing.get_type_hints(annotated, localns=_MEANINGS).items():
        parts = (
            typing.get_args(hint)
            if typing.get_origin(hint) in (typing.Union, UnionType)
            else (hint,)
        )
        if name not in _UNCHECKED and not {Any, object, list[Any]} & set(parts):
            checks[name] = hint, tuple(part for part in parts if isinstance(part, type))
    return checks


def require_types(annotated: Any, values: Iterable[tuple[str, object]]) -> None:
    """Raises an `ArgumentError` unless the named values fit a function's or a class's hints."""
    checks = _checks_of(annotated)
    for name, value in values:
        if name not in checks or isinstance(value, checks[name][1]):
            continue
        try:
            every_item = typeguard.CollectionCheckStrategy.ALL_ITEMS
            typeguard.check_type(
                _as_builtin(value), checks[name][0], collection_check_strategy=every_item
            )
        except typeguard.TypeCheckError:
            expected = inspect.formatannotation(typing.get_type_hints(annotated)[name])
            expected = re.sub(r"\b[\w.]+\.(?=\w)", "", expected)
            raise ArgumentError(
                f"expected {expected} as {name}, got {reprlib.repr(value)}, of the type "
                f"{type(value).__name__}. Convert it, or check the order of the arguments."
            ) from None


def _group_among(arguments: Mapping[str, object]) -> _core.Group | None:
    for argument in arguments.get("group"), *arguments.values():
        core = getattr(getattr(argument, "_group", argument), "_core", None)
        if isinstance(core, _core.Group):
            return core
    return None


def _is_about_arguments(error: Exception) -> bool:
    """Whether only our code and PyTorch's led to the error, and no other rank knows of it."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return not hasattr(error, "__notes__") and not any(describe_file(path)[0] for path in files)


def _explain(error: Exception, function: Any, arguments: dict[str, Any]) -> str:
    """The cause and the remedy, where Python, PyTorch or a binding has rejected the arguments."""
    parameters = inspect.signature(function).parameters
    expected = (
        f"expected arguments among {', '.join(name for name in parameters if name != 'self')}"
    )
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name, value in arguments.items():
        if name not in parameters and not takes_any:
            return f"{expected}; got `{name}`. Correct its name, or remove it."
        if type(value) is int and value.bit_length() > 63 and name != "seed":
            return f"expected an integer of 64 bits as {name}, got a longer one. Correct it."
    found = str(error).partition("\n")[0].rstrip(".")
    return (
        f'{expected}; got a call that failed with "{found}". Correct it, with options by keyword.'
    )


def _reporting(function: Function, *, is_collective: bool) -> Function:
    names = list(inspect.signature(function).parameters)
    operation = function.__qualname__.removeprefix("Group.").removesuffix(".__init__").lstrip("_")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            if _checks_of(function):
                require_types(function, [*zip(names, args, strict=False), *kwargs.items()])
            return function(*args, **kwargs)
        except ArgumentError as error:
            cause = error.cause
        except (TypeError, ValueError, OverflowError) as error:
            if not _is_about_arguments(error):
                raise
            cause = _explain(error, function, dict(zip(names, args, strict=False), **kwargs))
        group = _group_among(dict(zip(names, args, strict=False), **kwargs))
        if is_collective and group is not None:
            group.fail_all(operation, cause, "")
        raise_locally(operation, cause)

    return typing.cast(Function, call)


def checked(function: Function) -> Function:
    """For a call of this rank alone."""
    return _reporting(function, is_collective=False)


def collective(function: Function) -> Function:
    """Raises on every rank of `group`, or else of the first argument that is or has a group."""
    return _reporting(function, is_collective=True)
