"""`dfc data`: list, fetch, check and audit."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dfc
from dfc.cli.parsing import Parser
from dfc.errors import DfcError
from dfc.files import check_exists


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(prog="dfc data", description="Datasets live under DFC_DATA (default: data/).")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("list", help="show which datasets are present").set_defaults(run=_list)
    fetch = commands.add_parser("fetch", help="download datasets, or unpack archives put in place by hand")
    fetch.add_argument("names", nargs="+", metavar="NAME", help="a name from `list`, or `ood` for all OOD sets")
    fetch.set_defaults(run=_fetch)
    check = commands.add_parser("check", help="report how your own images would be read and split, without training")
    check.add_argument("path", type=Path, help="class folders, a CSV, an image list or a MedMNIST .npz")
    add_reading_options(check)
    add_mapping_options(check)
    check.add_argument("--held-out-classes", nargs="+", metavar="CLASS")
    check.add_argument("--seed", type=int, default=0, help="default: 0")
    check.add_argument("--k", type=int, default=50, help="the domain filter's K (default: 50)")
    switch = argparse.BooleanOptionalAction
    check.add_argument("--whole-images", action=switch, help="squash, not crop (default: if any image is not square)")
    add_scenes_option(check)
    check.set_defaults(run=_check, group_near_duplicates=True)
    audit = commands.add_parser("audit", help="find wrong labels, foreign images, copies and unreadable files")
    audit.add_argument("path", type=Path, help="class folders, a flat folder, a CSV, an image list or a MedMNIST .npz")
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
    parser.add_argument("--image-root", help="where the paths in a CSV or list start (default: its folder)")
    parser.add_argument("--group-column", help="the CSV column of the patient, slide or scene")
    parser.add_argument("--group-pattern", help="the same, as a regular expression on the path")


def add_scenes_option(parser: argparse.ArgumentParser, default: str = "yes") -> None:
    """The one switch for finding related images."""
    about = f"find related images, such as frames of one part, and count each set once (default: {default})"
    parser.add_argument("--group-near-duplicates", action=argparse.BooleanOptionalAction, help=about)


def add_mapping_options(parser: argparse.ArgumentParser) -> None:
    """The flags that say how deep and multi-band images become RGB."""
    add = parser.add_argument
    add("--bands", type=int, nargs="+", metavar="N", help="red, green and blue, counted from 1; or one band for grey")
    add("--value-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="default: the images' own, unless 8-bit")


def add_filter_options(parser: argparse.ArgumentParser, usual_size: str = "224") -> None:
    """The flags that choose the frozen network, and what it sees."""
    add = parser.add_argument
    add("--filter-model", help="any timm or Hugging Face model, or a run (default: facebook/dinov2-small)")
    add("--filter-weights", help="a local weights file")
    add("--filter-image-size", type=int, help=f"default: {usual_size}")
    either = argparse.BooleanOptionalAction
    add("--whole-images", action=either, help="squash rather than crop (default: unless all are square)")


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
    from dfc.data.sources.catalogue import DATASETS, Dataset
    from dfc.data.sources.download import archives_in
    from dfc.data.sources.ood_sets import OOD_SETS, OODSet
    from dfc.locations import data_root

    print(f"Data root: {data_root().absolute()}")
    sections: dict[str, list[Dataset | OODSet]] = {
        "Training datasets": list(DATASETS.values()),
        "Out-of-domain sets (in ood/)": list(OOD_SETS.values()),
    }
    for heading, entries in sections.items():
        print(f"\n{heading}")
        for entry in entries:
            absent = "packed" if archives_in(entry.folder) else "missing"
            state = "present" if entry.source.is_present(entry.folder) else absent
            print(f"  {entry.name:<16} {state:<8} {entry.citation}; licence: {entry.licence}")


def _fetch(arguments: argparse.Namespace) -> None:
    from dfc.data.sources.catalogue import DATASETS, Dataset
    from dfc.data.sources.ood_sets import OOD_SETS, OODSet

    known: dict[str, Dataset | OODSet] = {**DATASETS, **OOD_SETS}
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
    from dfc.data.check import check_collection
    from dfc.data.readers.user_data import read_user_data
    from dfc.data.splits.scenes import scene_numbers
    from dfc.ood.conformal import images_needed
    from dfc.ood.detectors.domain_filter import check_enough_for_k

    if arguments.k < 1:
        raise DfcError(f"--k must be at least 1, not {arguments.k}.")
    reading = {name: getattr(arguments, name) for name in ("image_root", "group_column", "group_pattern")}
    found = read_user_data(arguments.path, **reading)
    text, splits = check_collection(
        found.mapped(found.choose_mapping(arguments.bands, arguments.value_range)),
        seed=arguments.seed,
        held_out_classes=arguments.held_out_classes,
        whole_images=arguments.whole_images,
        group_near_duplicates=arguments.group_near_duplicates,
    )
    print(text)
    splits.require(["train", "val", "test"])
    check_enough_for_k(arguments.k, len(splits.indices("train")))
    calibration_scenes = set(scene_numbers(splits.collection)[splits.indices("calibration")])
    if len(calibration_scenes) < images_needed(0.05):
        print(
            f"A run would save no guard: a 5% false-alarm rate needs {images_needed(0.05)} calibration images, each of "
            f"another scene or group, and there are {len(calibration_scenes)}."
        )
    print("Ready to train.")
