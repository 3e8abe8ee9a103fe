"""Every URL points to an HTTP server that the `server` fixture runs on the loopback interface."""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from leafkit.data import downloads
from leafkit.data.catalog import load_catalog
from leafkit.errors import InputError

RANDOM_BYTES = np.random.default_rng(0).bytes(300_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, start = self.server, int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((self.path, start))
        fault = server.faults.pop(0) if server.faults else None
        body = server.files.get(self.path)
        if isinstance(body, str):
            return self.send_body(302, b"moved", {"Location": body})
        if fault == "disconnect":
            return None
        if fault == 429:
            return self.send_body(429, b"", {"Retry-After": 7})
        if fault == "no length":
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(body)
        tag = f'"{hashlib.sha1(body or b"").hexdigest()}"'
        if fault == "no ranges" or self.headers.get("If-Range", tag) != tag:
            start = 0
        if body is None or fault == 202:
            return self.send_body(fault or 404, b"")
        if start >= len(body):
            return self.send_body(416, b"", {"Content-Range": f"bytes */{len(body)}"})
        range_header = (
            {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"} if start else {}
        )
        self.send_body(
            206 if start else 200, body[start:], {"ETag": tag, **range_header}, fault == "truncated"
        )

    def send_body(self, status, body, headers=(), truncate=False):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body[:100_000] if truncate else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.faults, server.requests = {}, [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            downloads, "URLS", {name: f"{server.url}/{name}" for name in downloads.URLS}
        )
        monkeypatch.setattr(downloads, "RETRY_DELAY", 0)
        monkeypatch.setattr(downloads, "IMAGE_REQUEST_INTERVAL", 0)
        monkeypatch.delitem(downloads.CHECKSUMS, "fifteen-scene")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("LEAFKIT_DOWNLOADS", str(tmp_path / "downloads"))
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


def make_zip(*names, content=RANDOM_BYTES):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def make_tar(*names, kind=tarfile.REGTYPE):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "elsewhere"
            archive.addfile(member, io.BytesIO())
    return buffer.getvalue()


def list_stored_files(tmp_path):
    paths = (tmp_path / "downloads").rglob("*")
    return [path.name for path in paths if path.is_file() and path.suffix != ".lock"]


def test_fetch_downloads_collection_once(server, tmp_path):
    server.files["/fifteen-scene"] = make_zip("coast/1.jpg", "forest/2.jpg")
    directory = downloads.fetch("fifteen-scene")
    assert downloads.fetch_fifteen_scene() == directory == tmp_path / "downloads" / "fifteen-scene"
    assert load_catalog(directory)["label"].tolist() == ["coast", "forest"]
    assert len(server.requests) == 1
    assert sorted(list_stored_files(tmp_path)) == ["1.jpg", "2.jpg"]


@pytest.mark.parametrize(
    "faults", [["truncated", "truncated"], [202, 202, "truncated"], ["truncated", "no ranges"]]
)
def test_fetch_retries_after_server_faults(server, faults):
    server.files["/fifteen-scene"], server.faults = make_zip("a/1.jpg"), faults
    assert (downloads.fetch("fifteen-scene") / "a" / "1.jpg").read_bytes() == RANDOM_BYTES
    assert server.requests[-1][1] > 0


@pytest.mark.parametrize(
    "new_content", [RANDOM_BYTES, RANDOM_BYTES[::-1]], ids=["same file", "changed file"]
)
def test_fetch_resumes_on_next_call(server, new_content):
    server.files["/fifteen-scene"], server.faults = make_zip("a/1.jpg"), ["truncated", *[202] * 4]
    with pytest.raises(InputError, match=r"answered 202.*--archive"):
        downloads.fetch("fifteen-scene")
    server.files["/fifteen-scene"] = make_zip("a/1.jpg", content=new_content)
    assert (downloads.fetch("fifteen-scene") / "a" / "1.jpg").read_bytes() == new_content
    assert server.requests[-1][1] > 0


def test_download_file_keeps_complete_file(server, tmp_path):
    server.files["/file"] = RANDOM_BYTES
    (tmp_path / "part").write_bytes(RANDOM_BYTES)
    downloads._download_file(f"{server.url}/file", tmp_path / "part")
    assert server.requests == [("/file", len(RANDOM_BYTES))]
    assert (tmp_path / "part").read_bytes() == RANDOM_BYTES


def test_fetch_does_not_retry_404(server):
    with pytest.raises(InputError, match="404"):
        downloads.fetch("fifteen-scene")
    assert len(server.requests) == 1


def test_fetch_uci_leaf_verifies_checksum_and_assigns_taxa(server, tmp_path, monkeypatch):
    names = [f"RGB/{n}. Mispelt/iPAD2_C{n:02}_EX01.JPG" for n in range(1, 41)]
    server.files["/uci-leaf"] = data = make_zip(*names, "BW/iPAD2_C01_EX01_B.TIFF", content=b"x")
    with pytest.raises(InputError, match="wrong checksum"):
        downloads.fetch("uci-leaf")
    assert list_stored_files(tmp_path) == []
    monkeypatch.setitem(
        downloads.CHECKSUMS, "uci-leaf", f"sha256:{hashlib.sha256(data).hexdigest()}"
    )
    catalog = load_catalog(downloads.fetch("uci-leaf"))
    families = catalog.set_index(catalog["path"].str[-11:-9])["family"]
    assert len(families) == 40
    assert families[["01", "17", "31", "40"]].tolist() == [
        *("Fagaceae", "Taxaceae", "Podocarpaceae", "Rosaceae")
    ]


def test_fetch_uci_leaf_taxa_match_real_catalog(real_data, tmp_path, monkeypatch):
    expected = load_catalog(real_data / "leaves").query("collection == 'uci'")
    (tmp_path / "leaf.zip").write_bytes(make_zip(*expected["path"].str[-18:], content=b"x"))
    monkeypatch.delitem(downloads.CHECKSUMS, "uci-leaf")
    fetched = load_catalog(downloads.fetch("uci-leaf", archive=tmp_path / "leaf.zip"))
    columns = ["species", "genus", "family", "order"]
    assert fetched[columns].equals(expected.sort_values("path", ignore_index=True)[columns])


def test_fetch_mit_indoor_downloads_list_missing_beside_archive(server, tmp_path):
    (tmp_path / "rooms.tar").write_bytes(make_tar("Images/bar/1.jpg", "Images/gym/2.jpg"))
    (tmp_path / "TrainImages.txt").write_text("bar/1.jpg\n")
    server.files["/mit-indoor-listsTestImages.txt"] = b"<html>Moved: a.jpg"
    with pytest.raises(InputError, match="does not list images"):
        downloads.fetch("mit-indoor", archive=tmp_path / "rooms.tar")
    server.files["/mit-indoor-listsTestImages.txt"] = b"gym/2.jpg\n"
    catalog = load_catalog(downloads.fetch("mit-indoor"))
    assert catalog[["label", "split"]].to_numpy().tolist() == [["bar", "train"], ["gym", "test"]]
    assert (tmp_path / "rooms.tar").exists()
    assert (tmp_path / "TrainImages.txt").exists()


def test_fetch_wilf2021_installs_parts_independently(server, tmp_path, capsys):
    data = make_zip("x/Annonaceae_Annona_glabra_Wolfe_Wolfe_1a.jpg")
    files = [
        {"name": f"Extant_Leaves_{part}_v2.0.zip", "size": size, "computed_md5": md5}
        | {"download_url": f"{server.url}/zip"}
        for part, size, md5 in [
            ("A-E", len(data), hashlib.md5(data).hexdigest()),
            ("F-O", len(data), "0" * 32),
            ("P-Z", 10**18, ""),
        ]
    ]
    pages = {
        f"/wilf2021?page={number}&page_size=100": json.dumps(page).encode()
        for number, page in enumerate([files[:1], files[1:], []], 1)
    }
    server.files = {**pages, "/zip": data}
    with pytest.raises(InputError, match=r"choose parts .* A-E \(300kB\), F-O"):
        downloads.fetch("wilf2021")
    with pytest.raises(InputError, match=r"is needed and .* is free"):
        downloads.fetch("wilf2021", parts=["P-Z"])
    assert {path for path, _ in server.requests} == set(pages)
    with pytest.raises(InputError, match="wrong checksum"):
        downloads.fetch("wilf2021", parts=["a-e", "F-O"])
    assert "To download: A-E (300kB), F-O (300kB)" in capsys.readouterr().err

    server.files = {}
    for part in ("F-O", "P-Z"):
        (archive := tmp_path / f"Extant_Leaves_{part}_v2.0.zip").write_bytes(data)
        downloads.fetch("wilf2021", archive=archive)
    assert load_catalog(downloads.fetch_wilf2021("extant"))["specimen"].tolist() == ["Wolfe:1"] * 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_zip("ok.jpg", "../out.jpg"), "leads outside"),
        (make_zip("a\\..\\..\\out.jpg"), "leads outside"),
        (make_tar("C:/out.jpg"), "leads outside"),
        (make_tar("link", kind=tarfile.SYMTYPE), "is a link"),
        (make_tar("a.jpg", "b.jpg")[:1024], "not a valid"),
        (make_zip("a.jpg")[:-100], "not a valid"),
        (make_zip("a.jpg").replace(RANDOM_BYTES[:9], bytes(9)), "not a valid"),
        (b"<html>Sign in</html>", "not a valid"),
        (make_zip(), "holds no files"),
        (make_zip("1", "2", "3", "4"), "holds more than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fetch_leaves_no_files_from_invalid_archive(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(downloads, "MAX_UNPACKED_BYTES", 10**6)
    (tmp_path / "archive").write_bytes(data)
    with pytest.raises(InputError, match=message):
        downloads.fetch("fifteen-scene", archive=tmp_path / "archive")
    assert {path.suffix for path in (tmp_path / "downloads").iterdir()} == {".lock"}
    assert (tmp_path / "archive").read_bytes() == data


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("flavia", {}, "choose from wilf2021"),
        ("uci-leaf", {"parts": ["A-E"]}, "only wilf2021 has parts"),
        ("uci-leaf", {"archive": "absent.zip"}, "no archive at"),
        ("wilf2021", {"parts": ["A-Z"]}, "no part 'A-Z'"),
        ("wilf2021", {"archive": "renamed.zip"}, "must name the one part"),
    ],
)
def test_fetch_rejects_invalid_arguments(server, name, options, message):
    with pytest.raises(InputError, match=message):
        downloads.fetch(name, **options)
    assert server.requests == []


def test_fetch_reuses_verified_download_after_failed_extraction(server, tmp_path, monkeypatch):
    server.files["/fifteen-scene"] = data = make_zip("a/1.jpg")
    checksum = f"sha256:{hashlib.sha256(data).hexdigest()}"
    monkeypatch.setitem(downloads.CHECKSUMS, "fifteen-scene", checksum)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="is kept as"):
        patch.setattr(downloads, "MAX_UNPACKED_BYTES", 1)
        downloads.fetch("fifteen-scene")
    assert (tmp_path / "downloads" / "fifteen-scene.download").read_bytes() == data
    assert (downloads.fetch("fifteen-scene") / "a" / "1.jpg").read_bytes() == RANDOM_BYTES
    assert len(server.requests) == 1
    assert list_stored_files(tmp_path) == ["1.jpg"]


def test_fetch_extracts_tar_with_default_permissions(tmp_path):
    member = tarfile.TarInfo("a/1.jpg")
    member.mode, member.size = 0o700, 3
    with tarfile.open(tmp_path / "archive.tar", "w") as archive:
        archive.addfile(member, io.BytesIO(b"abc"))
    path = downloads.fetch("fifteen-scene", archive=tmp_path / "archive.tar") / "a" / "1.jpg"
    assert path.read_bytes() == b"abc"
    assert path.stat().st_mode == (tmp_path / "archive.tar").stat().st_mode


def make_png():
    pixels = np.frombuffer(RANDOM_BYTES, np.uint8).reshape(500, 600)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_darwin_core(tmp_path, server, *url_paths):
    """Write an archive with one record for each of `url_paths` on `server`."""
    terms = ["scientificName", "identifier", "license", "creator"]
    fields = "".join(f'<field index="{i}" term="{term}"/>' for i, term in enumerate(terms, 1))
    body = f"<files><location>rows.csv</location></files>{fields}"
    rows = [f"../{i},Acer rubrum,{server.url}{p},CC BY,=Zoë\n" for i, p in enumerate(url_paths)]
    with zipfile.ZipFile(path := tmp_path / "My_Export.zip", "w") as archive:
        archive.writestr("rows.csv", "".join(rows))
        archive.writestr(
            "meta.xml",
            f'<archive><core rowType="Occurrence"><id index="0"/>{body}</core>'
            f'<extension rowType="Multimedia"><coreid index="0"/>{body}</extension></archive>',
        )
    return path


def test_fetch_archive_lists_failures_and_retries_only_them(server, tmp_path):
    (local_path := tmp_path / "local.png").write_bytes(image := make_png())
    server.files = {"/a.png": image, "/moved": "/a.png", "/page": b"<html>", "/loop": "/loop"}
    server.files["/local"] = local_path.as_uri()
    url_paths = ["/missing", "/page", "/local", "/loop", "/a.png", "/moved"]
    archive = write_darwin_core(tmp_path, server, *url_paths)
    catalog = load_catalog(path := downloads.fetch(archive))
    assert catalog[["record_id", "family", "license", "creator"]].to_numpy().tolist() == [
        [record_id, "Sapindaceae", "CC BY", "=Zoë"] for record_id in ("../4", "../5")
    ]
    assert sorted(map(str, (path.parent / "images").iterdir())) == catalog["path"].tolist()
    assert [Path(name).read_bytes() for name in catalog["path"]] == [image] * 2
    assert load_catalog(archive).tail(2).reset_index(drop=True).equals(catalog)
    reasons = pd.read_csv(path.with_name("failures.csv"))["reason"]
    causes = ["404", "readable image", "not an http(s) URL", "redirects"]
    assert all(cause in reason for cause, reason in zip(causes, reasons, strict=True))

    server.requests.clear()
    server.files |= dict.fromkeys(url_paths, image)
    assert len(load_catalog(downloads.fetch(str(archive)))) == 6
    assert [url_path for url_path, _ in server.requests] == url_paths[:4]
    assert pd.read_csv(path.with_name("failures.csv")).empty


def test_fetch_archive_resumes_partial_image(server, tmp_path):
    server.files["/a"], server.faults = make_png(), ["truncated", *[202] * 4]
    archive = write_darwin_core(tmp_path, server, "/a")
    with pytest.raises(InputError, match="1 of 1 images failed"):
        downloads.fetch(archive)
    assert Path(load_catalog(downloads.fetch(archive))["path"][0]).read_bytes() == make_png()
    assert server.requests[-1][1] > 0


@pytest.mark.parametrize("fault", [None, "no length"])
def test_fetch_archive_refuses_oversized_image(server, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(downloads, "MAX_IMAGE_BYTES", 100_000)
    server.files["/a"], server.faults = make_png(), [fault]
    with pytest.raises(InputError, match="exceeds the limit of 100kB"):
        downloads.fetch(write_darwin_core(tmp_path, server, "/a"))
    assert not list(tmp_path.glob("downloads/*/images/*"))


def test_fetch_archive_limits_request_rate(server, tmp_path, monkeypatch):
    delays = []
    monkeypatch.setattr(downloads, "IMAGE_REQUEST_INTERVAL", 0.5)
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=delays.append))
    server.files, server.faults = {"/a": make_png(), "/moved": "/a"}, [429]
    downloads.fetch(write_darwin_core(tmp_path, server, "/a", "/moved"))
    assert (delays, len(server.requests)) == ([0.5, 7, 0.5, 0.5, 0.5], 4)


def test_fetch_archive_skips_unresponsive_host(server, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_HOST_FAILURES", 2)
    server.faults = ["disconnect"] * 99
    with pytest.raises(InputError, match="3 of 3 images failed"):
        downloads.fetch(write_darwin_core(tmp_path, server, "/a", "/b", "/c"))
    assert {url_path for url_path, _ in server.requests} == {"/a", "/b"}


def test_fetch_archive_keeps_edited_catalog(server, tmp_path):
    server.files["/a"] = make_png()
    path = downloads.fetch(archive := write_darwin_core(tmp_path, server, "/a"))
    path.write_text("edited")
    with pytest.raises(InputError, match="was modified"):
        downloads.fetch(archive)
    assert path.read_text() == "edited"
