"""Batch norm over all ranks of a group.

A layer keeps its class, its hooks and its own `forward`. While that runs in training mode, its
call of `batch_norm` goes to the core.
"""

# ruff: noqa: ANN401

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import TorchFunctionMode

from lockstep import _core
from lockstep._arguments import as_model, as_module
from lockstep._errors import Refusal, refuse, refusing
from lockstep._group import Group
from lockstep._signatures import collective

# The parameters of each function that a layer may call.
_PARAMETERS: dict[Callable[..., Any], list[str]] = {
    nn.functional.batch_norm: ["input", "running_mean", "running_var", "weight", "bias"],
    torch.batch_norm: ["input", "weight", "bias", "running_mean", "running_var"],
}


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
    refuse(None, "batch_norm", cause)


def _run_synchronized(forward: _SynchronizedForward, *args: Any, **kwargs: Any) -> Any:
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
    """Stands for a layer's `forward`. In a copy or a pickle, the plain one takes its place."""

    def __init__(self, name: str, module: nn.Module, layer: _core.NormLayer) -> None:
        self.name = name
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

    def __reduce__(self) -> tuple[Any, ...]:
        if self.replaced is not None:
            return operator.getitem, ([self.replaced], 0)
        # This runs before the new module has its attributes, and so finds the method of its class.
        return getattr, (self.module(), "forward")


def _scripted_class(module: nn.Module) -> str:
    """Empty unless it is of TorchScript."""
    return getattr(module, "original_name", "")


def _is_batch_norm(module: nn.Module) -> bool:
    # A user's own layer need not derive from PyTorch's, but has their buffers.
    has_buffers = hasattr(module, "running_mean") and hasattr(module, "num_batches_tracked")
    if isinstance(module, _BatchNorm) or _scripted_class(module).startswith("BatchNorm"):
        return True
    return has_buffers and not isinstance(module, _InstanceNorm)


def _find_layers(model: nn.Module) -> dict[str, nn.Module]:
    model = as_module(model)
    as_model(model)
    return {
        name: module
        for name, module in model.named_modules()
        # A wrapper shows the attributes of what it wraps.
        if _is_batch_norm(module) and not any(hasattr(module, name) for name in _core.WRAPPERS)
    }


def _describe(layers: dict[str, nn.Module]) -> list[_core.LayerDescription]:
    descriptions: list[_core.LayerDescription] = []
    for name, module in layers.items():
        mean = getattr(module, "running_mean", None)
        channels = getattr(module, "num_features", 0) if mean is None else mean.numel()
        descriptions.append((name, channels, partial(_tensors_of, weakref.ref(module))))
    return descriptions


@collective
def synchronize_batch_norm(model: nn.Module, group: Group, *, label: str = "") -> list[str]:
    """Collective. Makes a model's batch-norm layers take their statistics over all of `group`.

    It works in place, and returns the layers' names. The model's modules, hooks and `state_dict` do
    not change. A copy or a pickle of it is a plain model, and a layer that is added later is local:
    call this again for either.

    In training mode each layer makes one collective call forward and one backward, so the ranks
    must reach the same layers in the same order, or be in `DataParallel.idle`. A layer in
    evaluation mode never communicates.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    >>> lockstep.synchronize_batch_norm(model, world)
    ['1']
    """
    with refusing(group, "synchronize_batch_norm"):
        layers = _find_layers(model)
        for name, module in layers.items():
            if _scripted_class(module):
                raise Refusal(
                    f"expected layers that run in Python, got '{name}' in TorchScript. "
                    "Train the model before it is scripted or traced."
                )
    handles = _core.synchronize_batch_norm(_describe(layers), group._core, label)
    desynchronize_batch_norm(model)
    # A group of one keeps PyTorch's own path, and cuDNN with it.
    if group.size > 1:
        for (name, module), handle in zip(layers.items(), handles, strict=True):
            module.forward = _SynchronizedForward(name, module, handle)
    return list(layers)


def desynchronize_batch_norm(model: nn.Module) -> None:
    """Makes a model's batch-norm layers local again. Does not communicate."""
    for module in model.modules():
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
    with refusing(group, "average_running_statistics"):
        layers = _find_layers(model)
    _core.average_running_statistics(_describe(layers), group._core, label)
