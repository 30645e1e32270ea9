"""Finding pretrained weights. There is no fallback: a network that should be pretrained never starts at random."""

import contextlib
import pickle
from pathlib import Path

import huggingface_hub
import timm
import torch
from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dfc.errors import DfcError
from dfc.networks import dinov2

_FILE = "model.safetensors"


def timm_name(name: str) -> str:
    return dinov2.TIMM_ARCHITECTURE if name == dinov2.NAME else name


def timm_config(name: str) -> timm.models.PretrainedCfg:
    try:
        config = timm.get_pretrained_cfg(timm_name(name))
    except RuntimeError as error:  # an unknown tag
        raise DfcError(f"timm does not know the model {name!r}: {error}") from error
    if config is None:
        raise DfcError(f"timm does not know the model {name!r}. `timm.list_pretrained()` lists the names.")
    return config


def find_weights(name: str, local_file: str | None = None) -> Path:
    if local_file is not None:
        if not Path(local_file).expanduser().is_file():
            raise DfcError(f"The weights file {local_file} for {name} does not exist.")
        return Path(local_file).expanduser()
    repository = name if name == dinov2.NAME else timm_config(name).hf_hub_id
    advice = "name a local file with --model.weights (the filter's with --ood.filter_weights)"
    if not repository:
        raise DfcError(f"timm has no published weights for {name}; {advice}.")
    with contextlib.suppress(OSError):  # not cached yet
        return Path(huggingface_hub.hf_hub_download(repository, _FILE, local_files_only=True))
    address = huggingface_hub.hf_hub_url(repository, _FILE)
    try:
        # One quick request first: the download itself retries a dead connection for minutes.
        huggingface_hub.get_hf_file_metadata(address, timeout=10)
        return Path(huggingface_hub.hf_hub_download(repository, _FILE))
    except Exception as error:  # the hub client passes on its HTTP library's errors
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise DfcError(
            f"The weights of {name} are not in {constants.HF_HUB_CACHE} and could not be downloaded ({reason}).\n"
            f"Get {address} and {advice}."
        ) from error


def read_weights(file: Path) -> dict[str, Tensor]:
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        return dict(torch.load(file, map_location="cpu", weights_only=True))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, TypeError, ValueError) as error:
        raise DfcError(f"{file} is damaged, or is not a file of weights.") from error
