import hashlib
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from dfc.common.job import JOB_VARIABLE
from dfc.data.sources import download, transfer
from dfc.data.sources.catalogue import DATASETS
from dfc.data.sources.download import Download
from dfc.data.sources.ood_sets import OOD_SETS, load_ood_set
from dfc.errors import DfcError
from tests import publishers
from tests.support import dfc, table, write_classes, write_noise


class Publisher(BaseHTTPRequestHandler):
    """Plain files, and the two calls of Kaggle's API that kagglehub makes."""

    def do_GET(self):
        self.server.requests += 1
        if self.server.refusals:
            return self.send_error(self.server.refusals.pop())
        content = self.server.files[self.path[1:]]
        tag, start = f'"{hashlib.md5(content).hexdigest()}"', 0
        if self.server.resumes and "Range" in self.headers and self.headers.get("If-Range", tag) == tag:
            start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        if start >= len(content):
            return self.send_error(416)
        self.answer(content[start:], self.server.content_type, 206 if start else 200, tag)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("GetDataset"):
            self.answer(b'{"currentVersionNumber": 1}', "application/json")
        else:
            self.answer(self.server.files["archive.zip"], "application/zip")

    def answer(self, content, content_type, status=200, tag='""'):
        self.send_response(status)
        self.send_header("ETag", tag)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.server.sent += len(content[: self.server.cut])
        self.wfile.write(content[: self.server.cut])
        if self.server.stalls:
            self.server.stalls = False
            self.server.cut = None
            self.rfile.read()  # until the client gives up

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Publisher)
    server.requests, server.cut, server.content_type = 0, None, "application/octet-stream"
    server.resumes, server.stalls, server.refusals, server.sent = True, False, [], 0
    monkeypatch.setattr(transfer, "_PAUSE_SECONDS", 0)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"

    def publish(name, files=None):
        catalogue, server.files = DATASETS if name in DATASETS else OOD_SETS, files or publishers.downloads(name)
        source = catalogue[name].source
        local = [
            Download(f"{address}/{file.name}", f"md5:{hashlib.md5(server.files[file.name]).hexdigest()}")
            for file in source.downloads
        ]
        monkeypatch.setitem(catalogue, name, replace(catalogue[name], source=replace(source, downloads=local)))
        if source.kaggle:
            from kagglesdk import kaggle_env

            monkeypatch.setitem(kaggle_env._env_to_endpoint, kaggle_env.KaggleEnv.PROD, address)
            monkeypatch.setenv("HOME", str(Path.cwd()))  # no real credentials
        monkeypatch.delenv("DFC_OFFLINE", raising=False)
        return server

    yield publish
    server.shutdown()


@pytest.mark.parametrize("name", DATASETS)
def test_each_dataset_downloads_and_reads(name, serve, capsys):
    serve(name)
    dfc("data", "fetch", name)
    dfc("data", "list")
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if " present " in line] == [name]
    collection = DATASETS[name].load()
    domains = publishers.DOMAINS.get(name, (None, None))[1]
    assert (len(collection.images), len(collection.classes)) == (18 * len(domains) if domains else 60, 6)
    assert not collection.skipped
    assert domains is None or sorted(set(collection.domains)) == domains


@pytest.mark.parametrize("name", OOD_SETS)
def test_each_out_of_domain_set_downloads_and_reads(name, serve):
    serve(name)
    images = load_ood_set(name, None)
    if name == "tin":
        tuning = load_ood_set("tin_tuning", None)
        assert (len(images), len(tuning), len({*images.digests, *tuning.digests})) == (54, 6, 60)
    else:
        assert len(images) == 60
    assert images.open(0).size == (32, 32)
    assert set(load_ood_set(name, 5).digests) < set(load_ood_set(name, 20).digests)


@pytest.mark.parametrize("name", ["eurosat", "cards", "colon"])
def test_an_archive_put_in_place_by_hand_needs_no_network(name):
    publishers.put_by_hand(name)
    assert len(DATASETS[name].load().images) == 60


def test_a_failed_download_holds_for_the_jobs_other_ranks_and_not_for_the_next_job(serve, monkeypatch):
    server = serve("svhn")
    server.refusals = [404]
    monkeypatch.setenv(JOB_VARIABLE, "first")
    for _rank in range(2):
        with pytest.raises(DfcError, match="404 Not Found"):
            load_ood_set("svhn", None)
    assert server.requests == 1
    monkeypatch.setenv(JOB_VARIABLE, "second")
    assert len(load_ood_set("svhn", None)) == 60 and not list(Path("data/ood").glob("*.failed"))


@pytest.mark.slow
def test_two_ranks_go_on_without_a_set_whose_download_failed_once(serve, program):
    server = serve("svhn")
    server.refusals = [404]
    Path("local.py").write_text(
        "import sys\nfrom dfc.cli.main import main\nfrom dfc.data.sources.ood_sets import OOD_SETS, Download\n"
        f"OOD_SETS['svhn'].source.downloads[:] = {OOD_SETS['svhn'].source.downloads!r}\nsys.exit(main())\n"
    )
    flags = ["--trainer.devices=2", "--trainer.strategy=ddp", "--ood.sets=[svhn]", "--ood.detectors=[knn]"]
    subprocess.run([sys.executable, "local.py", "fit", *program.flags(*flags, "--run_name=r")], check=True, timeout=300)
    assert server.requests == 1 and set(table(Path("runs/r"), "results")["ood_set"]) == {"adjacent", "noise"}


@pytest.mark.parametrize("fault", ["404 Not Found", "checksum", "web page"])
def test_a_failed_download_is_not_kept(fault, serve, refused):
    server = serve("eurosat")
    good = dict(vars(server))
    vars(server).update(
        {
            "404 Not Found": {"refusals": [404]},
            "checksum": {"files": {"EuroSAT.zip": b"other"}},
            "web page": {"content_type": "text/html"},
        }[fault]
    )
    message, (file,) = refused("data", "fetch", "eurosat"), DATASETS["eurosat"].source.downloads
    needed = [file.url, file.checksum, "github.com/phelber/eurosat", str(Path("data/eurosat").absolute())]
    assert fault in message.partition("Get it from")[0] and all(fact in message for fact in needed)
    assert not list(Path("data/eurosat").iterdir())
    vars(server).update(good)
    assert len(DATASETS["eurosat"].load().images) == 60


@pytest.mark.parametrize("fault", [{"cut": 999}, {"refusals": [503, 429]}])
def test_a_download_outlasts_a_bad_network(fault, serve):
    server = serve("eurosat")
    vars(server).update(fault)
    assert len(DATASETS["eurosat"].load().images) == 60
    assert server.requests > 2 and server.sent == len(server.files["EuroSAT.zip"])
    assert sorted(path.name for path in Path("data/eurosat").iterdir()) == ["2750", "EuroSAT.zip"]


def test_a_stall_loses_a_block_at_most(serve, monkeypatch):
    server = serve("eurosat")
    monkeypatch.setattr(transfer, "_STALL_SECONDS", 2)
    monkeypatch.setattr(transfer, "_BLOCK_BYTES", 1000)
    server.cut, server.stalls = 20_500, True
    assert len(DATASETS["eurosat"].load().images) == 60 and server.sent < len(server.files["EuroSAT.zip"]) + 1000


@pytest.mark.parametrize("then", ["resumes", "cannot resume", "has another file"])
def test_a_download_that_broke_off_is_continued_by_the_next_command(then, serve, refused):
    server = serve("eurosat")
    server.cut, server.resumes = 999, False
    assert "broke off" in refused("data", "fetch", "eurosat")
    assert not DATASETS["eurosat"].source.is_present(Path("data/eurosat"))
    if then == "has another file":
        serve("eurosat")
    server.cut, server.resumes, server.sent = None, then != "cannot resume", 0
    assert len(DATASETS["eurosat"].load().images) == 60
    assert server.sent == len(server.files["EuroSAT.zip"]) - 999 * (then == "resumes")


def test_a_whole_file_that_a_kill_left_unmoved_is_no_obstacle(serve):
    server, partial = serve("eurosat"), Path("data/eurosat/.dfc-partial/EuroSAT.zip")
    partial.parent.mkdir(parents=True)
    partial.write_bytes(server.files["EuroSAT.zip"])
    assert len(DATASETS["eurosat"].load().images) == 60


def test_a_server_that_never_answers_is_asked_once(serve, refused, monkeypatch):
    server = serve("eurosat")
    monkeypatch.setattr(Publisher, "do_GET", lambda _: setattr(server, "requests", server.requests + 1))
    assert "there is no answer" in refused("data", "fetch", "eurosat") and server.requests == 1


def test_a_dataset_that_kaggle_mounts_is_copied(monkeypatch):
    """In Kaggle's and Colab's notebooks, kagglehub ignores `output_dir`."""
    mount = write_classes("mount", classes=3, each=4)
    monkeypatch.setattr("kagglehub.dataset_download", lambda handle, output_dir: str(mount))
    monkeypatch.delenv("DFC_OFFLINE")
    assert len(DATASETS["yoga"].load().images) == len(list(mount.rglob("*.png"))) == 12


@pytest.mark.slow
def test_a_set_that_failed_to_arrive_is_added_when_the_command_is_repeated(serve, program, capsys):
    server, flags = serve("texture"), program.flags("--ood.sets=[texture]", "--run_name=r", "--ood.save_guard=false")
    server.refusals = [404, 404]
    dfc("fit", *flags)
    dfc("fit", *flags)
    assert "texture is still not available" in capsys.readouterr().err and not Path("runs/r/earlier").exists()
    dfc("fit", *flags)
    assert "texture" in set(table(Path("runs/r"), "results")["ood_set"])
    dfc("fit", *flags)
    assert "has already finished" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_a_sweep_takes_up_a_run_again_once_its_missing_set_is_there(program, shared, capsys):
    flags = program.flags("--ood.sets=[texture]", "--ood.save_guard=false")

    def pending():
        capsys.readouterr()
        dfc("sweep", *flags, "--seeds=0", "--dry-run")
        return [shlex.split(line)[3:] for line in capsys.readouterr().out.splitlines() if not line.startswith("#")]

    (fit,) = pending()
    dfc(*fit)
    assert not pending()
    shutil.copytree(shared / "tuning", "data/ood/texture", dirs_exist_ok=True)  # which are never tested
    assert not pending()
    write_noise(Path("data/ood/texture"), 9, seed=7)
    assert pending() == [fit]
    dfc(*fit)
    assert not pending()


def test_an_interrupted_move_is_not_taken_for_the_dataset(serve, monkeypatch):
    serve("cards")
    real_replace, moved = Path.replace, []

    def dying(path, target):
        if moved:
            raise KeyboardInterrupt
        moved.append(real_replace(path, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(download.Path, "replace", dying)
        DATASETS["cards"].load()
    assert any(moved[0].iterdir()) and len(DATASETS["cards"].load().images) == 60


def test_what_a_kill_leaves_of_a_download_is_not_trusted(serve):
    server, staging = serve("eurosat"), Path("data/eurosat/.dfc-staging")
    write_classes(staging / "2750")
    (staging / "EuroSAT.zip").write_bytes(server.files["EuroSAT.zip"][:999])
    assert len(DATASETS["eurosat"].load().images) == 60 and server.requests == 1 and not staging.exists()


def test_jobs_that_fetch_at_once_download_once(serve, capsys):
    server = serve("eurosat")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: len(DATASETS["eurosat"].load().images), range(4))) == [60] * 4
    assert server.requests == 1


@pytest.mark.parametrize(("name", "file"), [("eurosat", "EuroSAT.zip"), ("food", "food-101.tar.gz")])
def test_an_archive_cannot_write_outside_its_folder(name, file, serve, tmp_path):
    from dfc.cli.main import main

    serve(name, {file: publishers.pack(file, {"../../../escaped.jpg": publishers.jpeg()})})
    main(["data", "fetch", name])
    assert (tmp_path / "data" / name / file).exists()
    assert all(path.is_relative_to(tmp_path / "data" / name) for path in tmp_path.rglob("escaped.jpg"))


def test_fetching_keeps_the_files_that_are_there(serve, refused):
    files = {"2750/Forest/a.jpg": publishers.jpeg(), "README.txt": b"theirs"}
    serve("eurosat", {"EuroSAT.zip": publishers.pack("EuroSAT.zip", files)})
    own = [Path("data/eurosat", name) for name in ("README.txt", "2750/Forest/notes.txt", ".staging/plan.txt")]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert "README.txt is in the way" in refused("data", "fetch", "eurosat")
    own[0] = own[0].rename("data/eurosat/mine.txt")
    dfc("data", "fetch", "eurosat")
    assert [path.read_text() for path in own] == ["mine"] * 3 and Path("data/eurosat/2750/Forest/a.jpg").exists()
