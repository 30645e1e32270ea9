"""What `dfc data check` reports: how a user's images would be read, shown to the network and split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from dfc.data.collection import Collection, describe_skipped
from dfc.data.manifest import BLANK, PARTS, Manifest
from dfc.data.pixels.preprocessing import shows_whole
from dfc.data.splits.stratified import choose_held_out, split_collection
from dfc.prepare.checks.labels import respelt, spelt_alike
from dfc.prepare.steps import prepare

_WITH_A_NETWORK = "Training also finds related images with a network, so its splits may differ from these."


def check_collection(
    collection: Collection,
    *,
    seed: int = 0,
    held_out_classes: Sequence[str] | None = None,
    whole_images: bool | None = None,
    group_near_duplicates: bool = True,
) -> tuple[str, Manifest]:
    """The report's text, and the splits that training would use if it found no more related images with its network."""
    collection = spelt_alike(collection)
    named = held_out_classes and list(respelt(held_out_classes, collection.classes))
    split = partial(split_collection, seed=seed, held_out=choose_held_out(collection.classes, seed, 0, named))
    splits = prepare(collection, None, split, groups_scenes=group_near_duplicates)
    lines = [
        f"{len(collection.images):,} images in {len(collection.classes)} classes.",
        *_describe_pixels(collection, whole_images),
        describe_skipped(collection.skipped),
        *_describe_blanks(splits),
        *_describe_scenes(collection, splits),
        _WITH_A_NETWORK if group_near_duplicates else "",
        *_describe_splits(splits),
    ]
    return "\n".join(filter(None, lines)), splits


def _describe_pixels(collection: Collection, whole_images: bool | None) -> Iterator[str]:
    sizes = collection.images.sizes
    yield f"Image sides range from {sizes.min()} to {sizes.max()} pixels."
    hidden = 1 - sizes.min(axis=1) / sizes.max(axis=1)
    if shows_whole(sizes, whole_images):
        yield "Each image is shown whole, squashed to a square (--data.whole_images=false crops its centre)."
    elif hidden.any():
        yield f"Each image is cropped to its central square, which hides up to {hidden.max():.0%} of it."
    else:
        yield "Every image is square already, so none is squashed."
    if collection.images.mapping is not None:
        yield f"Pixel mapping: {collection.images.mapping} (see --bands and --value-range)."


def _describe_blanks(manifest: Manifest) -> Iterator[str]:
    if len(names := manifest.collection.images.names[manifest.flags == BLANK]):
        yield f"{len(names):,} image(s) are blank, such as {names[0]}. A guard counts those as alarms."


def _describe_scenes(given: Collection, manifest: Manifest) -> Iterator[str]:
    images = given.images
    if copies := len(images) - len(set(images.digests)):
        labelled = Counter(digest for digest, _ in set(zip(images.digests, given.labels, strict=True)))
        conflicts = sum(count > 1 for count in labelled.values())
        yield f"{copies:,} images are exact copies and stay with their originals; {conflicts:,} have two labels."
    if given.groups is not None:
        yield f"{len(set(given.groups) - {''}):,} groups, each kept within one split."
        if len(ungrouped := images.names[given.groups == ""]):
            yield f"{len(ungrouped):,} image(s) have no group, such as {ungrouped[0]}, and may fall in any split."
    if manifest.has_related:
        count = len(set(manifest.scenes))
        yield f"With near-duplicates kept together there are {count:,} scenes (see --data.group_near_duplicates)."


def _describe_splits(splits: Manifest) -> Iterator[str]:
    collection = splits.collection
    if collection.given_splits is not None:
        yield f"The data has its own splits: {', '.join(sorted(set(collection.given_splits)))}."
    counts = Counter(zip(collection.labels, splits.parts, strict=True))
    parts = [part for part in PARTS if len(splits.indices(part))]
    yield "\n" + "".join(f"{part:>13}" for part in parts)
    for name in collection.classes:
        yield "".join(f"{counts[name, part]:>13,}" for part in parts) + f"  {name}"
    if "unused" in parts:
        yield "Unused images share their content, their scene or their group with an image of another split."
