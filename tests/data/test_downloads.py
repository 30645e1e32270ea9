import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from dfc.data.sources import download
from dfc.data.sources.catalogue import DATASETS
from dfc.data.sources.download import Download
from dfc.data.sources.ood_sets import OOD_SETS, load_ood_set
from tests import publishers
from tests.support import dfc, write_classes


class Publisher(BaseHTTPRequestHandler):
    """Plain files, and the two calls of Kaggle's API that kagglehub makes."""

    def do_GET(self):
        self.server.requests += 1
        self.answer(self.server.files[self.path[1:]], self.server.content_type)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("GetDataset"):
            self.answer(b'{"currentVersionNumber": 1}', "application/json")
        else:
            self.answer(self.server.files["archive.zip"], "application/zip")

    def answer(self, content, content_type):
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Content-Type", content_type)
        self.end_headers()
        self.wfile.write(content[: self.server.cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Publisher)
    server.requests, server.cut, server.content_type = 0, None, "application/octet-stream"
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


@pytest.mark.parametrize("fault", ["broke off", "checksum", "web page"])
def test_a_failed_download_is_not_kept(fault, serve, refused):
    server = serve("eurosat")
    good = dict(vars(server))
    vars(server).update(
        {
            "broke off": {"cut": 999},
            "checksum": {"files": {"EuroSAT.zip": b"other"}},
            "web page": {"content_type": "text/html"},
        }[fault]
    )
    assert fault in refused("data", "fetch", "eurosat")
    assert not list(Path("data/eurosat").iterdir())
    vars(server).update(good)
    assert len(DATASETS["eurosat"].load().images) == 60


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
