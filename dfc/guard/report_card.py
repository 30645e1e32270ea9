"""A guard's report card: what it will do, in a few plain lines."""

import pandas as pd
from scipy import stats

from dfc.features.int8 import Int8Encoder
from dfc.guard.state import GuardState
from dfc.guard.trial import Trial
from dfc.ood.conformal import images_needed, rate_margin

_POOR_CATCH = 40  # percent
_CONFUSED_BELOW = 90  # accuracy, in percent
_FULL_SIZE = 224
_FEW_IMAGES, _ENOUGH_IMAGES = 100, 1000  # of a class, to fit on
_SMALL_SHARE = 0.2  # of the largest class
_CLEARLY_BETTER = 0.03  # in accuracy
_SIGNIFICANCE = 0.01
_MOST_NAMED = 5
_FEWEST_LEFT_OUT = 10  # images, for a class's own share to mean something


def report_card(guard: GuardState) -> list[str]:
    """Accuracy, false alarms and the forecast, as far as the guard's rehearsal tells them."""
    trial, rate = guard.rehearsal, guard.false_alarm_rate
    if len(guard.classes) < 2:
        return [_false_alarms(guard), "Forecast: none, since that needs two classes or more, to leave one out."]
    if trial is None:
        advice = "`dfc guard evaluate` measures both on labelled images"
        return [
            _false_alarms(guard),
            *_of_taught(guard),
            f"Accuracy and catches are not known for these calibration images: {advice}.",
        ]
    table = trial.table([rate])
    known, unknown = (table[table["kind"] == kind] for kind in ("known", "unknown"))
    accuracy = known["accuracy"].iloc[0]
    lines = [f"Accuracy: {accuracy:.1f}% on {known['images'].iloc[0]:,} images that it was not fitted on."]
    lines += [*_each_alone(trial, accuracy), _false_alarms(guard), *_of_taught(guard)]
    if guard.memory is not None and guard.memory.is_updated:
        return [*lines, "Forecast: none after an update. `dfc guard evaluate` measures catches on labelled images."]
    if unknown.empty or unknown["images"].iloc[0] < 2 * _FEWEST_LEFT_OUT:
        return [*lines, "Forecast: none, since too few images remain or are tried when a class is left out."]
    return [*lines, *_forecast(guard, trial, unknown, accuracy)]


def cautions(guard: GuardState) -> list[str]:
    """Of classes that are likely to get more than their share of the false alarms."""
    if guard.rehearsal is None or len(guard.classes) < 2:
        return []
    rate, sizes = guard.false_alarm_rate, dict(zip(guard.classes, guard.rehearsal.learnt_from, strict=True))
    seen = guard.rehearsal.table([rate]).query("kind == 'known'").iloc[1:].set_index("class")
    promised = {guard.classes[place] for place in guard.judge.promised_classes}
    findings = []
    for name in sorted(set(guard.classes) - promised):
        images, share = (seen.at[name, "images"], seen.at[name, "alarms"] / 100) if name in seen.index else (0, 0)
        alarms = round(images * share)
        if share > 2 * rate and stats.binom.sf(alarms - 1, images, rate) < _SIGNIFICANCE:
            findings.append(f"{name} ({alarms} alarms among {images} calibration images)")
        elif sizes[name] < min(_FEW_IMAGES, _SMALL_SHARE * max(sizes.values())):
            findings.append(f"{name} (only {sizes[name]} distinct images to learn from)")
    if not findings:
        return []
    caution = f"These classes may get far more false alarms than {100 * rate:g}%: {_some(findings)}. Add images."
    offer = f" With about {5 * images_needed(rate):,} of a class, `dfc guard fit --per-class` holds the rate for it."
    return [caution if promised else caution + offer]


def _false_alarms(guard: GuardState) -> str:
    rate, images = guard.false_alarm_rate, len(guard.judge.calibration)
    low, high = rate_margin(images, rate)
    promise = f"False alarms: at most {100 * rate:g}% on average"
    if guard.rehearsal is not None and guard.rehearsal.uncovered:
        promise += f", or {rate + guard.rehearsal.uncovered:.1%} counting the classes too small to calibrate on"
    fitted = guard.classes[: len(guard.classes) - len(guard.taught)]
    if not (promised := [place for place in guard.judge.promised_classes if place < len(fitted)]):
        return (
            f"{promise}. With {images:,} calibration images, this guard's own rate is likely {low:.1%} to {high:.1%}."
        )
    others = [name for place, name in enumerate(fitted) if place not in promised]
    but = f" but {_some(others)}, with too few images" if others else ""
    return f"{promise}, and for each class{but}. Over all classes, this guard's own rate is likely below {high:.1%}."


def _of_taught(guard: GuardState) -> list[str]:
    promised, lines = {guard.classes[place] for place in guard.judge.promised_classes}, []
    if held := [name for name in guard.taught if name in promised]:
        lines.append(
            f"  It also holds for {_some(held)}, if the taught images were a fair sample, except for images that get "
            "another class's label: covering those would let unknown classes pass."
        )
    others = [name for name in guard.taught if name not in promised]
    if others and not guard.uncalibrated:
        lines.append(f"  It covers {_some(others)} as far as the images given to `calibrate` did.")
    elif others:
        lines.append(
            f"  It cannot be promised for {_some(others)}: that needs {images_needed(guard.false_alarm_rate):,} "
            "distinct images of a taught class. Add more with `dfc guard update`."
        )
    return lines


def _each_alone(trial: Trial, accuracy: float) -> list[str]:
    if "classifier" not in trial.alone:
        return []
    own, frozen = trial.alone["classifier"], trial.alone["frozen"]
    line = f"  The trained network alone gets {own:.1%}, and the frozen one alone {frozen:.1%}."
    if frozen > own + _CLEARLY_BETTER:
        is_worse = frozen > accuracy / 100 + _CLEARLY_BETTER
        line += f" Training has not helped: `dfc guard fit` labels {'better' if is_worse else 'as well'} without it."
    return [line]


def _forecast(guard: GuardState, trial: Trial, unknown: pd.DataFrame, accuracy: float) -> list[str]:
    caught, by_class, has_classifier = unknown["alarms"].iloc[0], unknown.iloc[1:], len(guard.judge.terms) > 1
    is_sizeable = by_class["images"] >= _FEWEST_LEFT_OUT
    each = by_class.loc[is_sizeable, "alarms"] if is_sizeable.sum() > 1 else by_class["alarms"]
    source = "known classes left out in turn" + (", for the frozen network alone" if has_classifier else "")
    lines = [
        f"Forecast: about {caught:.0f}% of unknown-class images will be caught, from {each.min():.0f}% to "
        f"{each.max():.0f}% by class ({source})."
    ]
    if len(guard.classes) == 2:
        lines.append("  With two classes that is a rough guide, since a single one was left to learn from.")
    if caught < _POOR_CATCH:
        remedies = []
        if accuracy < _CONFUSED_BELOW and not has_classifier:
            remedies.append("train a network, since the frozen one confuses the known classes")
        frozen = None if guard.encoders is None else guard.encoders.roles["domain"]
        if isinstance(frozen, Int8Encoder):
            remedies.append("a slower speed")
        elif frozen is not None and frozen.preprocessing.size < _FULL_SIZE:
            remedies.append(f"larger images than {frozen.preprocessing.size} px")
        if sum(trial.learnt_from) < _ENOUGH_IMAGES * len(guard.classes):
            remedies.append("more images of each class")
        remedies.append("a higher false-alarm rate")
        lines.append(f"  That is poor: most will pass as known. What may help: {'; '.join(remedies)}.")
    return lines


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
