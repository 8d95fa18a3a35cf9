"""What `from_pretrained` and peft do for a model on the meta device, beside copying weights."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _core
from lockstep._support.arguments import unwrapped
from lockstep._support.errors import ArgumentError


def _pretrained_part(model: nn.Module) -> Any:
    """The outermost module that is a model of transformers; None if there is none."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return next((module for module in model.modules() if isinstance(module, base)), None)


def _tensors_of(model: nn.Module, *, recurse: bool = True) -> dict[str, Tensor]:
    """A tied tensor is there under each of its names."""
    return dict(
        [*model.named_parameters("", recurse, False), *model.named_buffers("", recurse, False)]
    )


def tie_weights(model: nn.Module) -> None:
    """accelerate's `init_empty_weights` loses the ties, and a file has one name of a tied pair."""
    pretrained = _pretrained_part(model)
    if pretrained is None or hasattr(model, "peft_config"):  # peft may have replaced tied modules.
        return
    if all(each.is_meta for each in pretrained.parameters()):
        pretrained.tie_weights()


def kept_in_float32(model: nn.Module, dtype: torch.dtype | None) -> set[str]:
    """The tensors that transformers does not put in half precision, since they would overflow."""
    pretrained = _pretrained_part(model)
    patterns = pretrained._get_dtype_plan(dtype) if pretrained is not None and dtype else ()
    expressions = [pattern.replace("*", ".*") for pattern in patterns]
    names = map(unwrapped, _tensors_of(model))
    return {name for name in names if any(re.search(each, name) for each in expressions)}


def finish_loading(model: nn.Module, weights: str | os.PathLike[str]) -> None:
    """`from_pretrained` gives a model in evaluation mode, with the folder's options to generate."""
    if (pretrained := _pretrained_part(model)) is None:
        return
    for name, module in pretrained.named_modules():
        module.training = module.training and "lora_" in name
    folder = Path(weights) if Path(weights).is_dir() else Path(weights).parent
    if pretrained.can_generate() and (folder / "generation_config.json").exists():
        pretrained.generation_config = type(pretrained.generation_config).from_pretrained(folder)


def add_renamings(
    model: nn.Module, weights: str | os.PathLike[str], ignore: Any, rename: Any
) -> dict[str, Any]:
    """Adds the names that transformers changes or drops when it reads a published file."""
    if (pretrained := _pretrained_part(model)) is None:
        return {"ignore": ignore, "rename": rename}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms = get_model_conversion_mapping(pretrained)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    dropped = pretrained._keys_to_ignore_on_load_unexpected or ()
    own_names = pretrained.state_dict().keys()
    # `initialize_rest` fills these from their originals, which may be tied to other tensors.
    copies = [unwrapped(name) for name in _tensors_of(model) if ".modules_to_save." in name]
    ignore, renamed = [*ignore, *copies], {}
    for name in _core.names_in_files(weights):
        if name in own_names or name.startswith((*ignore, *rename)):
            continue
        renamed[name], converter = rename_source_key(name, renamings, converters)
        if converter is not None:
            raise ArgumentError(
                f"expected the model's tensors in the files, got '{name}', which transformers "
                "joins or reshapes as it loads. Load the model with from_pretrained, and offload "
                "it without `weights`."
            )
        if renamed[name] not in own_names and any(re.search(each, name) for each in dropped):
            ignore.append(name)
    return {"ignore": ignore, "rename": {**renamed, **rename}}


@torch.no_grad()
def initialize_rest(model: nn.Module) -> None:
    """Gives initial values to what no file had: adapters, new heads, computed buffers."""
    tensors = _tensors_of(model)
    empty = {name: tensor for name, tensor in tensors.items() if tensor.is_meta}
    if not empty:
        return
    for tensor in empty.values():
        unset = torch.nan if tensor.is_floating_point() else 0
        _core.repoint(tensor, torch.full_like(tensor, unset, device="cpu"))
    versions = {id(tensor): tensor._version for tensor in empty.values()}

    def is_unset(tensor: Tensor) -> bool:
        if id(tensor) not in versions or tensor.numel() == 0:
            return False
        if tensor.is_floating_point():
            return bool(tensor.isnan().any())
        return tensor._version == versions[id(tensor)]

    _reset_adapters(model, is_unset)
    if (pretrained := _pretrained_part(model)) is not None:
        for tensor in tensors.values():
            vars(tensor)["_is_hf_initialized"] = not is_unset(tensor)
        for module in pretrained.modules():
            own = _tensors_of(module, recurse=False).values()
            module._is_hf_initialized = not any(map(is_unset, own))
        pretrained.initialize_weights()
    for module in model.modules():
        own = _tensors_of(module, recurse=False).values()
        if own and all(map(is_unset, own)) and hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
    for name, tensor in _tensors_of(model).items():
        if is_unset(tensor):
            raise ArgumentError(
                f"expected values for '{name}', which is on the meta device, got none in the files "
                "or from its module. Build the model under accelerate.init_empty_weights(), which "
                "keeps the values of buffers, and add adapters after offload."
            )


def _reset_adapters(model: nn.Module, is_unset: Any) -> None:
    """peft moves a new adapter to its layer's device, and the meta device drops its values."""
    for adapter, config in getattr(model, "peft_config", {}).items():
        style = getattr(config, "init_lora_weights", None)
        for layer in model.modules() if style in (True, "gaussian") else ():
            own = (each for name, each in layer.named_parameters() if f".{adapter}." in f"{name}.")
            if hasattr(layer, "reset_lora_parameters") and any(map(is_unset, own)):
                layer.reset_lora_parameters(adapter, style)  # type: ignore[operator]
    tensors = _tensors_of(model)
    for name, tensor in tensors.items():
        # The copy of a module that an adapter trains whole starts as the original does.
        original = re.sub(r"\.modules_to_save\.[^.]+", ".original_module", name)
        if is_unset(tensor) and original != name:
            tensor.copy_(tensors[original])
        elif is_unset(tensor) and "lora_" in name:
            raise ArgumentError(
                f"expected an adapter that can start without the model's values, got '{name}' on "
                "the meta device. Offload the model first, and then add the adapter."
            )
