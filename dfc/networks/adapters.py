"""Low-rank adapters (LoRA; Hu et al. 2021) on frozen linear layers."""

import math
import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfc.errors import DfcError

PEFT_CONFIG = "adapter_config.json"
_PEFT_KEY = re.compile(r"\.(base_layer|modules_to_save|lora_(embedding_)?[AB])(\.|$)")  # every kind has `base_layer`


class AdaptedLinear(nn.Module):
    """y = (W + up · down) x + b. `up` starts at zero, so the layer starts as it was."""

    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen.requires_grad_(False)
        bound = 1 / math.sqrt(frozen.in_features)  # as nn.Linear starts
        self.lora_down = nn.Parameter(torch.empty(rank, frozen.in_features).uniform_(-bound, bound))
        self.lora_up = nn.Parameter(torch.zeros(frozen.out_features, rank))

    @property
    def weight(self) -> Tensor:
        """With the adapter merged. Some of timm's attention layers read it, and never call the layer."""
        return self.frozen.weight + self.lora_up @ self.lora_down

    @property
    def bias(self) -> Tensor | None:
        return self.frozen.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return functional.linear(inputs, self.weight, self.bias)
        # Through the merged weight, the backward pass would compute a gradient of the frozen one's full size.
        rows = inputs.flatten(0, -2)
        outputs = self.frozen(rows)
        outputs.addmm_(rows @ self.lora_down.T, self.lora_up.T.to(outputs.dtype))
        return outputs.unflatten(0, inputs.shape[:-1])


def add_adapters(module: nn.Module, rank: int) -> None:
    """To every linear layer in it."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear):
            module.set_submodule(name, AdaptedLinear(layer, rank))


def peft_refusal(source: object) -> DfcError:
    """Without its adapters, the network would load and be the untuned one."""
    return DfcError(
        f"{source} holds PEFT adapters, such as LoRA's, which dfc does not merge. Merge them, and name the result: "
        "`model.merge_and_unload().save_pretrained(new_folder)`, or save that model's `state_dict()`."
    )


def has_peft_adapters(keys: Iterable[str]) -> bool:
    """Whether a state dict is of a model that PEFT has wrapped, or of its adapters alone."""
    return any(map(_PEFT_KEY.search, keys))


def merge_adapters(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state of the same network without adapters, which gives the same outputs."""
    merged = dict(state)
    for layer in [key.removesuffix("lora_up") for key in state if key.endswith(".lora_up")]:
        if {f"{layer}frozen.weight", f"{layer}lora_down"} <= state.keys():  # not another library's adapter
            change = merged.pop(f"{layer}lora_up") @ merged.pop(f"{layer}lora_down")
            merged[f"{layer}weight"] = merged.pop(f"{layer}frozen.weight") + change
            if f"{layer}frozen.bias" in state:
                merged[f"{layer}bias"] = merged.pop(f"{layer}frozen.bias")
    return merged
