"""What a hub repository or a model's folder says about its network, as plain values that rebuild it offline.

The dictionaries are stored in checkpoints and guards. `library` is "timm" or "transformers", and `inputs` has the
fields of `Inputs`; the other keys belong to that library's module.
"""

import json
from typing import Any

from dfc.common.extras import require
from dfc.errors import DfcError
from dfc.networks import hub, timm_models
from dfc.networks.names import is_built_in


def describe(name: str) -> dict[str, Any] | None:
    """None for a name that timm can build by itself."""
    if is_built_in(name):
        return None
    location = hub.location_of(name)
    file = hub.fetch(location, "config.json", advice="the model's other files, and name their folder instead")
    try:
        config = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise DfcError(f"{file} is damaged ({error}). Save or download the model again.") from error
    if "architecture" in config:
        return timm_models.describe(config)
    if "model_type" not in config:
        raise DfcError(f"{name} is not a timm or a transformers model: its config.json names no architecture.")
    require(name, "transformers")
    from dfc.networks import transformers_models

    return transformers_models.describe(name, location, config)
