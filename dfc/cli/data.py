"""`dfc data`: list, fetch, check and audit."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dfc
from dfc.cli.parsing import Parser
from dfc.common.files import check_exists
from dfc.errors import DfcError


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(prog="dfc data", description="Datasets are stored under DFC_DATA (default: data/).")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("list", help="show which datasets are present").set_defaults(run=_list)
    fetch = commands.add_parser("fetch", help="download datasets, or unpack archives that you copied there")
    fetch.add_argument("names", nargs="+", metavar="NAME", help="a name from `list`, or `ood` for all OOD sets")
    fetch.set_defaults(run=_fetch)
    check = commands.add_parser("check", help="report how your own images would be read and split, without training")
    check.add_argument("path", type=Path, help="class folders, a label table, an image list or a MedMNIST .npz")
    add_reading_options(check)
    add_mapping_options(check)
    check.add_argument("--held-out-classes", nargs="+", metavar="CLASS", help="classes to treat as unknown")
    check.add_argument("--seed", type=int, default=0, help="chooses the splits (default: 0)")
    check.add_argument("--k", type=int, default=50, help="the domain filter's number of neighbours (default: 50)")
    _add_whole_images_option(check)
    add_scenes_option(check)
    check.set_defaults(run=_check)
    audit = commands.add_parser("audit", help="find wrong labels, foreign images, copies and unreadable files")
    audit.add_argument("path", type=Path, help="as for `check`, or a folder of images with no classes")
    audit.add_argument("--out", type=Path, default=Path("audit"), help="a folder for the findings (default: audit)")
    add_reading_options(audit)
    add_mapping_options(audit)
    add_scenes_option(audit)
    audit.add_argument("--device", help="default: cuda if there is one, else cpu")
    add_filter_options(audit)
    audit.set_defaults(run=_audit)
    arguments = parser.parse_args(argv)
    check_inputs(arguments)
    arguments.run(arguments)
    return 0


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    """The flags that say how a user's images are read."""
    parser.add_argument("--image-root", help="the folder that a table's paths start from (default: the table's)")
    parser.add_argument("--group-column", help="the table's column that names each image's patient, slide or scene")
    parser.add_argument("--group-pattern", help="a regular expression that finds that name in each image's path")


def add_scenes_option(parser: argparse.ArgumentParser, default: str = "yes") -> None:
    """The one switch for finding related images."""
    about = f"find related images, such as frames of one part, and count each set once (default: {default})"
    parser.add_argument("--group-near-duplicates", action=argparse.BooleanOptionalAction, help=about)


def add_mapping_options(parser: argparse.ArgumentParser) -> None:
    """The flags that say how deep and multi-band images become RGB."""
    add = parser.add_argument
    add("--bands", type=int, nargs="+", metavar="N", help="the red, green and blue bands, counted from 1; or one band")
    about = "the pixel values that become black and white (default: the training images' range, or 0 255 if 8-bit)"
    add("--value-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help=about)


def add_filter_options(parser: argparse.ArgumentParser, usual_size: str = "224") -> None:
    """The flags that choose the frozen network, and what it sees."""
    add = parser.add_argument
    add("--filter-model", help="any timm or Hugging Face model, or a run (default: facebook/dinov2-small)")
    add("--filter-weights", help="a local weights file for that model")
    add("--filter-image-size", type=int, help=f"the side of its input, in pixels (default: {usual_size})")
    _add_whole_images_option(parser)


def _add_whole_images_option(parser: argparse.ArgumentParser) -> None:
    about = "squash each image to a square instead of cropping its centre (default: yes, if any image is not square)"
    parser.add_argument("--whole-images", action=argparse.BooleanOptionalAction, help=about)


def check_inputs(arguments: argparse.Namespace) -> None:
    """Refuse a mistyped path now, rather than after the seconds that importing torch takes."""
    for name in ("guard", "path", "images", "image_root", "training_images", "filter_weights"):
        given = getattr(arguments, name, None) or []
        for path in given if isinstance(given, list) else [given]:
            check_exists(Path(path).expanduser())


def given_to(function: Callable[..., object], arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, of those that are the function's parameters."""
    accepted = inspect.signature(function).parameters
    return {name: value for name, value in vars(arguments).items() if name in accepted and value is not None}


def _audit(arguments: argparse.Namespace) -> None:
    print(dfc.audit(**given_to(dfc.audit, arguments)).attrs["summary"])


def _list(_: argparse.Namespace) -> None:
    from dfc.common.locations import data_root
    from dfc.data.sources.catalogue import DATASETS
    from dfc.data.sources.download import archives_in
    from dfc.data.sources.ood_sets import OOD_SETS

    print(f"Data root: {data_root().absolute()}")
    for heading, entries in (("Training datasets", DATASETS), ("Out-of-domain sets (in ood/)", OOD_SETS)):
        print(f"\n{heading}")
        for entry in entries.values():
            absent = "packed" if archives_in(entry.folder) else "missing"
            state = "present" if entry.source.is_present(entry.folder) else absent
            print(f"  {entry.name:<16} {state:<8} {entry.citation}; licence: {entry.licence}")


def _fetch(arguments: argparse.Namespace) -> None:
    from dfc.data.sources.catalogue import DATASETS
    from dfc.data.sources.ood_sets import OOD_SETS

    known = DATASETS | OOD_SETS
    names = [name for asked in arguments.names for name in (OOD_SETS if asked == "ood" else [asked])]
    if unknown := [name for name in names if name not in known]:
        raise DfcError(f"There is no dataset {unknown[0]!r}. The names are {', '.join(known)}, and ood.")
    failures = []
    for name in names:
        try:
            known[name].source.obtain(known[name].folder)
            print(f"{name} is in {known[name].folder}")
        except DfcError as error:
            failures.append(str(error))
    if failures:
        raise DfcError("\n".join(failures))


def _check(arguments: argparse.Namespace) -> None:
    from dfc.data.readers.user_data import read_user_data
    from dfc.ood.conformal import images_needed
    from dfc.ood.detectors.domain_filter import check_enough_for_k
    from dfc.prepare.summary import check_collection

    if arguments.k < 1:
        raise DfcError(f"--k must be at least 1, not {arguments.k}.")
    found = read_user_data(**given_to(read_user_data, arguments))
    found = found.mapped(found.choose_mapping(arguments.bands, arguments.value_range))
    text, splits = check_collection(found, **given_to(check_collection, arguments))
    print(text)
    splits.require(["train", "val", "test"])
    check_enough_for_k(arguments.k, len(splits.indices("train")))
    calibration_scenes = set(splits.scenes[splits.indices("calibration")])
    if len(calibration_scenes) < images_needed(0.05):
        print(
            f"A run would save no guard: a 5% false-alarm rate needs {images_needed(0.05)} calibration images, each "
            f"from a different scene or group, but there are only {len(calibration_scenes)}."
        )
    print("Ready to train.")
