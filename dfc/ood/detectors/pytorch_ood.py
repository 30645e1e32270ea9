"""The detectors of the library pytorch-ood, as dfc's own."""

import inspect
from typing import Any

from torch import Tensor, nn

from dfc.common.extras import require
from dfc.errors import DfcError
from dfc.ood.detector import Detector
from dfc.ood.features import Features, head_of, required

_HEAD_ARGUMENTS = {"head", "w", "b"}
_NETWORK_ARGUMENTS = {"model", "encoder", "backbone"}


class PytorchOOD(Detector):
    """Any pytorch-ood detector that works on pooled features or on logits. It runs on the CPU and is not saved.

    Args:
        name: The class in `pytorch_ood.detector`, such as ViM, fDBD or GEN.
        options: Its own arguments; the network and the linear head are filled in.

    Raises:
        DfcError: If pytorch-ood is missing, has no such detector, or does not take these options.

    Example:
        table = evaluate(train, val, test, {"night": night}, ["gen"], custom={"gen": PytorchOOD("GEN")})
    """

    def __init__(self, name: str, options: dict[str, Any] | None = None) -> None:
        super().__init__()
        require(name, "pytorch-ood>=0.4,<0.5")
        import pytorch_ood.detector

        self.options = options or {}
        self.detector_class: Any = getattr(pytorch_ood.detector, name, None)
        inputs = [kind for kind in ("logits", "features") if hasattr(self.detector_class, f"predict_{kind}")]
        if self.detector_class is None or not inputs:
            raise DfcError(f"pytorch-ood has no detector {name!r} that works on pooled features or on logits.")
        self.input = inputs[0]
        signature = inspect.signature(self.detector_class)
        self.supplied = (_HEAD_ARGUMENTS | _NETWORK_ARGUMENTS) & signature.parameters.keys()
        self.reads = [self.input, *(["head"] if self.supplied & _HEAD_ARGUMENTS else [])]
        try:
            signature.bind(**dict.fromkeys(self.supplied), **self.options)
        except TypeError as error:
            raise DfcError(f"The options {self.options} do not suit pytorch-ood's {name}: {error}.") from error

    def fit(self, train: Features, val: Features) -> None:
        """Build pytorch-ood's detector, and fit it on `train`."""
        arguments: dict[str, Any] = dict.fromkeys(_NETWORK_ARGUMENTS)
        if self.supplied & _HEAD_ARGUMENTS:
            weight, bias = (tensor.cpu() for tensor in head_of(train))
            head = nn.Linear(weight.shape[1], len(weight)).requires_grad_(False)
            head.load_state_dict({"weight": weight, "bias": bias})
            arguments |= {"head": head, "w": weight, "b": bias}
        self.fitted = self.detector_class(**{name: arguments[name] for name in self.supplied}, **self.options)
        getattr(self.fitted, f"fit_{self.input}")(self._input(train), required(train.labels, "labels").cpu())

    def forward(self, batch: Features) -> Tensor:
        """Its score for each image."""
        return getattr(self.fitted, f"predict_{self.input}")(self._input(batch)).to(batch.features.device)

    def _input(self, record: Features) -> Tensor:
        return record.space(self.input).cpu()
