"""The names that need no description from elsewhere: timm's own, and DINOv2's."""

import re
from pathlib import Path

import timm

from dfc.errors import DfcError
from dfc.networks import dinov2


def is_built_in(name: str) -> bool:
    """False for a hub repository or a folder. A bare word that is neither is taken for a mistyped timm name."""
    if name == dinov2.NAME:
        return True
    if re.search(r"[/\\:]", name):
        return False
    return timm.is_model(name) or not (name and Path(name).is_dir())


def timm_name(name: str) -> str:
    """What timm calls a built-in name."""
    return dinov2.TIMM_ARCHITECTURE if name == dinov2.NAME else name


def timm_config(name: str) -> timm.models.PretrainedCfg:
    """timm's record of a built-in name."""
    try:
        config = timm.get_pretrained_cfg(timm_name(name))
    except RuntimeError as error:  # an unknown tag
        raise DfcError(f"timm does not know the model {name!r}: {error}") from error
    if config is None:
        raise DfcError(f"timm does not know the model {name!r}. `timm.list_pretrained()` lists the names.")
    return config
