"""What a sweep says that it will cost, and what its runs keep."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from dfc.models import CrossEntropyModule
from tests.support import dfc, table


@pytest.mark.slow
def test_a_dry_run_foresees_a_jobs_images_and_disk_and_the_job_keeps_its_weights_once(
    program, capsys, monkeypatch, refused
):
    dfc("sweep", "--seeds", "0", "--dry-run", *program.flags("--trainer.max_epochs=2", "--ood.detectors=[knn]"))
    listed, estimate = capsys.readouterr()
    assert not Path("runs").exists() and float(re.search(r"time: +([\d.]+) hours", estimate)[1]) > 0
    drawn, losses = [], CrossEntropyModule.losses
    monkeypatch.setattr(CrossEntropyModule, "losses", lambda m, batch: drawn.extend(batch.labels) or losses(m, batch))
    dfc(*shlex.split(listed.splitlines()[-1])[3:])
    (run,) = Path("runs").iterdir()
    assert int(re.search(r"images: (\d+)", estimate)[1]) == pytest.approx(len(drawn), rel=0.05)
    kept = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
    assert 1e9 * float(re.search(r"disk: +([\d.]+) GB", estimate)[1]) == pytest.approx(kept, rel=0.2)

    (best,) = (run / "checkpoints").iterdir()
    assert best.stat().st_size < 1.1 * sum(tensor.nbytes for tensor in torch.load(best)["state_dict"].values())
    assert table(program.test(run), "scores").equals(table(run, "scores"))
    assert "--slim false" in refused("fit", "--resume", run, "--trainer.max_epochs=3")
    assert "no optimiser" in refused("fit", "--ckpt_path", best)


def test_a_published_dataset_is_counted_without_fetching_it(program, capsys):
    dfc("sweep", "--seeds", "0", "1", "--dry-run", *program.flags("--trainer.max_epochs=10", dataset="eurosat"))
    assert f"images: {2 * 10 * 27_000 * 2 / 3 * 0.65:,.0f} " in capsys.readouterr().err and not Path("data").exists()
