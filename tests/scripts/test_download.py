import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from esslocal.utils.errors import InputError
from scripts.download import fetch_voc2006

ANNOTATION_DIRECTORY = "VOCdevkit/VOC2006/Annotations"


def write_archives(directory, **members):
    directory.mkdir(exist_ok=True)
    for name, member in members.items():
        with tarfile.open(directory / name, "w") as archive:
            archive.addfile(tarfile.TarInfo(member), io.BytesIO())
    return {name: hashlib.sha512((directory / name).read_bytes()).hexdigest() for name in members}


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """A server on loopback for the directory `served`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("local", [False, True])
def test_the_archives_unpack_into_one_dataset_once(tmp_path, server_url, local):
    digests = write_archives(
        tmp_path / "served",
        one=f"{ANNOTATION_DIRECTORY}/1.txt",
        two=f"{ANNOTATION_DIRECTORY}/2.txt",
    )
    dataset = fetch_voc2006(
        tmp_path / "out", str(tmp_path / "served") if local else server_url, digests
    )
    assert sorted(path.name for path in dataset.glob("Annotations/*")) == ["1.txt", "2.txt"]
    assert fetch_voc2006(tmp_path / "out", f"{server_url}/gone", digests) == dataset


def test_a_mismatch_names_both_digests(tmp_path, server_url):
    actual = write_archives(tmp_path / "served", one=f"{ANNOTATION_DIRECTORY}/1.txt")["one"]
    with pytest.raises(InputError, match=f"{actual}, not the expected abc; delete it"):
        fetch_voc2006(tmp_path / "out", server_url, {"one": "sha512:abc"})


def test_a_failed_download_offers_the_ways_on(tmp_path, server_url):
    with pytest.raises(InputError, match=r"mirror.*directory"):
        fetch_voc2006(tmp_path / "out", server_url)


def test_a_member_that_escapes_is_refused(tmp_path):
    digests = write_archives(
        tmp_path / "served", one=f"{ANNOTATION_DIRECTORY}/1.txt", two="../escaped"
    )
    with pytest.raises(InputError, match="two: refused"):
        fetch_voc2006(tmp_path / "out", str(tmp_path / "served"), digests)
    assert not list((tmp_path / "out").iterdir())
