"""Finding pretrained weights. There is no fallback: a network that should be pretrained never starts at random."""

from pathlib import Path

from dfc.errors import DfcError
from dfc.networks import dinov2, hub
from dfc.networks.names import is_built_in, timm_config

_FILES = ("model.safetensors", "pytorch_model.bin")
_ADVICE = "name a local file with --model.weights (the filter's with --ood.filter_weights)"


def find_weights(name: str, local_file: str | None = None) -> Path:
    """The one file that holds the weights of `name`. `local_file`, a file or a model's folder, replaces them."""
    if local_file is None:
        location = _published_at(name)
    else:
        location = Path(local_file).expanduser()
        if location.is_file():
            return location
        if not location.is_dir():
            raise DfcError(f"The weights file {local_file} for {name} does not exist.")
    if isinstance(location, Path) and (location / f"{_FILES[0]}.index.json").exists():
        raise DfcError(f"The weights in {location} are in shards. Save them as one file, with a larger max_shard_size.")
    return hub.fetch(location, *_FILES, advice=_ADVICE)


def _published_at(name: str) -> Path | str:
    if not is_built_in(name):
        return hub.location_of(name)
    repository = name if name == dinov2.NAME else timm_config(name).hf_hub_id
    if not repository:
        raise DfcError(f"timm has no published weights for {name}; {_ADVICE}.")
    return repository
