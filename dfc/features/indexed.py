"""The driver for a known set of images: cached where it can be, and shared among ranks.

Its calls are collective: every rank must make the same ones, and each gets the whole result.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from dfc.data.collection import positions_by_key
from dfc.data.images import content_hash
from dfc.data.pixels.ahead import read_ahead
from dfc.data.pixels.augmentation import to_float
from dfc.devices import sent_to
from dfc.errors import DfcError
from dfc.features import ranks
from dfc.features.cache import FeatureCache, Shard
from dfc.features.encoder import Encoder, Encoders, batch_size_for
from dfc.features.sets import ImageSet
from dfc.networks.modes import evaluating
from dfc.ood.features import Features, Spaces
from dfc.ood.precision import full_precision
from dfc.progress import progress_bar

_SHARD_IMAGES = 1024  # the most work that a kill can lose


class _Encoded(NamedTuple):
    rows: np.ndarray  # positions in the set
    spaces: Spaces


def read_features(encoders: Encoders, members: ImageSet, device: torch.device) -> Features:
    """Every encoder's view of the set, on the CPU."""
    spaces: Spaces = {}
    for encoder in encoders.roles.values():
        spaces |= encode(encoder, members, device)
    return Features.of(spaces, labels=members.labels, head=encoders.head, samples=members.samples).to("cpu")


def encode(encoder: Encoder, members: ImageSet, device: torch.device) -> Spaces:
    """One encoder's view of the set, on the CPU."""
    if encoder.cache is None:
        batches = ranks.of_every_rank(_own_batches(encoder, members, device))
    else:
        cache = encoder.cache
        if mapping_key := members.source.mapping_key:
            cache = FeatureCache(content_hash(f"{cache.key}{mapping_key}".encode()).hexdigest())
        batches = _through_cache(encoder, cache, members, device)
    spaces: Spaces = {}
    for batch in batches:  # placed as they come, so that a large set is never held twice
        for name, values in batch.spaces.items():
            if name not in spaces:
                spaces[name] = values.new_empty(len(members), values.shape[1])
            spaces[name][batch.rows] = values
    return _finite(spaces, members)


def _through_cache(
    encoder: Encoder, cache: FeatureCache, members: ImageSet, device: torch.device
) -> Iterator[_Encoded]:
    rows_of = positions_by_key(members.digests)

    def placed(shard: Shard) -> _Encoded:
        rows = [rows_of[digest] for digest in shard.digests]
        copies = np.repeat(np.arange(len(rows)), list(map(len, rows)))
        return _Encoded(np.concatenate(rows), {name: values[copies] for name, values in shard.spaces.items()})

    lacking = set(members.digests)
    for shard in cache.read(members.digests):
        lacking.difference_update(shard.digests)
        yield placed(shard)
    # Ranks may see different caches (other nodes, concurrent runs), so they agree on what is missing.
    if missing := set().union(*ranks.gather(lacking)):
        todo = members.take(np.array(sorted(rows_of[digest][0] for digest in missing)))
        yield from map(placed, ranks.of_every_rank(_fill(cache, encoder, todo, device)))


def _fill(cache: FeatureCache, encoder: Encoder, members: ImageSet, device: torch.device) -> Iterator[Shard]:
    batches = _own_batches(encoder, members, device)
    per_shard = _SHARD_IMAGES // batch_size_for(encoder.preprocessing.size, device)
    while shard := list(islice(batches, per_shard)):
        digests = list(members.digests[np.concatenate([batch.rows for batch in shard])])
        spaces = {name: torch.cat([batch.spaces[name] for batch in shard]) for name in shard[0].spaces}
        if Features.of(spaces).finite_rows().all():
            cache.write(digests, spaces)
        yield Shard(digests, spaces)


def _own_batches(encoder: Encoder, members: ImageSet, device: torch.device) -> Iterator[_Encoded]:
    """Batches are cut before they are dealt, so an image has the same batch on any number of ranks."""
    size, pixels = batch_size_for(encoder.preprocessing.size, device), members.pixels(encoder.preprocessing)
    batches: Sequence[np.ndarray] = ranks.own_share(np.split(np.arange(len(members)), range(size, len(members), size)))
    loaded = read_ahead(pixels, [members.indices[rows] for rows in batches], device)
    encoder.to(device).images_forwarded += len(members)
    description = f"{'Domain filter' if 'domain' in encoder.offers else 'Classifier'} on {members.name}"
    with evaluating(encoder), progress_bar(description, sum(map(len, batches)), visible=ranks.rank() == 0) as bar:
        for rows, images in zip(batches, loaded, strict=True):
            with full_precision(device):
                spaces = encoder(to_float(sent_to(images, device)))
            # Copied, since a class token is a view that would keep every patch token alive.
            yield _Encoded(rows, {name: values.to("cpu", copy=True) for name, values in spaces.items()})
            bar.update(len(rows))


def _finite(spaces: Spaces, members: ImageSet) -> Spaces:
    spoilt = members.samples[~Features.of(spaces).finite_rows().numpy()]
    if len(spoilt) == len(members):
        raise DfcError("The network's features are not finite for any image. If training has diverged, lower its rate.")
    if len(spoilt):
        raise DfcError(
            f"The network's features are not finite (NaN) for {len(spoilt):,} image(s) of {members.name}: "
            f"{', '.join(spoilt[:5])}. Remove those images, or mend the network."
        )
    return spaces
