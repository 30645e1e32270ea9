"""Digests of what a config only names: weights files, and the source of the user's own classes."""

import hashlib
import json
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from dfc.runs.sliced_code import sliced_code_of
from dfc.runs.sources import LIBRARIES, code_of, source_of

_NETWORKS = ("model.backbone", "model.teacher", "ood.filter_model")
_WEIGHTS = ("model.weights", "model.teacher_weights", "ood.filter_weights")
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".npy", ".npz")  # in a user's own arguments


def contents_of(values: Mapping[str, Any]) -> dict[str, str]:
    """For a config by plain key: a digest under each key that names weights or code, if those are at hand."""
    contents = {}
    for key, value in values.items():
        if code := [text for path in _own_classes(key, value) for text in code_of(path.rpartition(".")[0])]:
            contents[key] = _digest([value.rpartition(".")[2] if isinstance(value, str) else value, code])
        elif files := _weights_files(key, value):
            contents[key] = _digest([_file_digest(file, file.stat().st_ctime_ns) for file in files])
    return contents


def sliced_digest_of(key: str, value: Any) -> str | None:
    """What 0.2.0 would store under that key for the code as it is now."""
    with suppress(SyntaxError):
        code = [text for path in _own_classes(key, value) for text in sliced_code_of(path)]
        return _digest(code if isinstance(value, str) else [value, code])
    return None


def commits_of(values: Mapping[str, Any]) -> dict[str, str]:
    """The git commit of each class of the user's that has one, with `-dirty` if there are uncommitted changes."""
    commits = {}
    for path in (path for key, value in values.items() for path in _own_classes(key, value)):
        if spec := source_of(path.rpartition(".")[0]):
            file = Path(str(spec.origin))
            git = ["git", "--no-optional-locks", "-C", str(file.parent)]
            with suppress(OSError, subprocess.CalledProcessError):  # no git, or a file that it does not track
                subprocess.run([*git, "ls-files", "--error-unmatch", file.name], check=True, capture_output=True)
                describe = [*git, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
                commits[path] = subprocess.run(describe, check=True, capture_output=True, text=True).stdout.strip()
    return commits


def _weights_files(key: str, value: Any) -> list[Path]:
    if not isinstance(value, str) or not key.startswith(("model.", "ood.")):
        return []
    path = Path(value)
    if not (key in _WEIGHTS or path.suffix in _WEIGHTS_SUFFIXES or (key in _NETWORKS and path.is_absolute())):
        return []
    best = path / "checkpoints" / "best.ckpt"  # what a run stands for
    candidates = [best] if best.exists() else [path, *sorted(path.glob("[!.]*"))]
    return [file for file in candidates if file.is_file()]


@cache
def _file_digest(file: Path, changed_at: int) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _own_classes(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for inner in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _own_classes(*inner)
    elif key.endswith("class_path") and isinstance(value, str) and value.partition(".")[0] not in LIBRARIES:
        yield value


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
