"""Out-of-domain sets that a finished run went on without, and that can be had by now."""

import logging
from contextlib import suppress

from dfc.data.sources.ood_sets import TUNING_SET
from dfc.errors import DfcError
from dfc.evaluation.flags import evaluation_settings
from dfc.evaluation.settings import EvaluationSettings
from dfc.runs.folder import RunFolder
from dfc.runs.settings import Settings

log = logging.getLogger(__name__)


def late_sets(folder: RunFolder, settings: Settings, *, fetch: bool) -> list[str]:
    """Those that another evaluation would add. Without `fetch`, only sets that are on the disk count."""
    record = folder.record()
    if "tuning_set" not in record:  # it measured accuracy alone
        return []
    evaluation, arrived = evaluation_settings(settings), []
    for name in evaluation.outside_names:
        if name not in (*record["ood_sets"], record["tuning_set"]) and (fetch or _is_on_disk(evaluation, name)):
            try:
                if set(evaluation.load_outside(name).digests) - _tuning_images(evaluation, record["tuning_set"]):
                    arrived.append(name)
            except DfcError as error:
                log.warning(f"The out-of-domain set {name} is still not available: {error}")
    return arrived


def _is_on_disk(evaluation: EvaluationSettings, name: str) -> bool:
    return evaluation.is_at_hand(name) or (name == TUNING_SET and evaluation.is_at_hand("tin"))


def _tuning_images(evaluation: EvaluationSettings, name: str | None) -> set[str]:
    """A set that has no others was left out for that reason, and would be again."""
    if name is not None and _is_on_disk(evaluation, name):
        with suppress(DfcError):
            return set(evaluation.load_outside(name).digests)
    return set()
