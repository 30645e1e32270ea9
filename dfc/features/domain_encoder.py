"""The frozen network behind the domain filter. It sees each original image once, ever."""

import hashlib
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from dfc.data.images import Images, content_hash
from dfc.data.pixels.preprocessing import Preprocessing
from dfc.data.pixels.store import Pixels
from dfc.features import ranks
from dfc.features.cache import FeatureCache
from dfc.features.extraction import batch_size_for, forward_batches
from dfc.networks import dinov2
from dfc.networks.backbone import Backbone
from dfc.networks.weights import find_weights, timm_config

_SHARD_IMAGES = 1024  # the most work that a kill can lose


class DomainEncoder:
    def __init__(self, name: str = dinov2.NAME, image_size: int = 224, weights: str | None = None) -> None:
        config = timm_config(name)
        crop_fraction = dinov2.CROP_FRACTION if name == dinov2.NAME else min(1.0, config.crop_pct)
        self.preprocessing = Preprocessing(image_size, "crop", crop_fraction, config.interpolation)
        self._weights = find_weights(name, weights)
        with torch.random.fork_rng(devices=[]):  # construction draws numbers that training would miss
            self.network = Backbone(name, image_size, self._weights).eval().requires_grad_(False)
        self.images_forwarded = 0

    @cached_property
    def cache(self) -> FeatureCache:
        with self._weights.open("rb") as file:
            weights_digest = hashlib.file_digest(file, "sha256").hexdigest()
        identity = f"{self.network.name} {weights_digest} {self.preprocessing} float32"
        return FeatureCache(content_hash(identity.encode()).hexdigest())

    def __call__(self, images: Images, device: torch.device, name: str) -> Tensor:
        """[N, D] on the CPU, the same on every rank. All ranks must call it."""
        known = self.cache.read(images.digests)
        # Ranks may see different caches (other nodes, concurrent runs), so they agree on what is missing.
        missing = set().union(*ranks.gather(set(images.digests) - known.keys()))
        if missing:
            first_positions = {digest: at for at, digest in reversed(list(enumerate(images.digests)))}
            todo = np.array(sorted(first_positions[digest] for digest in missing))
            for share in ranks.gather(self._compute(images, todo, device, name)):
                known |= share
            self.images_forwarded += len(todo)
        return torch.from_numpy(np.stack([known[digest] for digest in images.digests]))

    def _compute(self, images: Images, todo: np.ndarray, device: torch.device, name: str) -> dict[str, np.ndarray]:
        pixels = Pixels(images, self.preprocessing)
        batches = forward_batches(self.network.to(device), pixels, todo, device, f"Domain filter on {name}")
        on_cpu = ((todo[positions], features.cpu().numpy().copy()) for positions, features in batches)
        computed: dict[str, np.ndarray] = {}
        while shard := list(islice(on_cpu, _SHARD_IMAGES // batch_size_for(self.preprocessing.size, device))):
            indices, features = (np.concatenate(column) for column in zip(*shard, strict=True))
            self.cache.write(list(images.digests[indices]), features)
            computed |= dict(zip(images.digests[indices], features, strict=True))
        return computed
