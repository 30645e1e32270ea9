import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import table

pytestmark = pytest.mark.real
CHECKOUT = Path(__file__).parents[2]


def test_the_demo_from_a_wheel_in_an_empty_folder(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir=dist", CHECKOUT], check=True)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}", *Path("dist").iterdir()]
    subprocess.run(install, check=True)
    environment = os.environ | {"PYTHONPATH": str(site)}
    imported = subprocess.check_output([sys.executable, "-c", "import dfc; print(dfc.__file__)"], env=environment)
    assert imported.decode().startswith(str(site))
    short = ["--data.max_images=800", "--ood.max_images=100", "--ood.every_n_epochs=0", "--trainer.max_epochs=3"]
    subprocess.run([site / "bin/lightning", "fit", "--config=configs/demo.yaml", *short], env=environment, check=True)
    (run,) = Path("runs").iterdir()
    fpr = table(run, "results").query("ood_kind == 'out_of_domain'").groupby("detector")["fpr95"].mean()
    assert fpr["df_knn"] < fpr["knn"] / 2


@pytest.mark.parametrize("file", sorted(CHECKOUT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_notebook(file):
    notebook = nbformat.read(file, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=600).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
