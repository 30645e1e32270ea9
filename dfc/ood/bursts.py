"""Which frames of a stream show a scene that it has shown already, judged from their features.

Frames of one scene are one draw, and a test that counted them all would find what is not there.
"""

import numpy as np
import torch
from torch import Tensor

from dfc.ood import kernel
from dfc.ood.matmul import product

_WIDTH = 512  # a random projection this wide keeps squared distances to about 6%
_MOST_KNOWN, _REMEMBERED, _CHUNK = 1024, 4096, 256
_NEIGHBOUR = 5
_LAXEST_RATIO = 0.45
_LONGEST_PAN = 4  # in reaches
_CLOSE_CALLS = 0.05  # the share of distinct images whose nearest neighbour sets the ratio


class Bursts:
    """A frame repeats a scene if it is far nearer to it than to its fifth nearest known image.

    How much nearer is read from images that are known to be distinct, since in few dimensions they come close by
    chance. It remembers the last 4,096 scenes, and the last frame, so that a slow pan is one scene too
    until it has come as far as a distinct image would.
    """

    def __init__(self, known: Tensor, distinct: Tensor) -> None:
        """Both hold one point for each scene, and share no scene."""
        self._projection = None
        if known.shape[1] > _WIDTH:
            self._projection = torch.randn(known.shape[1], _WIDTH, generator=torch.Generator().manual_seed(0))
            self._projection = self._projection.T.contiguous()
        self._known = self._project(known[kernel.choose_landmarks(torch.zeros(len(known)), _MOST_KNOWN)])
        distinct = self._project(distinct[kernel.choose_landmarks(torch.zeros(len(distinct)), _MOST_KNOWN)])
        nearest, spacings = self._neighbours(distinct)
        # The images of another site are all far from the known ones, and come close to each other instead.
        nearest = nearest.minimum(kernel.distances_between(distinct, distinct).fill_diagonal_(torch.inf).amin(dim=1))
        close_call = (nearest / spacings.clamp(min=1e-12)).quantile(_CLOSE_CALLS).item()
        self._ratio = min(_LAXEST_RATIO, close_call**2)  # squared, which makes a chance match rare
        self._usual_spacing = spacings.median()
        self._points = self._known[:0]  # of the remembered scenes
        self._numbers: list[int] = []
        self._last: tuple[Tensor, int] | None = None
        self.scenes = 0

    def number(self, points: Tensor) -> list[int]:
        """The scene of each of the next frames. New scenes count up from 0."""
        return [number for chunk in points.split(_CHUNK) for number in self._place(self._project(chunk))]

    def _place(self, points: Tensor) -> list[int]:
        candidates, held = torch.cat([self._points, points]), len(self._numbers)
        distances, reaches = kernel.distances_between(points, candidates).numpy(), self._reach(points).tolist()
        is_scene, numbers = np.arange(len(candidates)) < held, list(self._numbers)
        for row, (point, reach) in enumerate(zip(points, reaches, strict=True)):
            to_scenes = np.where(is_scene, distances[row], np.inf)
            is_near_a_scene = to_scenes.min() <= _LONGEST_PAN * reach
            if is_near_a_scene and self._last is not None and (point - self._last[0]).square().sum() <= reach:
                numbers.append(self._last[1])
            elif to_scenes.min() <= reach:
                numbers.append(numbers[to_scenes.argmin()])
            else:
                numbers.append(self.scenes)
                is_scene[held + row] = True
                self.scenes += 1
            self._last = point, numbers[-1]
        kept = np.flatnonzero(is_scene)[-_REMEMBERED:]
        self._points, self._numbers = candidates[kept], np.array(numbers)[kept].tolist()
        return numbers[held:]

    def _reach(self, points: Tensor) -> Tensor:
        # Capped, or images that are all far from the known ones would pass for one scene.
        reach = self._ratio * self._neighbours(points)[1].minimum(self._usual_spacing)
        return reach.maximum(1e-5 * points.square().sum(dim=1)).nan_to_num(posinf=0)  # copies, whatever the rounding

    def _neighbours(self, points: Tensor) -> tuple[Tensor, Tensor]:
        count = min(_NEIGHBOUR, len(self._known))
        chunks = (kernel.distances_between(chunk, self._known) for chunk in points.split(kernel.CHUNK))
        distances = torch.cat([chunk.topk(count, largest=False).values for chunk in chunks])
        return distances[:, 0], distances[:, -1]

    def _project(self, points: Tensor) -> Tensor:
        return points if self._projection is None else product(points, self._projection.T)
