import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from dfc.cli import sweep
from dfc.errors import DfcError
from dfc.experiments.sweep import grid, launch, slurm
from dfc.experiments.sweep.grid import Grid
from tests.studies import SHIPPED_GRIDS

STAND_IN = (sys.executable, str(Path(__file__).with_name("stand_in.py")))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "configs/method").mkdir(parents=True)
    for name in ("a", "b", "overlay", "method/x", "method/y"):
        (tmp_path / f"configs/{name}.yaml").write_text(f"name: {name}\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(grid, "FIT", STAND_IN)
    monkeypatch.setattr(grid, "TEST", (*STAND_IN, "test"))


def run(line):
    return sweep.main(shlex.split(line))


def listed(line, capsys):
    assert run(f"{line} --dry-run") == 0
    return [shlex.split(command) for command in capsys.readouterr().out.splitlines() if not command.startswith("#")]


def values(command, flag):
    return [command[place + 1] for place, word in enumerate(command) if word == flag]


def calls():
    return [
        [json.loads(line) for line in path.read_text().splitlines()] for path in sorted(Path().glob("runs/**/calls"))
    ]


def until(condition):
    deadline = time.monotonic() + 50
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def hanging_processes():
    path = until(lambda: next(Path().glob("runs/*/pids"), None))
    return [int(pid) for pid in path.read_text().split()]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("line", "layers"),
    [
        ("--config configs/a.yaml --config configs/overlay.yaml", ["a overlay"]),
        ("--config configs/a.yaml --config configs/overlay.yaml --methods x y", ["a x overlay", "a y overlay"]),
        ("--datasets a configs/b.yaml a --methods x --config overlay", ["a x overlay", "b x overlay"]),
    ],
)
def test_a_job_layers_its_dataset_method_configs_and_flags(line, layers, capsys):
    commands = listed(f"{line} --seeds 3 3", capsys)
    assert [" ".join(Path(name).stem for name in values(command, "--config")) for command in commands] == layers
    assert not Path("runs").exists()


def test_flags_and_targets_reach_fit_as_typed(capsys):
    targets = ["Real World", "Real_World", "../$(id)"]
    line = f"--datasets a --targets {shlex.join(targets)} --seeds 1 '--data.path=my images' --ood.save_guard true"
    commands = listed(line, capsys)
    assert [values(command, "--data.target_domain")[0] for command in commands] == targets
    names = {values(command, "--run_name")[0] for command in commands}
    assert len(names) == 3 and not any("/" in name for name in names)
    assert values(commands[0], "--data.path") == ["my images"]
    assert values(commands[0], "--ood.save_guard")[-1] == "true"
    assert values(listed("--datasets a", capsys)[0], "--ood.save_guard") == ["false"]
    Path("configs/overlay.yaml").write_text("ood: {save_guard: true}")
    assert values(listed("--datasets a --config overlay", capsys)[0], "--ood.save_guard") == []


def test_a_job_is_named_by_what_it_is_given():
    def folder(**options):
        return Grid(datasets=["a"], seeds=[0], **options).jobs()[0].folder

    plain = folder()
    assert folder(flags=["--trainer.max_epochs", "2"]) != plain
    Path("configs/a.yaml").write_text("# only a comment is new\nname: a\n")
    assert folder() == plain
    Path("configs/a.yaml").write_text("name: a\ntrainer: {default_root_dir: elsewhere}\n")
    assert folder().name != plain.name and folder().parent == Path("elsewhere")


@pytest.mark.parametrize(("name", "count"), SHIPPED_GRIDS.items())
def test_each_shipped_grid_has_its_number_of_runs(name, count):
    shipped = Grid.read(name)
    for stem in [*shipped.datasets, *(f"method/{method}" for method in shipped.methods)]:
        Path(f"configs/{stem}.yaml").write_text("{}")
    assert len(shipped.jobs()) == count


def test_variants_follow_the_flags_and_share_the_plain_run(capsys):
    Path("grid.yaml").write_text("variants: [{}, {model.lr: 0, data: {source_domains: [p, q]}, model.weights: null}]")
    line = "--datasets a --seeds 0 --model.lr 3"
    plain, varied = listed(f"--grid grid.yaml {line}", capsys)
    assert [plain] == listed(line, capsys)
    assert values(varied, "--model.lr") == ["3", "0"] and values(varied, "--model.weights") == ["null"]
    assert values(varied, "--data.source_domains") == ['["p", "q"]']
    assert values(varied, "--run_name")[0].startswith("a-lr_0-")


def test_a_grids_tests_wait_for_their_training_and_run_once(capsys):
    Path("grid.yaml").write_text("datasets: [a]\nseeds: [0, 1]\ntests: [{model.inference_mask: soft}]")
    line = "--grid grid.yaml --act fail --on 0"
    assert len(listed(line, capsys)) == 4
    assert run(line) == 1 and "1 runs are not trained yet" in capsys.readouterr().out
    failed, trained, [tested] = calls()
    assert len(failed) == len(trained) == 1 and tested["argv"][0] == "test"
    assert values(tested["argv"], "--model.inference_mask") == ["soft"]
    [name] = values(trained[0]["argv"], "--run_name")
    assert values(tested["argv"], "--ckpt_path") == [f"runs/{name}/checkpoints/best.ckpt"]
    assert [run(line) for _ in range(3)] == [1, 0, 0]  # seed 0's test fails once too
    assert list(map(len, calls())) == [2, 2, 1, 1]


def test_an_axis_on_the_command_line_replaces_the_grids(capsys):
    Path("grid.yaml").write_text("datasets: [a, b]\nmethods: [x, y]\nseeds: [7]\ntargets: {a: [p], b: [q, r]}\n")
    commands = listed("--grid grid.yaml --datasets b --methods y", capsys)
    assert [values(c, "--data.target_domain") + values(c, "--seed_everything") for c in commands] == [
        ["q", "7"],
        ["r", "7"],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Nothing to run"),
        ("--datasets c", "'c' is neither a file nor .*: a, b, overlay"),
        ("--datasets a --seed 3", "Use --seeds"),
        ("--datasets a --resume runs/x", "resumes its own run"),
        ("--datasets a --config resuming.yaml", "sets `resume`"),
        ("--datasets a --seeds -1", "seeds between"),
        ("--datasets a --targets p --data.target_domain=q", "Use --targets"),
        ("--datasets a --methods x --config configs/method/y.yaml", "override every method"),
        ("stray --datasets a", "does not follow a flag"),
        ("--grid configs/a.yaml", "not a grid"),
        ("--grid bad.yaml", "seeds must be a list"),
        ("--grid variants.yaml", "variants must be a list of settings"),
        ("--grid seeded.yaml", "Use --seeds"),
        ("--grid targets.yaml", "'aa', which is not a dataset. Did you mean a"),
        ("--datasets a --jobs 0", "at least 1"),
        ("--datasets a --gpus-per-job 2", "visible GPUs is 0"),
        ("--datasets a --detach", "needs --slurm"),
        ("--datasets a --slurm partition=", "KEY=VALUE"),
        ("--datasets a --slurm ntasks=4", "one task on one node"),
        ("--datasets a --slurm time=1:00:00", "minutes"),
        ("--datasets a --out bad.yaml", "Cannot start a job"),
    ],
)
def test_a_sweep_refuses_bad_input(line, message):
    Path("resuming.yaml").write_text("resume: runs/x")
    Path("bad.yaml").write_text("seeds: 5")
    Path("variants.yaml").write_text("variants: [--model.lr]")
    Path("seeded.yaml").write_text("datasets: [a]\nvariants: [{seed_everything: 1}]")
    Path("targets.yaml").write_text("datasets: [a, b]\ntargets: {aa: [p], b: [q]}")
    with pytest.raises(DfcError, match=message):
        run(line)


@pytest.mark.parametrize(("act", "cause"), [("fail", "exit status 1: no such dataset"), ("quit", "stopped before")])
def test_a_failure_spares_the_rest_and_alone_runs_again(act, cause, capsys):
    line = f"--datasets a --seeds 0 1 --act {act} --on 0"
    assert run(line) == 1
    summary = capsys.readouterr().out.partition("1 failed, 1 finished")[2]
    assert "seed0/sweep.log" in summary and cause in summary
    assert run(line) == 0 and run(line) == 0
    again, once = calls()
    assert len(once) == 1 and again == [again[0]] * 2


def test_a_sweep_shows_what_its_running_jobs_print(monkeypatch, capsys):
    monkeypatch.setattr(sweep, "_NEWS_SECONDS", 0)
    shown = sweep.last_line

    def release(job):
        if shown(job):
            (job.folder / "seen").touch()
        return shown(job)

    monkeypatch.setattr(sweep, "last_line", release)
    assert run("--datasets a --seeds 0 --act talk") == 0
    *_, news, ending, _ = capsys.readouterr().out.splitlines()
    assert news.startswith("[0/1] running: a-") and news.endswith("Epoch 3") and ending.startswith("[1/1] finished")


def test_jobs_run_together_on_the_visible_gpus(monkeypatch):
    monkeypatch.setattr(sweep, "visible_gpus", lambda: ["2", "5"])
    assert run("--datasets a --seeds 0 1 2 --jobs 3 --act meet") == 0
    assert [job[0]["gpus"] for job in calls()] == ["2", "5", "2"]


@pytest.mark.parametrize(
    ("gpus", "each", "at_once", "shares"),
    [
        ("", 1, None, [""]),
        ("", 1, 2, ["", ""]),
        ("01234", 2, None, ["0,1", "2,3"]),
        ("01", 0, None, [""]),
        ("01", 1, 1, ["0"]),
    ],
)
def test_gpus_and_cores_are_shared_among_the_jobs(gpus, each, at_once, shares):
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in launch.plan_slots(list(gpus), each, at_once)] == shares


def test_visible_gpus_keep_their_names(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 2)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-ab,-1")
    assert launch.visible_gpus() == ["3", "GPU-ab"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert launch.visible_gpus() == ["0", "1"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_jobs_end_with_the_sweep_and_never_run_twice(number, capsys):
    line = "--datasets a --seeds 0 --act hang"
    code = (
        f"import dfc.cli.sweep as s, dfc.experiments.sweep.grid as g; g.FIT = {STAND_IN}; exit(s.main({line.split()}))"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as first:
        try:
            pids = hanging_processes()
            assert run(line) == 1 and "1 running elsewhere" in capsys.readouterr().out
        finally:
            first.send_signal(number)
    assert first.returncode != 0
    until(lambda: all(map(gone, pids)))
    assert run(line) == 0


@pytest.mark.slow
def test_submitit_runs_and_reports_each_job():
    jobs = Grid(datasets=["a"], seeds=[0, 1], flags=["--act", "fail", "--on", "1"]).jobs()
    submitted = slurm.submit(jobs, [], 0, None, cluster="local")
    outcomes = {outcome.job: outcome for outcome in slurm.follow(submitted) if outcome}
    assert [task.exception() is None for task in submitted] == [True, False]  # which decides the exit status
    assert [outcomes[job].state for job in jobs] == ["finished", "failed"]
    assert "no such dataset" in outcomes[jobs[1]].cause


@pytest.mark.slow
def test_a_preempted_job_is_requeued_and_resumes():
    submitted = slurm.submit(Grid(datasets=["a"], seeds=[0], flags=["--act", "hang"]).jobs(), [], 0, None, "local")
    pids = hanging_processes()
    psutil.Process(pids[0]).parent().parent().send_signal(signal.SIGUSR2)  # SLURM's warning, to submitit's process
    assert [outcome.state for outcome in slurm.follow(submitted) if outcome] == ["finished"]
    assert len(calls()[0]) == 2 and all(map(gone, pids))


def test_the_sbatch_script_has_the_given_options(monkeypatch, tmp_path, capsys):
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text('#!/bin/sh\ncp "$1" script; echo Submitted batch job 42\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert run("--datasets a --jobs 2 --gpus-per-job 4 --slurm partition=gpu time=90 cpus-per-task=3 --detach") == 0
    assert "Submitted SLURM job 42" in capsys.readouterr().out
    wanted = ["array=0-4%2", "partition=gpu", "time=90", "cpus-per-task=3", "gpus-per-node=4"]
    assert {f"#SBATCH --{option}" for option in wanted} <= set(Path("script").read_text().splitlines())
    assert run("--datasets a --slurm requeue cpus-per-gpu=6 --detach") == 0
    script = Path("script").read_text()
    assert "#SBATCH --requeue\n" in script and "#SBATCH --cpus-per-gpu=6\n" in script and "cpus-per-task" not in script


def test_windows_is_told_what_to_do_instead(monkeypatch, capsys):
    monkeypatch.setattr(sweep, "sys", SimpleNamespace(platform="win32", stdout=sys.stdout, stderr=sys.stderr))
    assert len(listed("--datasets a", capsys)) == 5
    with pytest.raises(DfcError, match="WSL"):
        run("--datasets a")
