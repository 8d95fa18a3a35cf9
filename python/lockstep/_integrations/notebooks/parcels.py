"""Carries a call from the notebook to the ranks, and its result back.

`torch.save` keeps ties between tensors and can change their device. Its pickler is cloudpickle's,
which sends the functions and classes of a notebook by value.
"""

from __future__ import annotations

import inspect
import io
import linecache
import marshal
import pickle
import types
from collections.abc import Iterator
from typing import IO, Any

import cloudpickle
import torch

from lockstep import _core
from lockstep._support.arguments import is_shard
from lockstep._support.errors import ArgumentError


def _original(index: int) -> Any:
    """Stands in a result for a function or a class that the notebook has sent."""
    raise NotImplementedError("only `unpack_result` can look it up")


def _save(value: Any, file: IO[bytes], reduce: Any) -> None:
    """`reduce` gets each object and cloudpickle's reducer, and returns how to save the object."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, item: Any) -> Any:
            if isinstance(item, torch.Tensor) and item.is_cuda and _core.is_offloaded(item):
                return torch.nn.Parameter, (_core.read_only_in_store(item), False)
            if inspect.iscode(item):  # cloudpickle would drop the name of its cell.
                return marshal.loads, (marshal.dumps(item),)
            return reduce(item, super().reducer_override)

    module: Any = types.SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    torch.save(value, file, module, pickle.HIGHEST_PROTOCOL)


def pack_call(function: Any, arguments: tuple[Any, ...], file: IO[bytes]) -> list[Any]:
    """Returns the functions and classes that went by value."""
    sent: list[Any] = []
    # The cells that define the functions, for tracebacks and `inspect`.
    sources: dict[str, Any] = {}

    def note(item: Any, reduce: Any) -> Any:
        way = reduce(item)
        if way is not NotImplemented and isinstance(item, type | types.FunctionType):
            sent.append(item)
            if (cell := inspect.isfunction(item) and item.__code__.co_filename) in linecache.cache:
                sources[str(cell)] = linecache.cache[str(cell)]
        return way

    try:
        # `sent` and `sources` are complete by the time that the pickler comes to them.
        _save((function, arguments, sent, sources), file, note)
    except Exception as error:
        culprit = next((name for name, value in _parts(arguments, sent) if _is_stuck(value)), None)
        raise ArgumentError(
            f"expected values that can be sent to another process, but {culprit or 'the function'} "
            f"cannot: {error}. Make that value within the function."
        ) from None
    return sent


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names_in(inner)


def _parts(arguments: tuple[Any, ...], sent: list[Any]) -> Iterator[tuple[str, Any]]:
    """The variables that a call takes along. Those that the pickler came to last are first."""
    for function in filter(inspect.isfunction, reversed(sent)):
        names = filter(function.__globals__.__contains__, _names_in(function.__code__))
        used = {name: function.__globals__[name] for name in names}
        for name, value in (used | dict(inspect.getclosurevars(function).nonlocals)).items():
            yield f"`{name}`, which `{function.__qualname__}` uses,", value
    for number, argument in enumerate(arguments, 1):
        yield f"argument {number}", argument


def _is_stuck(value: Any) -> bool:
    try:
        _save(value, io.BytesIO(), lambda item, reduce: reduce(item))
    except Exception:
        return True
    return False


def unpack_call(path: str) -> tuple[Any, tuple[Any, ...], list[Any]]:
    """What was on any GPU arrives on this rank's."""

    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else storage

    function, arguments, sent, sources = torch.load(path, place, weights_only=False)
    linecache.cache.update(sources)
    return function, arguments, sent


def pack_result(result: Any, sent: list[Any], file: IO[bytes]) -> None:
    """Collective if the result has shards of FSDP2's, which go whole."""
    # By value, a class would overwrite the notebook's, with methods that no longer see its globals.
    places = {id(item): index for index, item in enumerate(sent)}

    def refer(item: Any, reduce: Any) -> Any:
        if id(item) in places:
            return _original, (places[id(item)],)
        if isinstance(item, torch.Tensor) and is_shard(item):
            return torch.Tensor.detach, (item.full_tensor().cpu(),)  # type: ignore[attr-defined]
        if isinstance(item, torch.nn.Module) and "_original_forward" in vars(item):
            # A trainer's mixed precision has put a wrapper there, which refuses to be pickled.
            del item.forward, item._original_forward
            # Otherwise the next trainer would not wrap it again, and would compute in float32.
            vars(item).pop("_is_accelerate_prepared", None)
        return reduce(item)

    _save(result, file, refer)


def unpack_result(file: IO[bytes], sent: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return sent.__getitem__ if found is _original else found

    module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    return torch.load(file, "cpu", module, weights_only=False)
