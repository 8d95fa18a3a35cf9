"""Batch norm over all ranks of a group.

A layer keeps its class, its hooks and its own `forward`. While that runs in training mode, its
call of `batch_norm` goes to the core.
"""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import TorchFunctionMode

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support.arguments import as_model
from lockstep._support.errors import ArgumentError, raise_locally
from lockstep._support.live_objects import instances_of
from lockstep._support.signatures import collective

# The parameters of each function that a layer may call.
_PARAMETERS: dict[Callable[..., Any], list[str]] = {
    nn.functional.batch_norm: ["input", "running_mean", "running_var", "weight", "bias"],
    torch.batch_norm: ["input", "weight", "bias", "running_mean", "running_var"],
}


# The modules of synchronised models, each with its group and its path.
_members: weakref.WeakKeyDictionary[nn.Module, tuple[Group, str]] = weakref.WeakKeyDictionary()


def _tensors_of(reference: Callable[[], nn.Module | None]) -> list[Tensor | None] | None:
    module = reference()
    if module is None:
        return None
    tracks = getattr(module, "track_running_stats", True)
    statistics = ("running_mean", "running_var", "num_batches_tracked")
    weight = getattr(module, "weight", None)
    return [weight, *(getattr(module, name, None) if tracks else None for name in statistics)]


class _Interception(TorchFunctionMode):
    def __init__(self, name: str, layer: _core.NormLayer, running_mean: Tensor | None) -> None:
        super().__init__()
        self.name = name
        self.layer = layer
        self.running_mean = running_mean
        self.has_run = False

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _PARAMETERS:
            return function(*args, **kwargs)
        names = [*_PARAMETERS[function], "training", "momentum", "eps"]
        given = dict(zip(names, args, strict=False)) | kwargs
        if not given["training"]:
            return function(*args, **kwargs)
        if given["running_mean"] is not self.running_mean:
            _refuse_layer(self.name, "passes batch_norm other statistics than its own")
        self.has_run = True
        return self.layer.normalize(
            *(given[name] for name in ("input", "weight", "bias", "momentum", "eps"))
        )


def _refuse_layer(name: str, reason: str) -> None:
    cause = f"'{name}' {reason}, so it cannot be synchronised. Make it one of torch.nn's layers."
    raise_locally("batch_norm", cause)


def _run_synchronized(forward: _SynchronizedForward, *args: Any, **kwargs: Any) -> Any:
    if forward.layer is None:
        description = _describe({forward.name: forward.module()})  # type: ignore[dict-item]
        (forward.layer,) = _core.synchronize_batch_norm(
            description, forward.group._core, forward.name
        )
    mean = forward.running_mean()
    version = None if mean is None or mean.is_inference() else mean._version
    with _Interception(forward.name, forward.layer, mean) as interception:
        output = forward.plain(*args, **kwargs)
    if interception.has_run or mean is None or version is None:
        return output
    if mean._version != version or forward.running_mean() is not mean:
        _refuse_layer(forward.name, "computes its statistics without batch_norm")
    return output


class _SynchronizedForward:
    """Stands for a layer's `forward`. In a pickle, the plain one takes its place.

    A copied or added layer has no `layer` until it first runs in training mode, since only some
    ranks may make a copy, as of the best model so far.
    """

    def __init__(
        self, name: str, module: nn.Module, group: Group, layer: _core.NormLayer | None = None
    ) -> None:
        self.name = name
        self.group = group
        self.layer = layer
        # Weak, so that all ranks free a model at once, and not when each collects its cycles.
        self.module = weakref.ref(module)
        self.replaced = vars(module).get("forward")
        self.run_synchronized = torch.compiler.disable(
            _run_synchronized, reason="a batch norm that Lockstep synchronises"
        )

    def running_mean(self) -> Tensor | None:
        return (_tensors_of(self.module) or [])[1]

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        module: Any = self.module()
        forward = type(module).forward
        # PyTorch's own synchronised layer would use torch.distributed.
        if forward is nn.SyncBatchNorm.forward:
            forward = _BatchNorm.forward
        return forward(module, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if module.training:
            return self.run_synchronized(self, *args, **kwargs)
        return self.plain(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _SynchronizedForward:
        twin = _SynchronizedForward(self.name, copy.deepcopy(self.module(), memo), self.group)  # type: ignore[arg-type]
        twin.replaced = copy.deepcopy(self.replaced, memo)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        if self.replaced is not None:
            return operator.getitem, ([self.replaced], 0)
        # This runs before the new module has its attributes, and so finds the method of its class.
        return getattr, (self.module(), "forward")


def _scripted_class(module: nn.Module) -> str:
    """The name of a TorchScript module's original class; empty for any other module."""
    return getattr(module, "original_name", "")


def _is_batch_norm(module: nn.Module) -> bool:
    # A user's own layer need not derive from PyTorch's, but has their buffers.
    has_buffers = hasattr(module, "running_mean") and hasattr(module, "num_batches_tracked")
    if isinstance(module, _BatchNorm) or _scripted_class(module).startswith("BatchNorm"):
        return True
    return has_buffers and not isinstance(module, _InstanceNorm)


def _layers_in(model: nn.Module, path: str = "") -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules(prefix=path)
        # A wrapper shows the attributes of what it wraps.
        if _is_batch_norm(module) and not any(hasattr(module, name) for name in _core.WRAPPERS)
    }


def _describe(layers: dict[str, nn.Module]) -> list[Any]:
    descriptions: list[Any] = []
    for name, module in layers.items():
        mean = getattr(module, "running_mean", None)
        channels = getattr(module, "num_features", 0) if mean is None else mean.numel()
        descriptions.append((name, channels, functools.partial(_tensors_of, weakref.ref(module))))
    return descriptions


def _adopt(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Synchronises what is added to a synchronised model."""
    if module is None or parent not in _members:
        return
    group, path = _members[parent]
    _synchronize_at_first_use(module, group, f"{path}.{name}".removeprefix("."))


def _synchronize_at_first_use(module: nn.Module, group: Group, path: str = "") -> None:
    _members.update({each: (group, own) for own, each in module.named_modules(prefix=path)})
    for own, layer in _layers_in(module, path).items():
        if _scripted_class(layer):
            _refuse_layer(own, "is in TorchScript")
        if not isinstance(vars(layer).get("forward"), _SynchronizedForward):
            layer.forward = _SynchronizedForward(own, layer, group)


def synchronize_averages_of(model: nn.Module, group: Group) -> None:
    """An `AveragedModel` copies its model, which a script may have it do before `prepare`."""
    for average in instances_of(torch.optim.swa_utils.AveragedModel):
        if average.module is not model and repr(average.module) == repr(model):
            _synchronize_at_first_use(average.module, group)


@functools.cache
def _watch_for_layers() -> None:
    nn.modules.module.register_module_module_registration_hook(_adopt)

    def watch_insert(container: Any) -> None:
        plain = container.insert

        @functools.wraps(plain)
        def insert(self: nn.Module, index: int, module: nn.Module) -> Any:
            result = plain(self, index, module)
            _adopt(self, str(index), module)
            return result

        container.insert = insert

    # The `insert` of these containers does not call PyTorch's registration hook.
    watch_insert(nn.Sequential)
    watch_insert(nn.ModuleList)


@collective
def synchronize_batch_norm(model: nn.Module, group: Group, *, label: str = "") -> list[str]:
    """Collective. Makes a model's batch-norm layers take their statistics over all of `group`.

    It works in place, and returns the layers' names. The model's modules, hooks and `state_dict` do
    not change. A deep copy of it is synchronised too, and so is a layer that is added later, from
    their first pass in training mode. A pickle is a plain model.

    In training mode each layer makes one collective call forward and one backward, so the ranks
    must reach the same layers in the same order, or be in `DataParallel.idle`. A layer in
    evaluation mode never communicates.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    >>> lockstep.synchronize_batch_norm(model, world)
    ['1']
    """
    as_model(model, allows_shards=True)
    layers = _layers_in(model)
    for name, module in layers.items():
        if _scripted_class(module):
            raise ArgumentError(
                f"expected layers that run in Python, got '{name}' in TorchScript. "
                "Train the model before it is scripted or traced."
            )
    handles = _core.synchronize_batch_norm(_describe(layers), group._core, label)
    desynchronize_batch_norm(model)
    # A group of one keeps PyTorch's own path, and cuDNN with it.
    if group.size > 1:
        for (name, module), handle in zip(layers.items(), handles, strict=True):
            module.forward = _SynchronizedForward(name, module, group, handle)
        _watch_for_layers()
        _members.update({module: (group, name) for name, module in model.named_modules()})
    return list(layers)


def desynchronize_batch_norm(model: nn.Module) -> None:
    """Makes a model's batch-norm layers local again. Does not communicate."""
    for module in model.modules():
        _members.pop(module, None)
        forward = vars(module).get("forward")
        if isinstance(forward, _SynchronizedForward):
            del module.forward
            if forward.replaced is not None:
                module.forward = forward.replaced


@collective
def average_running_statistics(model: nn.Module, group: Group, *, label: str = "") -> None:
    """Collective. Gives every rank the mean of the ranks' running statistics.

    Call it before evaluating or saving a model whose batch norm spans less than `group`.
    """
    as_model(model, allows_shards=True)
    layers = _layers_in(model)
    _core.average_running_statistics(_describe(layers), group._core, label)
