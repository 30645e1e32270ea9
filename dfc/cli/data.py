"""`dfc data`: list, fetch and check."""

import argparse
from collections import Counter
from pathlib import Path

from dfc.errors import DfcError


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="dfc data", description="Datasets live under DFC_DATA (default: data/).")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("list", help="show which datasets are present").set_defaults(run=_list)
    fetch = commands.add_parser("fetch", help="download datasets, or unpack archives put in place by hand")
    fetch.add_argument("names", nargs="+", metavar="NAME", help="a name from `list`, or `ood` for all OOD sets")
    fetch.set_defaults(run=_fetch)
    check = commands.add_parser("check", help="report how your own images would be read and split, without training")
    check.add_argument("path", type=Path, help="class folders, a CSV, an image list or a MedMNIST .npz")
    add_reading_options(check)
    check.add_argument("--held-out-classes", nargs="+", metavar="CLASS")
    check.add_argument("--seed", type=int, default=0, help="default: 0")
    check.add_argument("--k", type=int, default=50, help="the domain filter's K (default: 50)")
    check.set_defaults(run=_check)
    arguments = parser.parse_args(argv)
    arguments.run(arguments)
    return 0


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image-root", help="where the paths in a CSV or list start (default: its folder)")
    parser.add_argument("--group-column", help="the CSV column of the patient, slide or scene")
    parser.add_argument("--group-pattern", help="the same, as a regular expression on the path")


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
    from dfc.data.collection import describe_skipped
    from dfc.data.readers.user_data import read_user_data
    from dfc.data.splits.stratified import PARTS, choose_held_out, split_collection
    from dfc.ood.conformal import images_needed
    from dfc.ood.detectors.domain_filter import check_enough_for_k

    reading = {name: getattr(arguments, name) for name in ("image_root", "group_column", "group_pattern")}
    collection = read_user_data(arguments.path, **reading)
    images = collection.images
    print(f"{len(images):,} images in {len(collection.classes)} classes.")
    print(f"Sides from {images.sizes.min()} to {images.sizes.max()} pixels.")
    if collection.skipped:
        print(describe_skipped(collection.skipped, most=None))
    if copies := len(images) - len(set(images.digests)):
        labelled = Counter(digest for digest, _ in set(zip(images.digests, collection.labels, strict=True)))
        conflicts = sum(count > 1 for count in labelled.values())
        print(f"{copies:,} images are exact copies, kept with their originals; {conflicts:,} have two labels.")
    if collection.groups is not None:
        print(f"{len(set(collection.groups) - {''}):,} groups, each kept within one split.")
    if collection.given_splits is not None:
        print(f"The data has its own splits: {', '.join(sorted(set(collection.given_splits)))}.")

    held_out = choose_held_out(collection.classes, arguments.seed, 0, arguments.held_out_classes)
    splits = split_collection(collection, arguments.seed, held_out)
    counts = Counter(zip(collection.labels, splits.parts, strict=True))
    parts = [part for part in PARTS if len(splits.indices(part))]
    print("", "".join(f"{part:>13}" for part in parts), sep="\n")
    for name in collection.classes:
        print("".join(f"{counts[name, part]:>13,}" for part in parts), name, sep="  ")
    if "unused" in parts:
        print("Unused images share their content or their group with an image of another split.")
    splits.require(["train", "val", "test"])
    check_enough_for_k(arguments.k, len(splits.indices("train")))
    if len(splits.indices("calibration")) < images_needed(0.05):
        print(f"A run would save no guard: a 5% false-alarm rate needs {images_needed(0.05)} calibration images.")
    print("Ready to train.")
