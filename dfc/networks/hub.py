"""The files of a published model: from a local folder, the Hugging Face cache, or the hub, in that order."""

import contextlib
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from dfc.errors import DfcError
from dfc.networks.adapters import PEFT_CONFIG, peft_refusal

_SCHEME = re.compile(r"^(hf[-_]hub|local-dir):")


def location_of(name: str) -> Path | str:
    """The local folder that `name` means, or else its repository on the hub."""
    location = _SCHEME.sub("", name)
    if not name.startswith(("hf-hub:", "hf_hub:")) and Path(location).expanduser().is_dir():
        return Path(location).expanduser()
    if name.startswith("local-dir:") or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", location):
        raise DfcError(f"{name!r} is neither a model's folder nor a name such as resnet18 or microsoft/resnet-50.")
    return location


def fetch(location: Path | str, *files: str, advice: str) -> Path:
    """The first of `files` that the model has. `advice` ends the sentence that says how to do without the hub."""
    if isinstance(location, Path):
        if (location / PEFT_CONFIG).exists():
            raise peft_refusal(location)
        for file in files:
            if (location / file).is_file():
                return location / file
        raise DfcError(f"{location} has no {' or '.join(files)}. Write the model there with `save_pretrained`.")
    if isinstance(huggingface_hub.try_to_load_from_cache(location, PEFT_CONFIG), str):
        raise peft_refusal(location)
    for file in files:
        with contextlib.suppress(OSError):  # not cached yet
            return Path(huggingface_hub.hf_hub_download(location, file, local_files_only=True))
    if _is_published(location, PEFT_CONFIG):
        raise peft_refusal(location)
    errors = []
    for file in files:
        try:
            # One quick request first: the download itself retries a dead connection for minutes.
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(location, file), timeout=10)
            return Path(huggingface_hub.hf_hub_download(location, file))
        except Exception as error:  # the hub client passes on its HTTP library's errors
            errors.append(error)
            if getattr(error, "response", None) is None:  # no answer at all, so the next file would wait as long
                break
    reason = (str(errors[0]).strip().splitlines() or [type(errors[0]).__name__])[0]
    raise DfcError(
        f"{files[0]} of {location} is not in {constants.HF_HUB_CACHE} and could not be downloaded ({reason}).\n"
        f"Check the name, or get {huggingface_hub.hf_hub_url(location, files[0])} and {advice}."
    ) from errors[0]


def _is_published(repository: str, file: str) -> bool:
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, file), timeout=10)
    except Exception:  # if the hub is out of reach, the download will say so
        return False
    return True
