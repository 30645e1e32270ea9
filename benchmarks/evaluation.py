"""The whole final evaluation, against bare forward passes on ready tensors."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch import Trainer
from torch import nn

from benchmarks.measure import DEVICE, Line, seconds
from dfc.callbacks.ood import OODEvaluation, RunOwner
from dfc.datamodules import EuroSATDataModule
from dfc.evaluation.extraction import Extraction
from dfc.features.encoder import batch_size_for
from dfc.features.sets import ImageSet
from dfc.guard.finishing import Conclusion, save_guard
from dfc.models import CrossEntropyModule
from dfc.networks.modes import evaluating
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.runs.folder import RunFolder
from dfc.runs.settings import Settings


def bare_pass(network: nn.Module, images: int, size: int) -> float:
    batch = torch.rand(batch_size_for(size, DEVICE), 3, size, size, device=DEVICE)
    network.to(DEVICE)

    def run() -> None:
        for start in range(0, images, len(batch)):
            network(batch[: images - start])

    with full_precision(DEVICE), evaluating(network):
        network(batch)
        return seconds(run)


class _Owner(RunOwner):
    """Has the evaluation write what a command's would: features, tables and the guard."""

    def __init__(self) -> None:
        self.folder = RunFolder(Path(tempfile.mkdtemp(dir=os.environ["DFC_CACHE"])))
        self.settings = Settings.of({"model": None})

    def keep(self, conclusion: Conclusion) -> None:
        save_guard(self.folder, conclusion)
        self.folder.write_results(conclusion.outcome.files({}))


class Setting:
    """The paper's ResNet-50 at 64 px and DINOv2 at 224 px, every default detector with its sweep, and all files."""

    def __init__(self, max_images: int | None, ood_images: int) -> None:
        self.data, self.model = EuroSATDataModule(max_images=max_images), CrossEntropyModule()
        self.callback = OODEvaluation(max_images=ood_images)
        self.data.setup("test")
        self.model.build_for(self.data)
        self.callback.prepare(self.data, self.model)
        sets = self.callback.sets
        self.sets: list[ImageSet] = [members for name, members in sets.parts.items() if name != "adjacent_val"]
        self.sets += [*sets.outside.values(), *filter(None, [sets.tuning])]
        self.images = sum(map(len, self.sets))
        assert self.callback._filter is not None
        self.encoder = self.callback._filter

    def evaluate(self) -> None:
        trainer = Trainer(devices=1, logger=False, callbacks=[_Owner()])
        self.model.to(DEVICE)
        with contextlib.redirect_stdout(io.StringIO()):
            self.callback._evaluate(trainer, self.model)

    def against_bare(self, networks: dict[int, nn.Module]) -> tuple[float, float]:
        """Seconds of one evaluation, and of one bare pass over as many images by each network, given by input size.

        A shared machine's speed drifts by more than the evaluation adds, so the two take turns: each set's bare passes
        run half before it is read and half after, while none of the evaluation's threads is at work.
        """
        waiting, read = {members.name: len(members) for members in self.sets}, Extraction.__call__
        bare: list[float] = []
        paused: list[float] = []

        def take_turn(images: dict[int, int]) -> None:
            paused.append(seconds(lambda: bare.extend(bare_pass(networks[s], images[s], s) for s in networks)))

        def read_between_turns(extraction: Extraction, members: ImageSet) -> Features:
            images = waiting.pop(members.name)  # a set that was read twice would raise
            # Cut between whole batches, so that the bare passes get no more short ones than the evaluation.
            first = {size: images // 2 - images // 2 % batch_size_for(size, DEVICE) for size in networks}
            take_turn(first)
            record = read(extraction, members)
            take_turn({size: images - done for size, done in first.items()})
            return record

        with mock.patch.object(Extraction, "__call__", read_between_turns):
            whole = seconds(self.evaluate)
        assert not waiting
        return whole - sum(paused), sum(bare)


def evaluation() -> Iterator[Line]:
    setting = Setting(None, 1000) if DEVICE.type == "cuda" else Setting(1500, 50)
    ours, bare = setting.against_bare({64: setting.model.network, 224: setting.encoder.network})
    detail = f"{setting.images:,} images: {ours:.1f} s against {bare:.1f} s"
    yield Line("Evaluation with a cold feature cache, over both networks' bare passes", ours / bare, "≤ 1.15", detail)


def cached_evaluation() -> Iterator[Line]:
    setting = Setting(None, 1000)
    for members in setting.sets:  # made-up DINOv2 features, whose values do not change the time
        digests = list(members.digests)
        assert setting.encoder.cache is not None
        spaces = {"domain": torch.randn(len(digests), 384), "layers": torch.randn(len(digests), 3072)}
        setting.encoder.cache.write(digests, spaces)
    ours, bare = setting.against_bare({64: setting.model.network})
    assert setting.encoder.images_forwarded == 0
    detail = f"{setting.images:,} images: {ours:.1f} s against {bare:.1f} s"
    yield Line("Evaluation with DINOv2 cached, over the classifier's bare pass", ours / bare, "≤ 1.25", detail)
