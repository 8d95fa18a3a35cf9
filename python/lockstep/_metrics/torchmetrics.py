"""Merges torchmetrics' objects over the ranks of a group, without a process group.

A metric declares each of its states with a reduction. The ranks that have updated it gather their
states, and each applies those reductions. torchmetrics is imported only by programs that use it.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _core
from lockstep._comm.gather import gather_by_rank
from lockstep._comm.group import Group
from lockstep._support.errors import ArgumentError, raise_locally
from lockstep._support.live_objects import instances_of
from lockstep._support.nested import tensors_in, to_device
from lockstep._support.replacing import replaced

# The values of one metric's states, by their names.
States = dict[str, Any]

_UPDATES = "_update_count"
# A state without a reduction cannot be merged and then updated further. So a resume puts the other
# ranks' values in a list beside it, which is a state too, so that `reset` clears it.
_EARLIER = "_earlier_"


def _classes() -> tuple[type, ...]:
    package = sys.modules.get("torchmetrics")
    return (package.Metric, package.MetricCollection) if package else ()


def is_torchmetric(item: object) -> bool:
    return isinstance(item, _classes())


def _metrics_in(root: nn.Module) -> dict[str, Any]:
    """A collection or a wrapper has other metrics as its children."""
    metric, collection = _classes()
    collections: list[Any] = [each for each in root.modules() if isinstance(each, collection)]
    for each in collections:
        # A collection updates one metric of each group, and the others catch up in this call.
        each.values(copy_state=False)
    return {name: module for name, module in root.named_modules() if isinstance(module, metric)}


def _states_of(metric: Any) -> States:
    return {name: getattr(metric, name) for name in (_UPDATES, *metric._defaults)}


def _is_stacked(metric: Any, name: str) -> bool:
    return metric._reductions.get(name, True) is None and isinstance(metric._defaults[name], Tensor)


def _merge_state(metric: Any, name: str, parts: list[States]) -> Any:
    values = [part[name] for part in parts]
    if name == _UPDATES:
        return sum(values)
    if _is_stacked(metric, name):
        earlier = [value for part in parts for value in part.get(_EARLIER + name, ())]
        return torch.stack(values + earlier)
    if not isinstance(values[0], Tensor):
        return list(itertools.chain.from_iterable(values))
    reduction = metric._reductions[name]
    kind = getattr(reduction, "__name__", "")
    if kind == "dim_zero_cat":
        return reduction(values)
    if kind == "dim_zero_mean":
        if all(value.equal(values[0]) for value in values):
            return values[0]
        raise ArgumentError(
            f"{type(metric).__name__} merges '{name}' by a mean over the ranks, which is not the "
            "mean over their samples. Declare a sum and a count in its place."
        )
    if kind == "dim_zero_sum":
        # Every rank has started from the default, which one process counts once.
        default = metric._defaults[name].to(values[0].device)
        return sum((value - default for value in values[1:]), values[0])
    return reduction(torch.stack(torch.broadcast_tensors(*values)))


def _merged(
    metrics: dict[str, Any], group: Group, label: str, *, to_host: bool = False
) -> dict[str, States]:
    """Collective. By each metric's name, without those that no rank has updated."""
    own = {name: _states_of(metric) for name, metric in metrics.items() if metric._update_count}
    kinds = {name: type(metric).__name__ for name, metric in metrics.items()}
    gathered = gather_by_rank(group, (kinds, own), label=label, to_host=to_host)
    for rank, (theirs, _) in enumerate(gathered):
        if theirs != gathered[0][0]:
            raise ArgumentError(
                f"expected the metrics {list(gathered[0][0].values())} on every rank, got "
                f"{list(theirs.values())} on rank {rank}. Pass the same ones."
            )
    merged = {}
    for path, metric in metrics.items():
        if parts := [states[path] for _, states in gathered if path in states]:
            names = [name for name in _states_of(metric) if not name.startswith(_EARLIER)]
            merged[path] = {name: _merge_state(metric, name, parts) for name in names}
    return merged


def _as_attributes(metric: Any, states: States) -> States:
    """A stack of one rank's value becomes that value, as in one process."""
    return {
        name: value[0] if _is_stacked(metric, name) and len(value) == 1 else value
        for name, value in states.items()
    }


def synchronize(metric: Any, group: Group) -> None:
    """Collective. Stands for the metric's own `sync`, which its `unsync` undoes."""
    # Through the host, since a program on the back end may have no other use for this group's link.
    try:
        merged = _merged({"": metric}, group, "", to_host=True).get("", {})
    except ArgumentError as error:
        raise_locally(f"{type(metric).__name__}.compute", error.cause)
    merged.pop(_UPDATES, None)
    metric._cache, metric._is_synced = metric._copy_state_dict(), True
    merged = merged if metric.device.type == "cpu" else to_device(merged, metric.device)
    for name, value in _as_attributes(metric, merged).items():
        setattr(metric, name, value)


def compute(root: Any, group: Group, label: str) -> Any:
    """Collective. What `root.compute()` would give had it seen all ranks' updates."""
    metrics = _metrics_in(root)
    merged = _merged(metrics, group, label)
    with contextlib.ExitStack() as stack:
        for path, metric in metrics.items():
            states = _as_attributes(metric, merged.get(path, {}))
            stack.enter_context(replaced(metric, **states, _to_sync=False, _computed=None))
        return root.compute()


class SavedMetric:
    """A metric in a checkpoint: what all ranks have seen, which a resume gives to rank 0."""

    def __init__(self, root: Any) -> None:
        self.root = root

    def state_dict(self, group: Group) -> dict[str, Any]:
        return {"merged": _merged(_metrics_in(self.root), group, "")}

    def load_state_dict(self, state: dict[str, Any], group: Group) -> None:
        if "merged" not in state:  # Earlier releases stored the metric's own state_dict.
            self.root.load_state_dict(state)
            return
        metrics = _metrics_in(self.root)
        for path, states in state["merged"].items():
            if path not in metrics or not states.keys() <= _states_of(metrics[path]).keys():
                raise ArgumentError(
                    f"expected the states of this {type(self.root).__name__}, got "
                    f"{sorted(states)}. Build the metric that was saved."
                )
        self.root.reset()
        for path, states in state["merged"].items() if group.rank == 0 else ():
            for name, value in states.items():
                _restore(metrics[path], name, value)


def _restore(metric: Any, name: str, value: Any) -> None:
    def place(item: Any) -> Any:
        return item.to(metric.device) if isinstance(item, Tensor) else item

    value = list(map(place, value)) if isinstance(value, list) else place(value)
    if _is_stacked(metric, name):
        value, *earlier = value.unbind()
        metric.add_state(_EARLIER + name, [], None)
        setattr(metric, _EARLIER + name, earlier)
    setattr(metric, name, value)


class _Muted:
    """Stands for a metric's `update` or `forward`, and keeps a filler out of its state."""

    def __init__(self, metric: Any, name: str) -> None:
        self.metric, self.name = metric, name
        self.plain = getattr(metric, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _core.is_filler():
            return self.plain(*args, **kwargs)
        # The other ranks have new state, so this one too must merge again in the next `compute`.
        for module in self.metric.modules():
            if hasattr(module, "_computed"):
                module._computed = None
        if self.name == "forward":
            # The state may hold the model's outputs, whose graph cannot be copied.
            held = tensors_in([vars(module) for module in self.metric.modules()])
            detached = {id(tensor): tensor.detach().clone() for tensor in held if tensor.grad_fn}
            return copy.deepcopy(self.metric, detached)(*args, **kwargs)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        # This runs before the copy has its attributes, and so finds the method of its class.
        return getattr, (self.metric, self.name)


def mute_for_fillers() -> Callable[[], None]:
    """Has every live metric ignore fillers. Returns the function that undoes it."""
    muted = contextlib.ExitStack()
    for metric, name in itertools.product(instances_of(*_classes()), ("update", "forward")):
        if not isinstance(vars(metric).get(name), _Muted):
            muted.enter_context(replaced(metric, **{name: _Muted(metric, name)}))
    return muted.close
