"""What a sweep will cost, from counts of its images and a few timed steps. Nothing is downloaded but model configs."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dfc.data.readers.listing import list_images
from dfc.data.sources.catalogue import DATASETS
from dfc.data.splits.stratified import SHARES
from dfc.datamodules.base import ImageDataModule
from dfc.datamodules.multi_source import MultiSourceDataModule
from dfc.errors import DfcError
from dfc.experiments import trials
from dfc.experiments.sweep.grid import SLIM, Job
from dfc.features.encoder import DomainEncoder
from dfc.models import ClassifierModule, TeacherGuidedModule
from dfc.networks.backbone import Backbone
from dfc.networks.classifier import LinearClassifier
from dfc.runs.weights import resolve_network
from dfc.training.command import Command
from dfc.training.layering import split_flags

_USUAL_SET = 10_000  # images in an out-of-domain set that has no limit
_USUAL_SOURCES, _OTHER_SOURCES = 3, {"domain_net": 5}  # of DomainBed's datasets
_DOMAINBED_TRAINING = 0.8  # of a source domain; the rest validates


class _Task(NamedTuple):
    image_size: int
    classes: list[str]
    source_domains: list[str]


class _Network(NamedTuple):
    training_seconds: float  # for an image
    reading_seconds: float
    weights_bytes: int
    features_bytes: int  # of an image


class _Images(NamedTuple):
    """Of one run."""

    dataset: int
    train: float
    val: float
    sources: int


@dataclass
class Estimate:
    """The sum over some jobs."""

    device: torch.device
    jobs: int = 0
    trained_images: float = 0
    seconds: float = 0
    run_bytes: float = 0
    cached: dict[Any, tuple[int, float, float]] = field(default_factory=dict)  # images, seconds and bytes, once each
    left_out: Counter[str] = field(default_factory=Counter)  # jobs, by cause

    def lines(self) -> list[str]:
        """For the console."""
        notes = [f"No estimate for {count} job(s): {cause}" for cause, count in self.left_out.items()]
        if not self.jobs:
            return notes
        images, seconds, cache_bytes = map(sum, zip(*self.cached.values(), strict=True))
        gpu = self.device.type == "cuda" and torch.cuda.get_device_name(self.device)
        return [
            f"Estimate for {self.jobs} of the {self.jobs + self.left_out.total()} job(s) that train:",
            f"  images: {self.trained_images:,.0f} pass through training; the datasets and sets hold {images:,}",
            f"  disk:   {_gigabytes(self.run_bytes)} in run folders, and up to {_gigabytes(cache_bytes)} of cache",
            f"  time:   {_figure((self.seconds + seconds) / 3600)} hours for the networks, one job at a time on "
            f"{gpu or f'this CPU with {torch.get_num_threads()} thread(s)'}",
            *notes,
        ]


def estimate(jobs: list[Job], *, may_use_gpu: bool) -> Estimate:
    """For training the jobs from their start."""
    total = Estimate(torch.device("cuda" if may_use_gpu and torch.cuda.is_available() else "cpu"))
    estimator = _Estimator(total)
    for arguments, count in Counter(job.arguments for job in jobs).items():
        try:
            with warnings.catch_warnings(action="ignore"):
                estimator.add(Command("fit", split_flags([*SLIM, *arguments])), count)
        except Exception as error:  # a user's network may raise anything, and the other jobs still count
            total.left_out[(str(error) or repr(error)).splitlines()[0]] += count
    return total


class _Estimator:
    """Jobs that share a network or a dataset share its timing or its count."""

    def __init__(self, total: Estimate) -> None:
        self._total = total
        self._known: dict[Any, Any] = {}
        self._filter = cache(partial(_measure_filter, total.device))

    def add(self, command: Command, count: int) -> None:
        parts, values, total = command.instantiate(), command.settings().values, self._total
        data, trainer, ood = parts.data, parts.trainer, command.config.ood
        if not isinstance(data, ImageDataModule):
            raise DfcError("dfc cannot count the images of your own DataModule without setting it up.")
        dataset = (values["data.class_path"], values.get("data.path"), data.max_images)
        images = _split(data, *self._once(dataset, partial(_count, data)))
        batch = data.batch_size * images.sources
        key = (type(parts.model), values.get("model.backbone"), data.image_size, batch, trainer.precision)
        network = self._once(key, partial(_measure_model, total.device, parts.model, data, batch, trainer.precision))
        trained, epochs = _length(data, trainer, images.train, batch)
        trained *= data.augmentation.views

        has_ood = ood.enabled and (not isinstance(data, MultiSourceDataModule) or _held_out(data, 1000) > 0)
        sets = _outside_sets(ood) if has_ood else {}
        shifted = len(values.get("ood.shifts") or ()) * SHARES["test"] * images.dataset
        evaluated = images.dataset - (0 if has_ood else images.train) + sum(sets.values()) + shifted
        frozen = self._filter(ood.filter_model, ood.filter_image_size) if has_ood else _Network(0, 0, 0, 0)
        for name, size in [(dataset, images.dataset + round(shifted)), *sets.items()]:
            pixels = size * 3 * data.image_size**2
            stored = size * frozen.features_bytes + (pixels if pixels <= data.max_store_gb * 1e9 else 0)
            total.cached[name] = max(total.cached.get(name, (0, 0, 0)), (size, size * frozen.reading_seconds, stored))

        # Until the run is slimmed, both checkpoints hold up to two further numbers for each weight.
        kept = network.weights_bytes * (1 if command.config.slim else 6)
        kept += evaluated * (network.features_bytes + frozen.features_bytes) if ood.save_features else 0
        kept += network.weights_bytes + frozen.weights_bytes if has_ood and ood.save_guard else 0
        read = epochs * images.val + evaluated
        total.jobs += count
        total.trained_images += count * trained
        total.run_bytes += count * kept
        total.seconds += count * (trained * network.training_seconds + read * network.reading_seconds)

    def _once(self, key: Any, find: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = find()
        return self._known[key]


def _count(data: ImageDataModule) -> tuple[int, int | None, int]:
    """The dataset's images, its classes if it has to be read, and the domains that could train."""
    published = None if data.is_users_data else DATASETS.get(data.name)
    if published is not None and published.expected_images:
        images, classes, sources = published.expected_images, None, _OTHER_SOURCES.get(data.name, _USUAL_SOURCES)
    elif published is not None and not published.folder.exists():
        raise DfcError(f"The size of {data.name} is not known before `dfc data fetch {data.name}`.")
    else:
        whole = data.load()
        images, classes = len(whole.images), len(whole.classes)
        sources = 1 if whole.domains is None else max(1, len(set(whole.domains)) - 1)
    return min(images, data.max_images or images), classes, sources


def _held_out(data: ImageDataModule, classes: int | None) -> float:
    """The share of the images, if classes are of one size."""
    named = data.held_out_classes
    return data.held_out_fraction if named is None or classes is None else len(named) / classes


def _split(data: ImageDataModule, images: int, classes: int | None, sources: int) -> _Images:
    known = images * (1 - _held_out(data, classes))
    if not isinstance(data, MultiSourceDataModule):
        return _Images(images, SHARES["train"] * known, SHARES["val"] * known, 1)
    chosen = len(data.chosen_sources) if data.chosen_sources else sources
    known *= chosen / (sources + 1)
    return _Images(images, _DOMAINBED_TRAINING * known, (1 - _DOMAINBED_TRAINING) * known, chosen)


def _length(data: ImageDataModule, trainer: Any, train: float, batch: int) -> tuple[float, float]:
    """The images that training draws, and its epochs."""
    an_epoch = data.steps_per_epoch * batch if isinstance(data, MultiSourceDataModule) else train
    if (limit := trainer.limit_train_batches) is not None:
        an_epoch = min(an_epoch, limit * batch) if isinstance(limit, int) else an_epoch * limit
    by_epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs * an_epoch
    a_step = min(batch * trainer.accumulate_grad_batches, an_epoch)
    drawn = min(by_epochs, math.inf if trainer.max_steps == -1 else trainer.max_steps * a_step)
    if drawn == math.inf:
        raise DfcError("Neither --trainer.max_epochs nor --trainer.max_steps gives the training a length.")
    return drawn, drawn / max(an_epoch, 1)


def _outside_sets(ood: Any) -> dict[str, int]:
    """A catalogued set counts as full, since it may not be here yet."""
    limit = ood.max_images or math.inf
    sizes = dict.fromkeys(filter(None, [*ood.sets, ood.tuning_set]), min(limit, _USUAL_SET))
    for name, place in (ood.folders or {}).items():
        sizes[name] = min(limit, len(list(list_images(Path(place)))) if Path(place).is_dir() else _USUAL_SET)
    return {name: int(size) for name, size in sizes.items()}


def _measure_model(device: torch.device, model: Any, data: ImageDataModule, batch: int, precision: Any) -> _Network:
    network: nn.Module = model
    if isinstance(model, ClassifierModule):
        backbone = Backbone(model.hparams["backbone"], data.image_size)
        task = _Task(data.image_size, ["a", "b"], ["c", "d"])
        is_taught = isinstance(model, TeacherGuidedModule)  # its small second head would need the teacher's weights
        network = LinearClassifier(backbone, 2) if is_taught else model.build_network(backbone, task)
        backbone.use_channels_last(model.hparams["channels_last"])
    else:
        model.configure_model()
    images = trials.few_images(device, data.image_size, batch * data.augmentation.views)
    half = {"bf16": torch.bfloat16, "16": torch.float16}.get(str(precision).removesuffix("-mixed"))
    training = trials.training_seconds(network.to(device).train(), images, half)
    return _measured(network.eval(), images)._replace(training_seconds=training)


def _measure_filter(device: torch.device, name: str, image_size: int) -> _Network:
    backbone = Backbone(resolve_network(name, None, named=False)[0], image_size).eval()
    encoder = DomainEncoder(backbone, backbone.preprocessing).to(device)
    return _measured(encoder, trials.few_images(device, image_size, 128))


def _measured(network: nn.Module, images: Tensor) -> _Network:
    with torch.no_grad():
        seconds = trials.seconds_an_image(lambda: trials.tensors_in(network(images))[0].sum().item(), len(images))
        features = sum(4 * values[0].numel() for values in trials.tensors_in(network(images[:2])))
    return _Network(0, seconds, sum(tensor.nbytes for tensor in network.state_dict().values()), features)


def _gigabytes(count: float) -> str:
    return f"{_figure(count / 1e9)} GB"


def _figure(value: float) -> str:
    """Two significant digits."""
    return f"{float(f'{value:.2g}'):,.6f}".rstrip("0").rstrip(".")
