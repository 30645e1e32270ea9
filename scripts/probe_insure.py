"""What fresh linear probes find in the units that INSURE's mask keeps and discards, and in a random split of z.

usage: python scripts/probe_insure.py RUN...

Probes learn from half of the sources' validation images, and are tested on the other half and on the target.
"""

import sys

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from dfc import Run


def probe(features: np.ndarray, answers: np.ndarray) -> Pipeline:
    """Its penalty is chosen by leaving out one of these images at a time."""
    return make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 4, 9))).fit(features, answers)


def measure(run: Run) -> list[dict[str, object]]:
    """A row for each choice of units, in percent."""
    val, target = run.features("val"), run.features("target")
    z, labels = val.space("z").numpy(), np.asarray(val.labels)
    domains = np.array([name.split("/")[-3] for name in np.asarray(val.samples)])  # <domain>/<class>/<image>
    kept = ~val.space("z_prime").numpy().any(axis=0)
    if kept.all() or not kept.any():
        sys.exit("A run's mask does not split z: it is soft, or all its units are on or off.")
    shuffled = np.random.default_rng(0).permutation(kept)
    choices = {"z*": kept, "random, as many as z*": shuffled, "z′": ~kept, "random, as many as z′": ~shuffled}
    rows = []
    for name, units in choices.items():
        seen, unseen, of_target = z[::2, units], z[1::2, units], target.space("z").numpy()[:, units]
        of_class, of_domain = probe(seen, labels[::2]), probe(seen, domains[::2])
        shares = {
            "share of z": units.mean(),
            "class, sources": accuracy_score(labels[1::2], of_class.predict(unseen)),
            "class, target": accuracy_score(target.labels, of_class.predict(of_target)),
            "domain, balanced": balanced_accuracy_score(domains[1::2], of_domain.predict(unseen)),
        }
        rows.append({"units": name} | {key: 100 * share for key, share in shares.items()})
    return rows


if __name__ == "__main__":
    table = pd.DataFrame([row for path in sys.argv[1:] for row in measure(Run(path))])
    print(table.groupby("units", sort=False).agg(["mean", "min", "max"]).round(1).to_string())
