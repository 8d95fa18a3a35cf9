"""An optimizer with a part of its state on each rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from lockstep import _core
from lockstep._support.errors import ArgumentError, raise_locally
from lockstep._support.signatures import collective
from lockstep._training.algorithms import algorithm_of, groups_of, settings_of
from lockstep._training.data_parallel import DataParallel


class ShardedOptimizer(torch.optim.Optimizer):
    """SGD, Adam, AdamW, RMSprop or Adagrad, with 1/N of its state on each of N ranks.

    The weights are those that `optimizer_class(params, **defaults)` would give. Parameter groups
    and schedulers work as usual. Half and bfloat16 parameters are updated through float master
    weights. Making one is collective, and so is `step`. Save it with `Checkpoints`.
    Its `state` shows no tensors, and clearing that resets the optimizer, as it does any other.

    While it lives, a parameter's `grad` holds this rank's part of the gradient, and zeros
    elsewhere. Clip with `DataParallel.clip_grad_norm`: after any other edit, `step` raises.

    >>> model = torch.nn.Linear(2, 1)
    >>> parallel = lockstep.DataParallel(model, world)
    >>> optimizer = lockstep.ShardedOptimizer(parallel, model.parameters(), torch.optim.SGD, lr=0.1)
    >>> _ = parallel.backward(model(torch.ones(3, 2)).mean(), 3)
    >>> optimizer.step()

    Args:
        whole_gradients: Leaves the whole gradient on every rank, for code that reads or edits it.
    """

    _takes_parts = True

    @collective
    def __init__(
        self,
        parallel: DataParallel,
        params: ParamsT,
        optimizer_class: type[Optimizer],
        *,
        whole_gradients: bool = False,
        **defaults: Any,
    ) -> None:
        self._parallel = parallel
        self._group = parallel._group
        self._class = optimizer_class
        self._require_algorithm([defaults])
        # PyTorch's own constructor checks the options, and fills in the others.
        defaults = optimizer_class([torch.zeros(1)], **defaults).defaults
        super().__init__(params, defaults)
        self._algorithm = self._require_algorithm(self.param_groups)
        self._core = _core.Optimizer.sharded(
            parallel._core,
            self._algorithm,
            groups_of(self),
            settings_of(defaults),
            whole_gradients,
            "",
        )
        self._forget_cleared()

    def _forget_cleared(self) -> None:
        """A mark in `state` stands for each parameter's state in the core, so it can be cleared."""
        kept_by_core = {"step", *self._core.quantities()}
        for group in self.param_groups:
            for parameter in group["params"]:
                if not (state := self.state.get(parameter)):
                    self._core.forget(parameter)
                    self.state[parameter] = {"is_sharded": True}
                elif not kept_by_core.isdisjoint(state):
                    raise ArgumentError(
                        f"expected no values in `state`, got {sorted(kept_by_core & set(state))}, "
                        "which would have no effect. To reset a parameter, call state[p].clear()."
                    )

    def _require_algorithm(self, groups: list[dict[str, Any]]) -> str:
        algorithm = algorithm_of(self._class, groups)
        is_coupled = any(group.get("decoupled_weight_decay") is False for group in groups)
        is_differentiable = any(group.get("differentiable") for group in groups)
        if algorithm is None or is_differentiable or (algorithm == "AdamW" and is_coupled):
            raise ArgumentError(
                "expected the class torch.optim.SGD, Adam, AdamW, RMSprop or Adagrad, without "
                "`maximize` or `differentiable` and with one kind of weight decay, got "
                f"{getattr(self._class, '__name__', 'an instance')} with other options. Only those "
                "are known to work on parts of a parameter. Use the optimizer unsharded."
            )
        return algorithm

    @collective
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective, so idle ranks call it too. Afterwards every rank has all the new weights."""
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._require_algorithm(self.param_groups) != self._algorithm:
            raise ArgumentError("its kind of weight decay was changed. Make a new optimizer.")
        self._forget_cleared()
        self._core.assign(groups_of(self), [])
        self._core.step()
        return loss

    @property
    def _step_supports_amp_scaling(self) -> NoReturn:
        """A `GradScaler` asks this before it steps."""
        cause = "a GradScaler would see an overflow on one rank only, which has only a part."
        raise_locally("ShardedOptimizer", f"{cause} Give DataParallel a `loss_scaling` instead.")

    def _refuse_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise_locally(
            "ShardedOptimizer",
            "a state_dict holds one process's state, and this rank has only a part. "
            "Use lockstep.Checkpoints.",
        )

    state_dict = load_state_dict = __getstate__ = _refuse_state
