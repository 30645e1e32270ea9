"""The plain network in other runtimes, and a fast guard exported, on photographs, and on two cores."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from benchmarks.measure import Line, in_turns, threads
from benchmarks.speeds import PLAIN_BATCH, fitted, one_at_a_time, plain_network, plain_pass
from dfc import ExportedGuard, Guard
from dfc.data.pixels.decoding import read_image
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.readers.user_data import read_user_data
from dfc.data.sources.catalogue import DATASETS
from dfc.features.encoder import DomainEncoder
from dfc.features.onnx_session import open_session
from dfc.networks import dinov2, graphs

_IMAGES, _TIMED = 600, 128
Work = Callable[[], object]


def _over_plain(works: dict[str, tuple[Work, int]]) -> Iterator[Line]:
    """Each work is given with the number of its images."""
    bare, *times = in_turns(plain_pass(), *(work for work, _ in works.values()), rounds=5, clock=time.process_time)
    for (what, (_, images)), taken in zip(works.items(), times, strict=True):
        detail = f"{images / taken:.1f} against {PLAIN_BATCH / bare:.1f} images a CPU second"
        yield Line(f"Over plain PyTorch at 224 px: {what}", images / taken * bare / PLAIN_BATCH, "", detail)


def _peers() -> dict[str, tuple[Work, int]]:
    images = torch.rand(PLAIN_BATCH, 3, 224, 224)
    graph = graphs.trace(plain_network(), {"images": images}, ["features"]).SerializeToString()
    works: dict[str, Work] = {
        "the network as dfc runs it": partial(DomainEncoder.pretrained(dinov2.NAME, 224), images),
        "the network in ONNX Runtime": partial(open_session(graph, 1).run, None, {"images": images.numpy()}),
    }
    if find_spec("openvino") is None:
        print("OpenVINO is left out: install the extra `benchmarks`.", file=sys.stderr)
    else:
        os.environ["CI"] = "true"  # or importing it would send usage statistics
        import openvino

        core, settings = openvino.Core(), {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        works["the network in OpenVINO"] = partial(core.compile_model(core.read_model(graph), "CPU", settings), images)
    return {what: (work, PLAIN_BATCH) for what, work in works.items()}


def _two_cores(speed: str, saved: Path, files: list[Path]) -> Iterator[Line]:
    def on(count: int, work: Callable[[Guard], object]) -> Work:
        with threads(count):
            guard = Guard.load(saved, device="cpu")

        def run() -> None:
            with threads(count):
                work(guard)

        return run

    uses = {"a batch": lambda guard: guard(files), "one image at a time": lambda guard: one_at_a_time(guard, files)}
    for use, work in uses.items():
        one, two = (1000 * taken / len(files) for taken in in_turns(on(1, work), on(2, work)))
        yield Line(f"Two cores over one: `{speed}`, {use}", one / two, "", f"{two:.1f} against {one:.1f} ms an image")


def runtimes() -> Iterator[Line]:
    scratch, folder = Path(os.environ["DFC_CACHE"]), DATASETS["eurosat"].folder
    sample = read_user_data(folder).sample(_IMAGES)
    tiles, photo = [folder / name for name in sample.images.names[:_TIMED]], scratch / "photo.jpg"
    Image.fromarray(load_sample_image("china.jpg")).resize((1920, 1280), Image.Resampling.BICUBIC).save(photo)
    for speed in ("balanced", "fast"):
        fitted(folder, sample, speed).save(scratch / speed)

    with threads(1), torch.no_grad():
        guard = Guard.load(scratch / "fast", device="cpu")
        guard.export(scratch / "fast.onnx")
        exported = ExportedGuard(scratch / "fast.onnx", threads=1)
        works: dict[str, Work] = {
            "`fast`, watching tiles for drift": lambda: guard.monitor()(tiles),
            "`fast`, on JPEGs of 1,920 × 1,280": partial(guard, [photo] * _TIMED),
            "`fast` exported, on tiles": partial(exported, tiles),
        }
        yield from _over_plain(_peers() | {what: (work, _TIMED) for what, work in works.items()})
        view = Preprocessing(112, interpolation="bicubic")
        whole, draft = in_turns(lambda: view(read_image(photo)), lambda: view(read_image(photo, 224)), rounds=21)
        detail = f"{1000 * draft:.1f} against {1000 * whole:.1f} ms"
        yield Line("Decoding and resizing such a JPEG, in draft mode over whole", whole / draft, "", detail)
    for speed, count in {"balanced": _TIMED // 4, "fast": _TIMED}.items():
        yield from _two_cores(speed, scratch / speed, tiles[:count])

    def command(*arguments: str | Path) -> Work:
        return partial(subprocess.run, [sys.executable, "-m", "dfc", *arguments], capture_output=True, check=False)

    score = [
        command("guard", "score", scratch / name, photo, "--out", scratch / "v.csv") for name in ("fast", "fast.onnx")
    ]
    whole, small, refusal = in_turns(*score, command("guard", "score", "no-such-guard", photo))
    detail = f"{small:.2f} against {whole:.2f} s; a missing file is refused in {refusal:.2f} s"
    yield Line("The first verdict of a command, exported over not", whole / small, "", detail)
