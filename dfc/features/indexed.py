"""The driver for a known set of images: cached where it can be, and shared among ranks.

Its calls are collective: every rank must make the same ones, and each gets the whole result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from dfc.common.devices import sent_to
from dfc.common.progress import progress_bar
from dfc.data.collection import positions_by_key
from dfc.data.images import content_hash
from dfc.data.pixels.ahead import read_ahead
from dfc.data.pixels.augmentation import to_float
from dfc.errors import DfcError
from dfc.features import ranks
from dfc.features.cache import FeatureCache, Shard
from dfc.features.encoder import Encoder, Encoders, batch_size_for
from dfc.features.sets import ImageSet
from dfc.networks.modes import evaluating
from dfc.ood.features import Features, Spaces
from dfc.ood.precision import full_precision

_SHARD_IMAGES = 1024  # the most work that a kill can lose


class _Encoded(NamedTuple):
    rows: np.ndarray  # positions in the set
    spaces: Spaces


def read_features(encoders: Encoders, image_set: ImageSet, device: torch.device) -> Features:
    """Every encoder's view of the set, on the CPU."""
    spaces: Spaces = {}
    for encoder in encoders.roles.values():
        spaces |= encode(encoder, image_set, device)
    return Features.of(spaces, labels=image_set.labels, head=encoders.head, samples=image_set.samples).to("cpu")


def encode(encoder: Encoder, image_set: ImageSet, device: torch.device) -> Spaces:
    """One encoder's view of the set, on the CPU."""
    if encoder.cache is None:
        batches = ranks.of_every_rank(_own_batches(encoder, image_set, device))
    else:
        cache = encoder.cache
        if mapping_key := image_set.source.mapping_key:
            cache = FeatureCache(content_hash(f"{cache.key}{mapping_key}".encode()).hexdigest())
        keyed = replace(image_set, digests=image_set.source.cache_keys[image_set.indices])
        batches = _through_cache(encoder, cache, keyed, device)
    spaces: Spaces = {}
    for batch in batches:  # placed as they come, so that a large set is never held twice
        for name, values in batch.spaces.items():
            if name not in spaces:
                spaces[name] = values.new_empty(len(image_set), values.shape[1])
            spaces[name][batch.rows] = values
    return _finite(spaces, image_set)


def _through_cache(
    encoder: Encoder, cache: FeatureCache, image_set: ImageSet, device: torch.device
) -> Iterator[_Encoded]:
    rows_of = positions_by_key(image_set.digests)

    def placed(shard: Shard) -> _Encoded:
        rows = [rows_of[digest] for digest in shard.digests]
        copies = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        return _Encoded(np.concatenate(rows), {name: values[copies] for name, values in shard.spaces.items()})

    lacking = set(image_set.digests)
    for shard in cache.read(image_set.digests):
        lacking.difference_update(shard.digests)
        yield placed(shard)
    # Ranks may see different caches (other nodes, concurrent runs), so they agree on what is missing.
    if missing := set().union(*ranks.gather(lacking)):
        todo = image_set.take(np.array(sorted(rows_of[digest][0] for digest in missing)))
        yield from map(placed, ranks.of_every_rank(_fill(cache, encoder, todo, device)))


def _fill(cache: FeatureCache, encoder: Encoder, image_set: ImageSet, device: torch.device) -> Iterator[Shard]:
    batches = _own_batches(encoder, image_set, device)
    per_shard = _SHARD_IMAGES // batch_size_for(encoder.preprocessing.size, device)
    while shard := list(islice(batches, per_shard)):
        digests = list(image_set.digests[np.concatenate([batch.rows for batch in shard])])
        spaces = {name: torch.cat([batch.spaces[name] for batch in shard]) for name in shard[0].spaces}
        if Features.of(spaces).finite_rows().all():
            cache.write(digests, spaces)
        yield Shard(digests, spaces)


def _own_batches(encoder: Encoder, image_set: ImageSet, device: torch.device) -> Iterator[_Encoded]:
    """Batches are cut before they are shared out, so an image has the same batch on any number of ranks."""
    size, pixels = batch_size_for(encoder.preprocessing.size, device), image_set.pixels(encoder.preprocessing)
    batches: Sequence[np.ndarray] = ranks.own_share(
        np.split(np.arange(len(image_set)), range(size, len(image_set), size))
    )
    loaded = read_ahead(pixels, [image_set.indices[rows] for rows in batches], device)
    encoder.to(device).images_forwarded += len(image_set)
    description = f"{'Domain filter' if 'domain' in encoder.offers else 'Classifier'} on {image_set.name}"
    with evaluating(encoder), progress_bar(description, sum(map(len, batches)), visible=ranks.rank() == 0) as bar:
        for rows, images in zip(batches, loaded, strict=True):
            with full_precision(device):
                spaces = encoder(to_float(sent_to(images, device)))
            # Copied, since a class token is a view that would keep every patch token alive.
            yield _Encoded(rows, {name: values.to("cpu", copy=True) for name, values in spaces.items()})
            bar.update(len(rows))


def _finite(spaces: Spaces, image_set: ImageSet) -> Spaces:
    not_finite = image_set.samples[~Features.of(spaces).finite_rows().numpy()]
    if len(not_finite) == len(image_set):
        raise DfcError("The network's features are not finite for any image. If it diverged, lower the learning rate.")
    if len(not_finite):
        raise DfcError(
            f"The network's features are not finite (NaN) for {len(not_finite):,} image(s) of {image_set.name}: "
            f"{', '.join(not_finite[:5])}. Remove those images, or fix the network."
        )
    return spaces
