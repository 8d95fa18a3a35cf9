"""Runs a model whose frozen weights do not fit on the GPU."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support import memory
from lockstep._support.arguments import as_model, unwrapped
from lockstep._support.errors import ArgumentError
from lockstep._support.sharded_models import sharded_modules
from lockstep._support.signatures import collective
from lockstep._training.offloading import meta_models

Module = TypeVar("Module", bound=nn.Module)
Offload = bool | Mapping[str, Any]


@collective
def offload(
    model: Module,
    group: Group,
    *,
    max_device_bytes: float | None = None,
    weights: str | os.PathLike[str] | None = None,
    dtype: torch.dtype | None = None,
    exclude: str | Iterable[str] = (),
    ignore: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
) -> Module:
    """Collective. Puts a model on this rank's device, with its frozen weights in host memory.

    Each machine has one read-only copy of those weights. As many as fit stay on the GPU, and the
    others are copied there ahead of each use. That needs no collective call, so the ranks may run
    different layers. Results are those of the whole model on the GPU, bit for bit.

    It works in place, and returns the model. A model without any frozen parameter is frozen whole,
    to be evaluated or to get adapters.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    >>> _ = model[0].requires_grad_(False)
    >>> lockstep.offload(model, world)(torch.ones(4, device=world.device)).shape
    torch.Size([2])

    Args:
        max_device_bytes: The most that the frozen weights take on the GPU. By default a model stays
            there whole if a quarter of the GPU is then still free, and else gets half of the free
            memory.
        weights: Safetensors, as `load_weights` takes them. They fill a model on the meta device
            without a copy for each rank.
        dtype: The type of the floating-point weights, but for LoRA adapters.
        exclude: Parameters whose names start with one of these stay ordinary tensors on the GPU.
        ignore: As in `load_weights`. What is ignored in a meta model gets its initial values.
        rename: As in `load_weights`.
    """
    _require_loadable(model, weights, dtype, max_device_bytes)
    budget = None if max_device_bytes is None else int(max_device_bytes)
    options = {
        "weights": weights,
        "dtype": dtype,
        "max_device_bytes": budget,
        "exclude": _exclusions(model, exclude),
        "in_float32": meta_models.kept_in_float32(model, dtype),
        "free_host_bytes": memory.free_bytes(),
    }
    naming = {"ignore": _prefixes(ignore), "rename": dict(rename or {})}
    was_empty = all(parameter.is_meta for parameter in model.parameters())
    if weights is not None:
        meta_models.tie_weights(model)
        naming = meta_models.add_renamings(model, weights, **naming)
    with contextlib.ExitStack() as on_error:
        if all(parameter.requires_grad for parameter in model.parameters()):
            model.requires_grad_(False)
            on_error.callback(model.requires_grad_, True)
        stored = _core.offload_model(model, group._core, options, naming, "")
        on_error.pop_all()
    meta_models.initialize_rest(model)
    if weights is not None and was_empty:
        meta_models.finish_loading(model, weights)

    # For tests: streams on the CPU too, and fills the memory that a weight has left with NaN.
    is_debugged = os.environ.get("LOCKSTEP_DEBUG_OFFLOAD") == "1"
    if stored and (group.device.type != "cpu" or (is_debugged and budget)):
        budget = budget or _spare_bytes(model, stored, group.device)
        _core.stream_to(group.device, stored, budget, is_debugged)
        model.register_state_dict_post_hook(_take_from_store)  # type: ignore[no-untyped-call]
    model.to(group.device)
    group.barrier()
    return model


def offload_if(model: nn.Module, group: Group, choice: Offload) -> None:
    """Collective. Serves the `offload` option of a call that trains the model."""
    if choice is False:
        return
    options = {} if choice is True else choice
    _offload(model, group, options)
    offload(model, group, **options)


@collective
def _offload(model: nn.Module, group: Group, options: Any) -> None:
    if not isinstance(options, Mapping):
        raise ArgumentError(
            f"expected True, False or a dict of offload's options, got {options!r}. Write "
            'offload={"max_device_bytes": 8e9}, for example.'
        )
    if not sharded_modules(model) and all(each.requires_grad for each in model.parameters()):
        raise ArgumentError(
            "expected a model with frozen weights, got one that trains all of them. Add adapters "
            "or freeze layers first. For full fine-tuning, shard the model with fully_shard."
        )


def _prefixes(names: str | Iterable[str]) -> list[str]:
    """A name serves whether peft has wrapped the model yet or not."""
    listed = [names] if isinstance(names, str) else list(names)
    return [wrapper + name for wrapper in ("", "base_model.model.") for name in listed]


def _require_loadable(model: nn.Module, weights: object, dtype: Any, budget: float | None) -> None:
    if sharded_modules(model):
        raise ArgumentError(
            "expected a whole model, got a sharded one. Leave out either fully_shard or offload."
        )
    if not isinstance(as_model(model, allows_meta=True), nn.Module):
        raise ArgumentError("expected a torch.nn.Module, got a list of tensors. Pass the model.")
    empty = next((name for name, each in model.named_parameters() if each.is_meta), None)
    if empty and weights is None:
        raise ArgumentError(
            f"expected values for '{empty}', which is on the meta device, got no `weights`. Pass "
            "the folder of the model's safetensors, as from huggingface_hub.snapshot_download."
        )
    is_quantized = any(hasattr(each, "quant_state") for each in model.parameters())
    if dtype is not None and (is_quantized or not dtype.is_floating_point):
        raise ArgumentError(
            f"expected a floating-point dtype for a model that is not quantised, got {dtype}"
            f"{' for one that is' * is_quantized}. Leave `dtype` out."
        )
    if budget is not None and not 0 < budget < 2**63:
        raise ArgumentError(f"expected a positive max_device_bytes, got {budget}. Correct it.")


def _exclusions(model: nn.Module, exclude: str | Iterable[str]) -> set[str]:
    """The names of the parameters that stay ordinary. Any name of a tied one excludes it."""
    named = list(model.named_parameters(remove_duplicate=False))
    excluded: set[int] = set()
    for start in [exclude] if isinstance(exclude, str) else exclude:
        found = {id(each) for name, each in named if name.startswith(tuple(_prefixes(start)))}
        if not found:
            raise ArgumentError(
                f"expected the start of a parameter's name in `exclude`, got '{start}'. Write it "
                f"as named_parameters() does, which gives '{named[-1][0] if named else ''}'."
            )
        excluded |= found
    # cuDNN needs all weights of a recurrent layer in one piece of the GPU's memory.
    for layer in model.modules():
        excluded.update(map(id, layer.parameters() if isinstance(layer, nn.RNNBase) else ()))
    return {unwrapped(name) for name, each in named if id(each) in excluded}


def _spare_bytes(model: nn.Module, stored: list[Tensor], device: torch.device) -> int:
    """The default budget. What it leaves is for activations, whose size nothing tells yet."""
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    for tensor in *model.parameters(), *model.buffers():
        # A trainable parameter brings a gradient, and two moments of Adam's.
        copies = 3 * tensor.requires_grad + (tensor.device != device)
        free -= 0 if _core.is_offloaded(tensor) else copies * tensor.nbytes
    sizes = [weight.nbytes for weight in stored]
    return int(free if sum(sizes) <= free - total // 4 else max(free // 2, *sizes))


def _take_from_store(model: nn.Module, state: dict[str, Any], *context: object) -> None:
    """Gives a `state_dict` the weights where they are, so that any library can save them."""
    for name, value in state.items():
        if type(value) is Tensor and _core.is_offloaded(value):
            state[name] = _core.read_only_in_store(value)
