"""What is measured during training, on samples of validation images."""

from collections.abc import Callable

from dfc.evaluation import meter
from dfc.evaluation.sets import Sets
from dfc.features.sets import ImageSet
from dfc.ood.features import Features
from dfc.ood.results import IN_DOMAIN_SET, compare, summarise
from dfc.ood.suite import Suite


def curve_point(samples: Sets[ImageSet], read: Callable[[ImageSet], Features], suite: Suite) -> dict[str, float]:
    """Detectors keep their defaults, because the tuning set is what the out-of-domain curve is drawn on."""
    train, val = read(samples.parts["train"]), read(samples.parts["val"])
    outside = {IN_DOMAIN_SET: read(samples.parts["adjacent_val"])} if "adjacent_val" in samples.parts else {}
    metrics = {}
    if samples.tuning is not None:
        outside["tuning"] = read(samples.tuning)
        unseen = [read(image_set) for image_set in samples.outside.values()]
        metrics = meter.as_metrics(meter.read_meter(train, val, outside["tuning"], unseen))
    suite.fit(train, val)
    results = compare(suite.score(val), {name: suite.score(features) for name, features in outside.items()})
    return metrics | {f"val_ood/{key}": value for key, value in summarise(results).items()}


def untrained_bounds(samples: Sets[ImageSet], read: Callable[[ImageSet], Features]) -> meter.Bounds:
    """The collapse meter's control, read before the first update."""
    if samples.tuning is None or not samples.outside:
        return {}
    train, val, tuning = map(read, [samples.parts["train"], samples.parts["val"], samples.tuning])
    bounds = meter.read_meter(train, val, tuning, [read(image_set) for image_set in samples.outside.values()])
    return {"untrained": bounds["classifier"]} if bounds else {}
