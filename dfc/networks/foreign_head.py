"""Which nn.Linear makes a user's logits, found by experiment: overwrite a layer's output, and watch the module's."""

import logging
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dfc.errors import DfcError
from dfc.networks.foreign_input import call

log = logging.getLogger(__name__)

_STEP = 4.0  # a power of two, so that an untouched output gives a scale of exactly 1
_MOST_CANDIDATES = 8  # each costs a pass


class Use(NamedTuple):
    """One call of a layer, which a module may call several times."""

    layer: str
    turn: int


@dataclass(frozen=True, eq=False)
class FoundHead:
    """The logits are `scale` × the layer's output + `shift`, which covers a temperature and one logit made two."""

    use: Use
    scale: Tensor  # [C]
    shift: Tensor  # [C]
    is_squashed: bool = False  # the module returns probabilities, so the logits are taken before that step

    def read(self, module: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The features and the logits, in float32."""
        layer, seen = module.get_submodule(self.use.layer), []

        def record(_: nn.Module, arguments: tuple, named: dict, output: Tensor) -> None:
            seen.append((arguments[0] if arguments else named["input"], output.clone()))

        with layer.register_forward_hook(record, with_kwargs=True):
            logits = call(module, inputs)
        if len(seen) <= self.use.turn:
            raise DfcError(f"{type(module).__name__} must make its logits with {self.use.layer!r} for every image.")
        features, output = seen[self.use.turn]
        if self.is_squashed:
            logits = output.flatten(1)
        if logits.shape[1] == 1:
            logits = functional.pad(logits, (1, 0))  # softmax([0, z]) is [1 − σ(z), σ(z)]
        return features.flatten(1).float(), logits.float()

    def as_linear(self, module: nn.Module) -> nn.Linear:
        """A layer that maps the features to the logits, made from the module's present weights."""
        layer = module.get_submodule(self.use.layer)
        assert isinstance(layer, nn.Linear)
        weight = layer.weight.detach().float()
        bias = 0 if layer.bias is None else layer.bias.detach().float()
        scale, shift = self.scale.to(weight.device), self.shift.to(weight.device)
        head = nn.Linear(layer.in_features, len(scale), device="meta")  # which draws no random numbers
        head.weight = nn.Parameter(scale[:, None] * weight, requires_grad=False)
        head.bias = nn.Parameter(scale * bias + shift, requires_grad=False)
        return head


def find_head(module: nn.Module, inputs: Tensor) -> FoundHead:
    """`inputs` are four or more different images."""
    name = type(module).__name__
    output, widths = _run(module, inputs)
    classes = output.shape[1]
    fitting = [use for use in reversed(widths) if widths[use] == classes or (widths[use], classes) == (1, 2)]
    for use in fitting[:_MOST_CANDIDATES]:
        if head := _try(module, inputs, [use], widths[use]):
            log.info(f"The head of {name} is its layer {use.layer!r}.")
            return head
    last_two = [use for use in fitting if widths[use] == classes][:2]
    if len(last_two) == 2 and (head := _try(module, inputs, last_two, classes)):  # as in distilled transformers
        log.warning(f"{name} averages two heads. Detectors that read features or a head see {head.use.layer!r} alone.")
        return head
    problem = f"The {classes} outputs of {name} are not those of one of its nn.Linear layers, even scaled and shifted."
    if not fitting or classes == 1 or widths[fitting[0]] != classes:
        raise DfcError(f"{problem} Give the part of the model that ends with the nn.Linear that makes the logits.")
    log.warning(f"{problem} They are used as logits unchanged, and the input of {fitting[0].layer!r} as the features.")
    return FoundHead(fitting[0], torch.ones(classes), torch.zeros(classes))


def last_registered(module: nn.Module) -> FoundHead:
    """The head as guards of format version 1 took it, with the module's output as the logits whatever it is."""
    name, layer = [(name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Linear)][-1]
    return FoundHead(Use(name, -1), torch.ones(layer.out_features), torch.zeros(layer.out_features))


def _try(module: nn.Module, inputs: Tensor, uses: list[Use], width: int) -> FoundHead | None:
    """The first two rows measure a scale and a shift, and the others test them."""
    planted = 3 * torch.randn(len(inputs), width, generator=torch.Generator().manual_seed(0))
    planted[0], planted[1] = 0, _STEP
    planted[2:, 0] = torch.linspace(-3, 1.5, len(inputs) - 2)  # both signs, even for one logit
    output, _ = _run(module, inputs, uses, planted)
    tolerance = max(1e-4, 8 * torch.finfo(output.dtype).eps, 8 * torch.finfo(inputs.dtype).eps)
    output = output.float().cpu()
    shift, scale = output[0], (output[1] - output[0]) / _STEP
    error = (output - (scale * planted + shift)).abs().max()
    if error < tolerance * _STEP * scale.abs().max():
        return _with_two_logits(uses[0], scale, shift)
    if _is_squashing(output, planted, tolerance):
        return _with_two_logits(uses[0], torch.ones(width), torch.zeros(width), is_squashed=True)
    return None


def _with_two_logits(use: Use, scale: Tensor, shift: Tensor, *, is_squashed: bool = False) -> FoundHead:
    if len(scale) == 1:
        scale, shift = functional.pad(scale, (1, 0)), functional.pad(shift, (1, 0))
    return FoundHead(use, scale, shift, is_squashed)


def _is_squashing(output: Tensor, planted: Tensor, tolerance: float) -> bool:
    squashed = [planted.sigmoid()]
    if planted.shape[1] > 1:  # of one logit they are constants, which a layer that changes nothing could match
        squashed += [planted.softmax(dim=1), planted.log_softmax(dim=1)]
    return output.shape == planted.shape and any(torch.allclose(output, s, tolerance, tolerance) for s in squashed)


def _run(
    module: nn.Module, inputs: Tensor, overwritten: Collection[Use] = (), planted: Tensor | None = None
) -> tuple[Tensor, dict[Use, int]]:
    """The output, and in order of use the widths of the layers that gave one row for each image."""
    turns: Counter[str] = Counter()
    widths = {}

    def watch(name: str, _layer: nn.Module, _arguments: tuple, output: Tensor) -> Tensor:
        use = Use(name, turns[name])
        turns[name] += 1
        if len(output) == len(inputs) and output.numel() == len(inputs) * output.shape[-1]:
            widths[use] = output.shape[-1]
        if planted is not None and use in overwritten:
            return planted.to(output, copy=True).reshape(output.shape)
        return output

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
        return call(module, inputs.clone()), widths
