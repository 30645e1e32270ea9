"""Help and mistakes are answered before any heavy library is imported."""

import subprocess
import sys

SCRIPT = """
import contextlib, sys
from dfc.cli.main import main
for command in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main(command.split())
    assert not {"torch", "pandas", "scipy", "matplotlib", "timm"} & set(sys.modules), command
"""
MISSING = [
    *("guard fit lost --out=g", "guard fit . --out=g --filter-weights=lost", "guard export lost"),
    "guard evaluate . lost",
    *("guard score lost .", "guard score . lost", "guard discover . . lost", "guard update . lost --out=g"),
    *("guard calibrate . lost --out=g", "data check lost", "data audit lost", "data audit . --image-root=lost"),
]  # fmt: skip
MISTYPED = ["gaurd", "guard fti", "guard fit . --out=g --sped=fast", "guard fit . --out=g --speed=fats", "data lst"]
MISTYPED += ["data check . --sead=1", "report --uot=x", "report lost"]


def test_no_answer_waits_for_torch():
    commands = ["--help", "guard fit --help", "data --help", "report --help", *MISSING, *MISTYPED]
    done = subprocess.run([sys.executable, "-c", SCRIPT, *commands], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Error: ") == len(MISSING + MISTYPED)
    assert done.stderr.count("Error: lost does not exist") >= len(MISSING)
