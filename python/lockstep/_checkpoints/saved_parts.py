"""Python's optimizers, schedulers, generators and transient buffers as parts of a checkpoint.

What C++ has too goes through the core's own form, so that either language resumes it. The rest is
an object of the checkpoint, which a program in C++ neither writes nor needs.
"""

from __future__ import annotations

import random
import zlib
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support.errors import ArgumentError, type_name
from lockstep._training.algorithms import algorithm_of, groups_of, options_of
from lockstep._training.sharded_optimizer import ShardedOptimizer
from lockstep_backend.torch_internals import transient_buffers


class Stateful(Protocol):
    """Either method may also take a `group`, as those of a metric do."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any: ...
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any: ...


class Part:
    """Holds the state that a resume has read until all of the checkpoint has been accepted."""

    loaded: dict[str, Any] | None = None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state


class SavedOptimizer(Part):
    def __init__(self, optimizer: torch.optim.Optimizer, names: dict[Tensor, str]) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ArgumentError(
                f"expected a torch.optim.Optimizer, got {type_name(optimizer)}. "
                "List it in `objects`."
            )
        self.optimizer = optimizer
        self.names = names
        kind = type(optimizer)
        algorithm = algorithm_of(kind, optimizer.param_groups)
        self.is_sharded = isinstance(optimizer, ShardedOptimizer)
        self.is_opaque = algorithm is None and not self.is_sharded
        name = algorithm or f"{kind.__module__.partition('.')[0]}.{kind.__qualname__}"
        self.core = (
            optimizer._core
            if isinstance(optimizer, ShardedOptimizer)
            else _core.Optimizer.external(name)
        )

    def give_to_core(self, *, with_state: bool) -> None:
        if isinstance(self.optimizer, ShardedOptimizer):
            self.optimizer._forget_cleared()
        quantities = self.core.quantities()
        states = []
        for parameter, state in self.optimizer.state.items() if with_state else ():
            tensors = {name: state[name] for name in quantities if state.get(name) is not None}
            if tensors:
                states.append((parameter, int(state["step"]) if "step" in state else None, tensors))
        self.core.assign(groups_of(self.optimizer), states)

    def state_dict(self) -> dict[str, Any]:
        if self.is_opaque:
            return {"whole": self.optimizer.state_dict(), "order": self._order()}
        # What hooks keep beside the algorithm's own state.
        known = {"step", "is_sharded", *self.core.quantities()}
        extras = {
            self.names[parameter]: extra
            for parameter, state in self.optimizer.state.items()
            if (extra := {name: value for name, value in state.items() if name not in known})
        }
        return {"options": list(map(_options, self.optimizer.param_groups)), "extras": extras}

    def commit(self) -> None:
        groups, states = self.core.contents()
        for parameters, _ in groups[len(self.optimizer.param_groups) :]:
            self.optimizer.add_param_group({"params": parameters})
        if self.is_opaque:
            self._load_whole(self.loaded or {})
            return
        for number, group in enumerate(self.optimizer.param_groups):
            saved = self.loaded["options"][number] if self.loaded else None
            for name, value in (saved or options_of(groups[number][1], group)).items():
                if isinstance(group.get(name), Tensor):
                    group[name].fill_(float(value))
                else:
                    group[name] = value
        if not self.is_sharded:
            self._load_moments(states)
            return
        for group in self.optimizer.param_groups:
            self.optimizer.state.update({each: {"is_sharded": True} for each in group["params"]})

    def _order(self) -> list[list[str]]:
        groups = self.optimizer.param_groups
        return [[self.names.get(tensor, "") for tensor in group["params"]] for group in groups]

    def _load_whole(self, loaded: dict[str, Any]) -> None:
        # A state_dict goes by position, and the program may list the parameters in another order.
        groups = loaded["whole"]["param_groups"]
        for group, saved, now in zip(groups, loaded["order"], self._order(), strict=True):
            if saved != now:
                index_of = dict(zip(saved, group["params"], strict=True))
                group["params"] = [index_of[name] for name in now]
        self.optimizer.load_state_dict(loaded["whole"])

    def _load_moments(self, states: list[tuple[Tensor, int | None, dict[str, Tensor]]]) -> None:
        whole = self.optimizer.state_dict()
        index_of = {
            parameter: index
            for own, listed in zip(self.optimizer.param_groups, whole["param_groups"], strict=True)
            for parameter, index in zip(own["params"], listed["params"], strict=True)
        }
        whole["state"] = {}
        for parameter, step, tensors in states:
            if step == 0:  # Only Adagrad has state before its first step.
                start = self.optimizer.defaults["initial_accumulator_value"]
                tensors["sum"].fill_(complex(start, start) if parameter.is_complex() else start)
            if step is not None:
                dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
                tensors["step"] = torch.tensor(step, dtype=dtype)
            whole["state"][index_of[parameter]] = tensors
        extras = self.loaded["extras"] if self.loaded else {}
        for parameter, index in index_of.items():
            if extra := extras.get(self.names[parameter]):
                whole["state"].setdefault(index, {}).update(extra)
        self.optimizer.load_state_dict(whole)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the options that choose an implementation, which the resuming program chooses."""
    own = ("params", "param_names", "foreach", "fused", "capturable")
    return {name: value for name, value in group.items() if name not in own}


class SavedScheduler(Part):
    def __init__(self, scheduler: Stateful) -> None:
        if not hasattr(scheduler, "state_dict"):
            raise ArgumentError(f"expected a scheduler, got {type_name(scheduler)}. Leave it out.")
        self.scheduler: Any = scheduler

    @property
    def steps(self) -> int:
        return max(int(getattr(self.scheduler, "last_epoch", 0)), 0)

    def state_dict(self) -> dict[str, Any]:
        return {"class": type(self.scheduler).__name__, "state": self.scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["class"] != (own := type(self.scheduler).__name__):
            raise ArgumentError(
                f"expected the state of a {own}, got that of a {state['class']}. Build the "
                "scheduler that was saved, or list none to resume without."
            )
        super().load_state_dict(state)

    def commit(self, steps: int) -> None:
        if self.loaded:
            self.scheduler.load_state_dict(self.loaded["state"])
            return
        # A scheduler of LibTorch has only its count.
        self.scheduler.last_epoch = steps
        self.scheduler._last_lr = [group["lr"] for group in self.scheduler.optimizer.param_groups]


class SavedGenerators(Part):
    """The generators of `random` and NumPy. The core saves PyTorch's."""

    def __init__(self, group: Group) -> None:
        self.rank, self.ranks = group.rank, group.size

    def state_dict(self) -> dict[str, Any]:
        numpy = np.random.get_state(legacy=False)
        return {"ranks": self.ranks, "random": random.getstate(), "numpy": numpy}

    def commit(self) -> None:
        # On another number of ranks, all are given rank 0's stream, which only that rank may take.
        if self.loaded and (self.loaded["ranks"] == self.ranks or self.rank == 0):
            random.setstate(self.loaded["random"])
            np.random.set_state(self.loaded["numpy"])


class SavedTransients(Part):
    """The buffers that a `state_dict` leaves out, as far as they have changed since this was made.

    The others follow from the model's code, and may be large, as a causal mask is.
    """

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.modules = modules
        self.at_start = {key: _checksum(buffer) for key, buffer in self.buffers().items()}

    def buffers(self) -> dict[str, Tensor]:
        return {
            f"{path}.{name}": buffer
            for path, module in self.modules.items()
            for name in transient_buffers(module)
            if (buffer := getattr(module, name, None)) is not None
            and buffer.layout == torch.strided
        }

    def state_dict(self) -> dict[str, Any]:
        buffers = self.buffers().items()
        return {key: each for key, each in buffers if _checksum(each) != self.at_start.get(key)}

    @torch.no_grad()
    def commit(self, device: torch.device) -> None:
        for key, saved in (self.loaded or {}).items():
            path, _, name = key.rpartition(".")
            module = self.modules.get(path)
            if module is None or name not in transient_buffers(module):
                continue
            own = getattr(module, name)
            if own is not None and own.shape == saved.shape:
                own.copy_(saved)
            else:
                setattr(module, name, saved.to(device if own is None else own.device))


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
