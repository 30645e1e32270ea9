"""`dfc guard`: fit, evaluate, score, discover, update, calibrate and export."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

import dfc
from dfc.cli.data import (
    add_filter_options,
    add_mapping_options,
    add_reading_options,
    add_scenes_option,
    check_inputs,
    given_to,
)
from dfc.cli.parsing import Parser
from dfc.errors import DfcError

if TYPE_CHECKING:
    from dfc.guard.guard import Guard


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(prog="dfc guard", description="Flag unknown classes and wrong kinds of image.")
    commands = parser.add_subparsers(required=True)
    fit = commands.add_parser("fit", help="make a guard from DINOv2, frozen or tuned on your images")
    evaluate = commands.add_parser("evaluate", help="accuracy, false alarms and catches, by class and rate")
    score = commands.add_parser("score", help="write a verdict for each image")
    discover = commands.add_parser("discover", help="find new classes in a batch, judged together")
    update = commands.add_parser("update", help="teach a guard more classes, examples or rejects, with no training")
    calibrate = commands.add_parser("calibrate", help="move a guard to a new site or camera")
    export = commands.add_parser("export", help="write one ONNX graph")
    runners = {fit: _fit, evaluate: _evaluate, score: _score, discover: _discover, update: _update}
    for command, run in (runners | {calibrate: _calibrate, export: _export}).items():
        command.set_defaults(run=run)
        if command is not fit:
            exported = "; or an exported .onnx file, which needs no torch" if command is score else ""
            command.add_argument("guard", type=Path, help=f"a guard's folder, or a run's{exported}")
            own = "a class or package of yours that a run's guard may import; may be given several times"
            command.add_argument("--allow", action="append", metavar="CLASS", help=own)
        if command is not export:
            command.add_argument("--device", help="default: cuda if there is one, else cpu")
    for command in (fit, evaluate, score, calibrate, export):
        default = "0.05" if command is fit else "the guard's own"
        command.add_argument("--false-alarm-rate", type=float, help=f"default: {default}")
    for command in (score, export):
        unsure = "an image that raises no alarm is `unsure` if its label has less confidence, such as 0.9"
        command.add_argument("--min-confidence", type=float, help=unsure)
    for command in (score, discover):
        command.add_argument("images", type=Path, nargs="+", help="images, videos, or folders to search at any depth")
        command.add_argument("--training-images", help="a folder with the training images, for the page")
    for command in (fit, update, calibrate):
        command.add_argument("--out", type=Path, required=True, help="the new guard's folder")
        command.add_argument("--overwrite", action="store_true", help="replace a guard that is there")
        add_scenes_option(command, "yes" if command is fit else "as the guard was fitted")
    for command in (fit, calibrate):
        about = "blank and plainly foreign images: `alarm` counts them towards the rate (default), `drop` leaves them "
        about += "out as no part of your source, and `genuine` treats them as any others, but blanks only if need be"
        command.add_argument("--junk", choices=("alarm", "drop", "genuine"), help=about)

    fit.add_argument("images", help="class folders, a flat folder, a CSV, an image list or a MedMNIST .npz")
    add_reading_options(fit)
    add_mapping_options(fit)
    add_filter_options(fit, usual_size="the speed's, but at most 168 with --tune")
    speeds = "the faster ones catch less, and need the extra `onnx` (default: exact)"
    fit.add_argument("--speed", choices=("exact", "balanced", "fast"), help=speeds)
    fit.add_argument("--tune", action="store_true", help="first adapt the network to the classes (minutes on a CPU)")
    changes = "small changes that raise no alarm: any of light blur compression noise zoom (default: all), or none"
    fit.add_argument("--tolerate", nargs="+", metavar="CHANGE", help=changes)
    fit.add_argument("--unseen", help="if --filter-model is a run: images of the same classes that it never trained on")
    fit.add_argument("--images-are-unseen", action="store_true", help="or state that it never trained on the images")
    fit.add_argument("--seed", type=int, help="chooses the splits (default: 0)")
    fit.add_argument("--thumbnails", action="store_true", help="store small copies of the training images for --html")
    fit.add_argument("--per-class", action="store_true", help="hold the rate for each class that has enough images")
    evaluate.add_argument("images", nargs="?", help="labelled, as for fit (default: the guard's own forecast)")
    evaluate.add_argument("--image-root", help="where the paths in a CSV or list start (default: its folder)")
    good = "for a guard with one class or none: the classes to accept (default: its own, or one such as `good`)"
    evaluate.add_argument("--known", nargs="*", metavar="CLASS", help=good)
    evaluate.add_argument("--out", type=Path, default=Path("guard_evaluation"), help="default: guard_evaluation")
    limit = "name the --min-confidence at which at most this share of the accepted images is wrong, such as 0.01"
    evaluate.add_argument("--max-error", type=float, help=limit)
    score.add_argument("--out", type=Path, default=Path("verdicts.csv"), help="default: verdicts.csv")
    score.add_argument("--html", type=Path, nargs="?", const=True, help="a page of the alarms (default: beside --out)")
    discover.add_argument("--out", type=Path, default=Path("discovery"), help="a folder (default: discovery)")
    discover.add_argument("--false-discovery-rate", type=float, default=0.1, help="default: 0.1")
    update.add_argument("images", nargs="?", help="labelled, as for fit; or the labels.csv that a review page saves")
    update.add_argument("--reject", type=_named_path, nargs="+", metavar="IMAGES", help="catch more images like these")
    add_reading_options(update)
    update.add_argument("--junk", choices=("alarm", "genuine"), help="`genuine` learns foreign images too")
    labelled = "images or videos of known classes; the labels of class folders, or of a table, are used"
    calibrate.add_argument("images", type=Path, nargs="+", help=labelled)
    add_reading_options(calibrate)
    export.add_argument("--out", type=Path, default=Path("guard.onnx"), help="default: guard.onnx")
    arguments = parser.parse_args(argv)
    check_inputs(arguments)
    arguments.run(arguments)
    return 0


def _named_path(text: str) -> Path:
    """An unset shell variable would otherwise stand for the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("it needs a path, and this one is empty")
    return Path(text)


def _fit(arguments: argparse.Namespace) -> None:
    dfc.Guard.check_destination(arguments.out, overwrite=arguments.overwrite)
    _save(dfc.Guard.fit(**given_to(dfc.Guard.fit, arguments)), arguments)


def _evaluate(arguments: argparse.Namespace) -> None:
    from dfc.review.evaluation_page import evaluate_to_folder

    options = {"rate": arguments.false_alarm_rate, "known": arguments.known, "image_root": arguments.image_root}
    options["max_error"] = arguments.max_error
    print(*evaluate_to_folder(_load(arguments), arguments.guard, arguments.images, arguments.out, **options), sep="\n")


def _score(arguments: argparse.Namespace) -> None:
    _check_images(arguments.images)
    if arguments.guard.is_file():
        return _score_exported(arguments)
    from dfc.review.alarms_page import score_images

    out, rate = arguments.out, arguments.false_alarm_rate
    html = out.parent / f"{out.stem}.html" if arguments.html is True else arguments.html
    print(
        *score_images(_load(arguments), arguments.guard, arguments.images, out, html, rate, arguments.min_confidence),
        sep="\n",
    )


def _score_exported(arguments: argparse.Namespace) -> None:
    from dfc.guard.verdicts import write_verdicts

    for option in ("html", "false_alarm_rate", "min_confidence", "training_images", "device"):
        if getattr(arguments, option) not in (None, "cpu"):
            raise DfcError(
                f"--{option.replace('_', '-')} needs the guard's folder. An exported guard gives verdicts alone, on "
                "the CPU, at the rate and the confidence that it was exported with."
            )
    tally = write_verdicts(dfc.ExportedGuard(arguments.guard).stream(arguments.images), arguments.out)
    print(*tally.lines(), f"Wrote {arguments.out}", sep="\n")


def _discover(arguments: argparse.Namespace) -> None:
    _check_images(arguments.images)
    from dfc.review.alarms_page import discover_to_folder

    rate = arguments.false_discovery_rate
    print(*discover_to_folder(_load(arguments), arguments.guard, arguments.images, arguments.out, rate), sep="\n")


def _update(arguments: argparse.Namespace) -> None:
    if arguments.reject:
        _check_images(arguments.reject)
    dfc.Guard.check_destination(arguments.out, overwrite=arguments.overwrite)
    guard = _load(arguments)
    _save(guard.update(**given_to(guard.update, arguments)), arguments)


def _calibrate(arguments: argparse.Namespace) -> None:
    _check_images(arguments.images)
    dfc.Guard.check_destination(arguments.out, overwrite=arguments.overwrite)
    guard = _load(arguments)
    _save(guard.calibrate(**given_to(guard.calibrate, arguments)), arguments)


def _export(arguments: argparse.Namespace) -> None:
    arguments.device = "cpu"
    guard = _load(arguments)
    guard.export(arguments.out, false_alarm_rate=arguments.false_alarm_rate, min_confidence=arguments.min_confidence)
    rate = arguments.false_alarm_rate or guard.false_alarm_rate
    unsure = (
        f", and the verdict `unsure` below a confidence of {arguments.min_confidence:g}"
        if arguments.min_confidence
        else ""
    )
    print(f"Wrote {arguments.out}, with a fixed false-alarm rate of {100 * rate:g}%{unsure}.")


def _check_images(paths: list[Path]) -> None:
    from dfc.features.inputs import check_paths

    check_paths(paths)


def _load(arguments: argparse.Namespace) -> "Guard":
    return dfc.Guard.load(arguments.guard, **given_to(dfc.Guard.load, arguments))


def _save(guard: "Guard", arguments: argparse.Namespace) -> None:
    guard.save(arguments.out, overwrite=arguments.overwrite)
    kind = f"{len(guard.classes)} classes" if guard.classes else "a domain filter with no classes"
    print(
        f"Saved {arguments.out}: {kind}, calibrated on {guard.calibration_images:,} images for a false-alarm rate of "
        f"{100 * guard.false_alarm_rate:g}%."
    )
    print(guard.report_card)
