"""`dfc guard`: fit, evaluate, score, discover, update, calibrate and export."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import dfc
from dfc.cli.data import add_filter_options, add_reading_options, check_inputs, given_to
from dfc.cli.parsing import Parser
from dfc.errors import DfcError

if TYPE_CHECKING:
    from dfc.guard.guard import Guard
    from dfc.guard.state import GuardState


def main(argv: list[str]) -> int:
    """Run the command, and return its exit status."""
    parser = Parser(prog="dfc guard", description="Flag unknown classes and wrong kinds of image.")
    commands = parser.add_subparsers(required=True)
    fit = commands.add_parser("fit", help="make a guard from frozen DINOv2, with no training")
    evaluate = commands.add_parser("evaluate", help="accuracy, false alarms and catches, by class and rate")
    score = commands.add_parser("score", help="write a verdict for each image")
    discover = commands.add_parser("discover", help="find new classes in a batch, judged together")
    update = commands.add_parser("update", help="teach a guard more classes or examples, with no training")
    calibrate = commands.add_parser("calibrate", help="renew the promise for a new site's images")
    export = commands.add_parser("export", help="write one ONNX graph")
    runners = {fit: _fit, evaluate: _evaluate, score: _score, discover: _discover, update: _update}
    for command, run in (runners | {calibrate: _calibrate, export: _export}).items():
        command.set_defaults(run=run)
        if command is not fit:
            exported = "; or an exported .onnx file, which needs no torch" if command is score else ""
            command.add_argument("guard", type=Path, help=f"a guard's folder, or a run's{exported}")
        if command is not export:
            command.add_argument("--device", help="default: cuda if there is one, else cpu")
    for command in (fit, evaluate, score, calibrate, export):
        default = "0.05" if command is fit else "the guard's own"
        command.add_argument("--false-alarm-rate", type=float, help=f"default: {default}")
    for command in (score, discover, calibrate):
        command.add_argument("images", type=Path, nargs="+", help="files, or folders to search at any depth")
    for command in (score, discover):
        command.add_argument("--training-images", help="where the training images are now, if they have moved")
    for command in (fit, update, calibrate):
        command.add_argument("--out", type=Path, required=True, help="the new guard's folder")
        command.add_argument("--overwrite", action="store_true", help="replace a guard that is there")

    fit.add_argument("images", help="class folders, a flat folder, a CSV, an image list or a MedMNIST .npz")
    add_reading_options(fit)
    add_filter_options(fit, usual_size="the speed's")
    speeds = "the faster ones catch less, and need the extra `onnx` (default: exact)"
    fit.add_argument("--speed", choices=("exact", "balanced", "fast"), help=speeds)
    fit.add_argument("--seed", type=int, help="chooses the splits (default: 0)")
    either = argparse.BooleanOptionalAction
    fit.add_argument("--group-near-duplicates", action=either, help="count a burst of frames once (default: yes)")
    fit.add_argument("--thumbnails", action="store_true", help="store small copies of the training images for --html")
    fit.add_argument("--per-class", action="store_true", help="hold the rate for each class that has enough images")
    evaluate.add_argument("images", nargs="?", help="labelled, as for fit (default: the guard's own forecast)")
    evaluate.add_argument("--image-root", help="where the paths in a CSV or list start (default: its folder)")
    evaluate.add_argument("--out", type=Path, default=Path("guard_evaluation"), help="default: guard_evaluation")
    score.add_argument("--out", type=Path, default=Path("verdicts.csv"), help="default: verdicts.csv")
    score.add_argument("--html", type=Path, nargs="?", const=True, help="a page of the alarms (default: beside --out)")
    discover.add_argument("--out", type=Path, default=Path("discovery"), help="a folder (default: discovery)")
    discover.add_argument("--false-discovery-rate", type=float, default=0.1, help="default: 0.1")
    update.add_argument("images", help="labelled, as for fit; or the labels.csv that a review page saves")
    add_reading_options(update)
    export.add_argument("--out", type=Path, default=Path("guard.onnx"), help="default: guard.onnx")
    arguments = parser.parse_args(argv)
    check_inputs(arguments)
    arguments.run(arguments)
    return 0


def _fit(arguments: argparse.Namespace) -> None:
    _refuse_to_replace(arguments)
    _save(dfc.Guard.fit(**given_to(dfc.Guard.fit, arguments)), arguments.out)


def _evaluate(arguments: argparse.Namespace) -> None:
    from dfc.guard import storage, trial_page
    from dfc.guard.evaluating import trial_of
    from dfc.guard.timing import speed_line

    out = arguments.out
    trial_page.check_folder(out)
    guard = storage.load(arguments.guard, device=arguments.device)
    guard = replace(guard, false_alarm_rate=guard.rate(arguments.false_alarm_rate))
    lines = trial_page.write_trial(guard, trial_of(guard, arguments.images, image_root=arguments.image_root), out)
    print(*lines, "", *speed_line(guard), f"Wrote {out / trial_page.TABLE} and {out / trial_page.PAGE}", sep="\n")


def _score(arguments: argparse.Namespace) -> None:
    (_score_exported if arguments.guard.is_file() else _score_and_watch)(arguments)


def _score_exported(arguments: argparse.Namespace) -> None:
    from dfc.features.inputs import check_paths
    from dfc.guard.verdicts import Tally
    from dfc.guard.verdicts_file import write_verdicts

    for option in ("html", "false_alarm_rate", "training_images", "device"):
        if getattr(arguments, option) not in (None, "cpu"):
            raise DfcError(
                f"--{option.replace('_', '-')} needs the guard's folder. An exported guard gives verdicts alone, on "
                "the CPU, at the rate that it was exported with."
            )
    check_paths(arguments.images)
    guard, tally = dfc.ExportedGuard(arguments.guard), Tally()
    write_verdicts(guard.stream(arguments.images), arguments.out, tally.add)
    print(*tally.lines(), f"Wrote {arguments.out}", sep="\n")


def _score_and_watch(arguments: argparse.Namespace) -> None:
    from dfc.guard.monitor import Monitor
    from dfc.guard.outputs import score_to_file
    from dfc.review.alarms import score_with_page

    monitor, out = Monitor(_guard_for_images(arguments), arguments.false_alarm_rate), arguments.out
    html = out.parent / f"{out.stem}.html" if arguments.html is True else arguments.html
    if html is None:
        score_to_file(monitor, arguments.images, out)
    else:
        score_with_page(monitor, arguments.guard, arguments.images, out, html)
    print(monitor.summary, f"Wrote {out}" + (f" and {html}" if html else ""), sep="\n")


def _discover(arguments: argparse.Namespace) -> None:
    from dfc.review.alarms import DISCOVERIES, PAGE, discover_to_folder

    guard, out = _guard_for_images(arguments), arguments.out
    summary = discover_to_folder(guard, arguments.guard, arguments.images, out, arguments.false_discovery_rate)
    print(*summary, f"Wrote {out / DISCOVERIES} and {out / PAGE}", sep="\n")


def _guard_for_images(arguments: argparse.Namespace) -> "GuardState":
    from dfc.features.inputs import check_paths
    from dfc.guard import storage

    check_paths(arguments.images)
    guard = storage.load(arguments.guard, device=arguments.device)
    if arguments.training_images:
        check_paths([Path(arguments.training_images)])
        guard.gallery.root = arguments.training_images
    return guard


def _update(arguments: argparse.Namespace) -> None:
    _refuse_to_replace(arguments)
    guard = dfc.Guard.load(arguments.guard, device=arguments.device)
    _save(guard.update(**given_to(guard.update, arguments)), arguments.out)


def _calibrate(arguments: argparse.Namespace) -> None:
    from dfc.features.inputs import check_paths

    _refuse_to_replace(arguments)
    check_paths(arguments.images)
    guard = dfc.Guard.load(arguments.guard, device=arguments.device)
    _save(guard.calibrate(arguments.images, false_alarm_rate=arguments.false_alarm_rate), arguments.out)


def _export(arguments: argparse.Namespace) -> None:
    dfc.Guard.load(arguments.guard, device="cpu").export(arguments.out, false_alarm_rate=arguments.false_alarm_rate)
    print(f"Wrote {arguments.out}")


def _refuse_to_replace(arguments: argparse.Namespace) -> None:
    from dfc.guard import storage

    storage.check_destination(arguments.out)
    if storage.holds_guard(arguments.out) and not arguments.overwrite:
        raise DfcError(f"{arguments.out} already holds a guard. Choose another --out, or add --overwrite.")


def _save(guard: "Guard", out: Path) -> None:
    guard.save(out)
    kind = f"{len(guard.classes)} classes" if guard.classes else "a domain filter with no classes"
    print(
        f"Saved {out}: {kind}, calibrated on {guard.calibration_images:,} images for a false-alarm rate of "
        f"{100 * guard.false_alarm_rate:g}%."
    )
    print(guard.report_card)
