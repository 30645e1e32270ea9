"""A guard's report card: what it will do, in a few plain lines."""

import logging

import pandas as pd
from scipy import stats

from dfc.features.int8 import Int8Encoder
from dfc.guard.results import EvaluationResult
from dfc.guard.state import OWN_LABELS, GuardState
from dfc.ood.conformal import images_needed, rate_margin
from dfc.ood.remoteness import OTHER_DOMAIN

log = logging.getLogger(__name__)

_POOR_CATCH = 40  # percent
_CONFUSED_BELOW = 90  # accuracy, in percent
_FULL_SIZE = 224
_ENOUGH_IMAGES = 1000  # of a class, to fit on
_CLEARLY_BETTER = 0.03  # in accuracy
_SIGNIFICANCE = 0.01
_MOST_NAMED = 5
_FEWEST_LEFT_OUT = 10  # images, for a class's own share to mean something


def report_card(state: GuardState) -> list[str]:
    """Accuracy, false alarms and the forecast, as far as they were measured."""
    return [*_figures(state), *_what_it_has_learnt(state), *_what_it_lets_pass(state)]


def _figures(state: GuardState) -> list[str]:
    result, rate = state.forecast, state.false_alarm_rate
    promise = [_false_alarms(state), *_of_fixed_alarms(state), *_of_rare_classes(state)]
    if len(state.classes) < 2:
        return [*promise, "Forecast: none, since that needs two classes or more, to leave one out."]
    if result is None:
        return [*promise, *_without_labels(state)]
    table = result.table([rate])
    known, unknown = (table[table["kind"] == kind] for kind in ("known", "unknown"))
    overall, absent = known.iloc[0], [name for name in state.taught if name not in set(known["class"])]
    accuracy, but = overall["accuracy"], f", none of them of {_some(absent)}" if absent else ""
    lines = [
        f"Accuracy{' at this site' if state.site else ''}: {accuracy:.1f}% on {overall['images']:,} calibration "
        f"images{but}. It is likely {overall['accuracy_low']:.1f}% to {overall['accuracy_high']:.1f}%."
    ]
    lines += [*_each_alone(result, accuracy), *promise]
    if unknown.empty and state.is_tuned:
        return [*lines, "Forecast: none, since the network was trained on these classes, so none can be left out."]
    if unknown.empty or unknown["images"].iloc[0] < 2 * _FEWEST_LEFT_OUT:
        return [*lines, "Forecast: none, since too few images remain or are tried when a class is left out."]
    return [*lines, *_forecast(state, unknown, accuracy)]


def _without_labels(state: GuardState) -> list[str]:
    learnt = "It has learnt this site with its own labels, right or wrong. " if state.site == OWN_LABELS else ""
    return [
        "Accuracy and catches are not known for these calibration images, which have no labels.",
        f"  {learnt}If the source has changed, many accepted labels may be wrong, and labels are the only way to "
        "know or mend that. Give `dfc guard calibrate` images in folders of their classes, or a table.",
    ]


def _what_it_has_learnt(state: GuardState) -> list[str]:
    lines = [f"Tolerates small changes of: {', '.join(state.tolerates)}."] if state.tolerates else []
    if count := len(state.scorer.rejects.examples):
        lines.append(f"It catches more images like the {count:,} rejected ones than of other kinds.")
    return lines


def with_cautions(state: GuardState) -> GuardState:
    """The same guard, once its cautions are logged."""
    for caution in cautions(state):
        log.warning(caution)
    return state


def cautions(state: GuardState) -> list[str]:
    """Of classes whose calibration images raise clearly more than their share of the false alarms."""
    if state.forecast is None or len(state.classes) < 2:
        return []
    result, rate, findings = state.forecast, state.false_alarm_rate, []
    for label, name in sorted(enumerate(result.names), key=lambda pair: pair[1]):
        p_values = result.p_values[result.is_known & (result.classes == label)]
        alarms, images = int((p_values <= rate).sum()), len(p_values)
        if alarms > 2 * rate * images and stats.binom.sf(alarms - 1, images, rate) < _SIGNIFICANCE:
            findings.append(f"{name} ({alarms} alarms among {images} calibration images)")
    if not findings:
        return []
    caution = f"These classes may get far more false alarms than {100 * rate:g}%: {_some(findings)}. Add images."
    offer = f" With about {5 * images_needed(rate):,} of a class, `dfc guard fit --per-class` holds the rate for it."
    return [caution if state.per_class else caution + offer]


def _false_alarms(state: GuardState) -> str:
    rate, images = state.false_alarm_rate, len(state.scorer.calibration)
    low, high = rate_margin(images, rate)
    promise = f"False alarms: at most {100 * rate:g}% on average"
    if state.uncovered:
        promise += f", or {rate + state.uncovered:.1%} counting the classes too small to calibrate on"
    if not state.groups_scenes:
        promise += ", if no two of its images show one subject, which was not checked"
    fitted = state.classes[: state.fitted_classes]
    others = [name for label, name in enumerate(fitted) if label not in state.scorer.promised_classes]
    if others != fitted:
        has_labels = state.calibration is not None and state.calibration.labels is not None
        promise += ", and for each class" if has_labels else ", and for the images that get each class's label"
        promise += f" but {_some(others)}, with too few images" if others else ""
    margin = f"below {high:.1%}" if len(state.scorer.class_ranks.classes) else f"{low:.1%} to {high:.1%}"
    return f"{promise}. With {images:,} calibration images, this guard's own rate is likely {margin}."


def _of_fixed_alarms(state: GuardState) -> list[str]:
    if not (count := int(state.scorer.calibration.isposinf().sum())):
        return []
    line = f"  {count:,} of those count as alarms at any threshold, which leaves less of the rate for catching."
    if state.junk_shares and not any(state.junk_shares):
        return [f"{line} They stand for classes with too few scenes to calibrate on."]
    return [
        f"{line} They stand for the images that were listed as blank or foreign, and for any class with too few scenes "
        "to calibrate on. Remove any real junk among those images, and add `--junk genuine` if others remain."
    ]


def _what_it_lets_pass(state: GuardState) -> list[str]:
    """Signs of a threshold that catches little, which need no forecast and so serve every kind of guard."""
    lines = ["Blank frames were declared genuine, so a dead camera may pass."] if state.accepts_blanks else []
    if state.calibration is None:
        return lines
    scored = state.scored_calibration
    is_remote = scored.is_foreign & (scored.remoteness > OTHER_DOMAIN)
    if count := int((is_remote & (state.scorer.rank(scored) > state.false_alarm_rate)).sum()):
        lines.append(
            f"To keep its rate, it accepts {count:,} calibration image(s) that are as remote as another domain, so it "
            "may catch little, even of other domains. Check it with `dfc guard evaluate`."
        )
    return lines


def _of_rare_classes(state: GuardState) -> list[str]:
    """Small and taught classes, which rest on cross-validation."""
    promised, lines = {state.classes[label] for label in state.scorer.promised_classes}, []
    if held := [name for name in state.taught if name in promised]:
        lines.append(
            f"  The rate also holds for {_some(held)}, if the taught images were typical. Those that the guard "
            "mistakes for another class or domain may raise more alarms."
        )
    rare = {name for name, is_rare in zip(state.classes, state.is_rare, strict=False) if is_rare}
    named = set(state.taught) if state.per_class else rare
    if others := [name for name in state.classes if name in named - promised]:
        lines.append(
            f"  The rate cannot be promised for {_some(others)}, with few distinct images. The guard is more lenient "
            "with images that get such a label, at some cost in catches. Add more with `dfc guard update`."
        )
    return lines


def _each_alone(result: EvaluationResult, accuracy: float) -> list[str]:
    if "classifier" not in result.alone:
        return []
    own, frozen = result.alone["classifier"], result.alone["frozen"]
    line = f"  The trained network alone gets {own:.1%}, and the frozen one alone {frozen:.1%}."
    if frozen > own + _CLEARLY_BETTER:
        is_worse = frozen > accuracy / 100 + _CLEARLY_BETTER
        comparison = "more" if is_worse else "just as"
        line += f" Training has not helped: `dfc guard fit` needs none, and is {comparison} accurate."
    return [line]


def _forecast(state: GuardState, unknown: pd.DataFrame, accuracy: float) -> list[str]:
    caught, by_class, has_classifier = unknown["alarms"].iloc[0], unknown.iloc[1:], state.scorer.has_classifier
    is_sizeable = by_class["images"] >= _FEWEST_LEFT_OUT
    each = by_class.loc[is_sizeable, "alarms"]
    if len(each) < 2 or not each.min() <= caught <= each.max():  # the small classes then matter
        each = by_class["alarms"]
    source = "known classes left out in turn" + (", for the frozen network alone" if has_classifier else "")
    if state.is_tuned:
        return [
            f"Forecast: none for the tuned network, which has seen every class. Before tuning it was about "
            f"{caught:.0f}% of unknown-class images caught. `dfc guard evaluate` measures it on classes of your own."
        ]
    lines = [
        f"Forecast: about {caught:.0f}% of unknown-class images will be caught, from {each.min():.0f}% to "
        f"{each.max():.0f}% by class ({source})."
    ]
    if len(state.classes) == 2:
        lines.append("  With two classes that is a rough guide, since a single one was left to learn from.")
    if caught < _POOR_CATCH:
        remedies = ["settling the listed junk"] if state.fixed_alarms and any(state.junk_shares) else []
        remedies.append("`dfc guard update --reject`, once you have examples of what it misses")
        frozen = None if state.encoders is None else state.encoders.roles["domain"]
        if frozen is not None and "layers" in frozen.offers:
            remedies.append("`dfc guard fit --tune`, which helps on some datasets")
        elif accuracy < _CONFUSED_BELOW and not has_classifier:
            remedies.append("train a network, since the frozen one confuses the known classes")
        if isinstance(frozen, Int8Encoder):
            remedies.append("a slower speed")
        elif frozen is not None and frozen.preprocessing.size < _FULL_SIZE:
            remedies.append(f"larger images than {frozen.preprocessing.size} px")
        if len(state.gallery.labels) < _ENOUGH_IMAGES * len(state.classes):
            remedies.append("more images of each class")
        remedies.append("a higher false-alarm rate")
        passing = "most that are unlike the rejected ones" if len(state.scorer.rejects.examples) else "most"
        lines.append(f"  That is poor: {passing} will pass as known. What may help: {'; '.join(remedies)}.")
    return lines


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
