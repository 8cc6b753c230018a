"""Downloads, from a server on the loopback interface."""

import base64
import gzip
import hashlib
import io
import pickle
import tarfile
import threading
import traceback
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from trainmark.core.errors import UsageError
from trainmark.data import download_dataset, open_dataset
from trainmark.data.download import SOURCES


class Handler(SimpleHTTPRequestHandler):
    """Asks for a password under /private, and sends /moved there by another host name."""

    def do_GET(self):
        login = base64.b64encode(b"me:s3cret/@").decode()
        if self.path.startswith("/moved"):
            self.send_response(302)
            there = f"http://localhost:{self.server.server_port}"
            self.send_header("Location", there + self.path.replace("moved", "private"))
            self.end_headers()
        elif self.path.startswith("/private") and not (
            self.headers["Authorization"] == f"Basic {login}" or self.path.endswith("?sig=s3cret")
        ):
            self.send_error(401)
        else:
            super().do_GET()


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """Serves `served/`, and stands in for the real addresses too."""
    handler = partial(Handler, directory=tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        for name, source in SOURCES.items():
            monkeypatch.setitem(SOURCES, name, source._replace(url=f"{url}/", md5=dict(source.md5)))
        yield url
        server.shutdown()


@pytest.fixture
def publish(write):
    def publish(name, file, content, below=""):
        SOURCES[name].md5[file] = hashlib.md5(content).hexdigest()
        write(f"served/{below}{file}", content)

    return publish


def test_mnist_is_fetched_once_with_progress(tmp_path, mirror, publish, idx):
    for file in SOURCES["mnist"].md5:
        array = np.zeros((2, 28, 28)) if "images" in file else [3, 4]
        publish("mnist", file, gzip.compress(idx(array)), "mirror/")
    reports = []
    fetch = partial(download_dataset, "mnist", tmp_path / "out", mirror=f"{mirror}/mirror")
    summary = fetch(progress=lambda *report: reports.append(report))
    assert sum(done for _, done, total in reports if done == total) == summary["downloaded_bytes"]
    assert open_dataset(tmp_path / "out", "test").labels.tolist() == [3, 4]
    assert fetch()["downloaded_bytes"] == 0


def test_only_the_expected_members_are_unpacked(tmp_path, publish):
    batch = pickle.dumps({b"data": np.zeros((1, 3072), np.uint8), b"labels": [5]})
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name in (*SOURCES["cifar10"].members, "../outside"):
            member = tarfile.TarInfo(name)
            member.size = len(batch)
            tar.addfile(member, io.BytesIO(batch))
    publish("cifar10", "cifar-10-python.tar.gz", archive.getvalue())
    download_dataset("cifar10", tmp_path / "out")
    assert open_dataset(tmp_path / "out").size == 5
    assert not list(tmp_path.rglob("outside"))


@pytest.mark.parametrize(
    ("served", "message"), [("cifar-10-python.tar.gz", "checksum"), ("x", "404")]
)
def test_a_failed_download_leaves_nothing(tmp_path, write, served, message):
    write(f"served/{served}", b"something else")
    with pytest.raises(UsageError, match=message):
        download_dataset("cifar10", tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []


def test_a_different_file_of_the_same_name_is_kept(tmp_path, write):
    mine = write("out/cifar-10-python.tar.gz", b"mine")
    with pytest.raises(UsageError, match="Delete it"):
        download_dataset("cifar10", mine.parent)
    assert mine.read_bytes() == b"mine"


@pytest.mark.parametrize(
    ("name", "url", "message"), [("cifar", None, "cifar10"), ("mnist", "no-scheme", "--mirror")]
)
def test_bad_arguments(tmp_path, name, url, message):
    with pytest.raises(UsageError, match=message):
        download_dataset(name, tmp_path, mirror=url)


@pytest.mark.parametrize(
    "url", ["http://me:s3cret%2F@@{}/private", "http://{}/private/?sig=s3cret"]
)
def test_a_mirrors_credentials_work(tmp_path, mirror, publish, url):
    for file in SOURCES["mnist"].md5:
        publish("mnist", file, b"12345", "private/")
    reports, url = [], url.format(mirror.removeprefix("http://"))
    summary = download_dataset(
        "mnist", tmp_path / "out", mirror=url, progress=lambda *report: reports.append(report)
    )
    assert summary["downloaded_bytes"] == 20
    assert "s3cret" not in str([summary, reports])


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://me:s3cret%2F@@{}/private", "checksum"),
        ("http://{}/private?sig=s3cret", "checksum"),
        ("http://me:s3cret%2F@@{}/moved", "401"),
        ("http://me:s3cret@{}/private", "401"),
        ("http://{}/no such?sig=s3cret x", "404"),
        ("http://me:s3cret/@{}", "%2F"),
        ("http://s3cret/x@{}", "%2F"),
        ("me:s3cret@{}", "must be an http"),
    ],
)
def test_no_error_shows_a_mirrors_credentials(tmp_path, mirror, write, url, message):
    write("served/private/cifar-10-python.tar.gz", b"something else")
    with pytest.raises(UsageError, match=message) as caught:
        download_dataset("cifar10", tmp_path, mirror=url.format(mirror.removeprefix("http://")))
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))
