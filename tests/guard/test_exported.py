"""An exported guard in a server: behind the manual's HTTP recipe, and in forked workers."""

import json
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from http.client import HTTPConnection
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from dfc import ExportedGuard
from tests.support import write_noise

CHECKOUT = Path(__file__).parents[2]
FORKING = """
import os, signal, sys
import dfc

guard = dfc.ExportedGuard("guard.onnx", threads=4)
expected = guard("frames")
if os.fork() == 0:
    signal.alarm(60)  # a worker that hangs must not outlive the test
    sys.exit(guard("frames") != expected)  # an ordinary exit, which frees what it inherited
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture(autouse=True)
def _exported(_isolated):
    shutil.copy(CHECKOUT / "tests/released/version2/guard.onnx", ".")
    write_noise(Path("frames"), 8)


@pytest.fixture
def post():
    manual = (CHECKOUT / "docs/deploying.md").read_text(encoding="utf-8")
    names = {"__name__": "serve"}
    exec(re.search(r"## Serve over HTTP.*?```python\n(.*?)```", manual, re.DOTALL)[1], names)
    with ThreadingHTTPServer(("127.0.0.1", 0), names["Handler"]) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def send(body, headers=()):
            connection = HTTPConnection(*server.server_address, timeout=60)
            connection.request("POST", "/", body, dict(headers))
            with connection.getresponse() as response:
                return response.status, response.read()

        yield send
        server.shutdown()


def test_the_http_recipe_gives_the_guards_verdicts_to_concurrent_clients(post):
    uploads = [file.read_bytes() for file in Path("frames").iterdir()]
    with ThreadPoolExecutor(4) as pool:
        answers = [(status, json.loads(body)) for status, body in pool.map(post, uploads)]
    verdicts = ExportedGuard("guard.onnx")(uploads)
    assert answers == [(200, asdict(one) | {"is_alarm": one.is_alarm}) for one in verdicts]


@pytest.mark.parametrize("body", [b"", b"<html>", b"frames/000.png"])
def test_the_http_recipe_reports_an_upload_that_is_no_image(post, body):
    status, answer = post(body)
    assert status == 422 and json.loads(answer)["is_alarm"] and "image format" in json.loads(answer)["reason"]


@pytest.mark.parametrize("size", ["-1", "many", "50000001"])
def test_the_http_recipe_refuses_a_bad_size_before_reading(post, size):
    assert post(None, {"Content-Length": size})[0] == 400


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fork")
def test_a_forked_worker_scores_as_its_parent_and_exits(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")  # importing dfc must set it
    assert subprocess.run([sys.executable, "-c", FORKING]).returncode == 0
