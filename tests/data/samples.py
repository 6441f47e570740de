"""Made-up images and datasets, and a server for them on the loopback address."""

import csv
import hashlib
import io
import tarfile
import threading
import zipfile
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

from fednas.data import gld23k


def noise(name, side=8):
    """Pixels of height × width × 3 that differ for every name."""
    rng = np.random.default_rng(zlib.crc32(str(name).encode()))
    return rng.integers(256, size=(side, side, 3), dtype=np.uint8)


def picture(name, side=48):
    """A smooth image that differs for every name, and survives rescaling as a photo does."""
    return Image.fromarray(noise(name, 6)).resize((side, side), Image.Resampling.BICUBIC)


def recompressed(image, scale=0.75, quality=60):
    file = io.BytesIO()
    size = round(scale * image.width), round(scale * image.height)
    image.resize(size, Image.Resampling.BILINEAR).save(file, "JPEG", quality=quality)
    return file.getvalue()


def write_frames(path, frames, **options):
    first, *others = map(Image.fromarray, frames)
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, save_all=True, append_images=others, **options)
    return path


def encoded(name, kind="PNG", side=8):
    file = io.BytesIO()
    Image.fromarray(noise(name, side)).save(file, kind)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(root, *names):
    for name in names:
        write(root / name, encoded(name))
    return root


def csv_bytes(rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


class SmallGld23k:
    """gld23k's files for three users, of whom `min_user_images=6` keeps two."""

    def __init__(self):
        users = ["7"] * 8 + ["12"] * 6 + ["3"] * 5
        ids = [hashlib.sha256(bytes([n])).hexdigest()[:16] for n in range(len(users) + 3)]
        ids[:2] = "0012345678901234", "12345678901234e5"  # these look like numbers
        self.train = [(user, ids[n], n % 3 * 101) for n, user in enumerate(users)]
        self.test = [(each, 101) for each in ids[len(users) :]]
        self.tables = {
            "train": csv_bytes([("user_id", "image_id", "class"), *self.train]),
            "test": csv_bytes([("image_id", "class"), *self.test]),
        }
        self.photos = {each: encoded(each, "JPEG", side=96) for each in ids}
        self.chosen = ids[:14]

    def archive(self):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for each, photo in self.photos.items():
                with archive.open(f"images/{each}.jpg", "w", force_zip64=True) as member:
                    member.write(photo)
                archive.writestr(f"images/other{each}.jpg", photo[::-1])
        return file.getvalue()

    @contextmanager
    def hosted(self, monkeypatch):
        """A server in the place of both real hosts, with checksums to match."""
        files = {"/images.zip": self.archive()}
        for split, table in self.tables.items():
            name, _ = gld23k.SPLIT_FILES[split]
            monkeypatch.setitem(gld23k.SPLIT_FILES, split, (name, hashlib.md5(table).hexdigest()))
            files[f"/{name}"] = table
        with serving(files, monkeypatch) as server:
            server.addresses = {"splits_url": server.url, "images_url": f"{server.url}/images.zip"}
            yield server


@contextmanager
def serving(files, monkeypatch):
    """Its `mishap(path, start)` may answer "drop", "garble", "whole", "drop whole", "stall" or an
    HTTP status. "whole" ignores the range that is asked for."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("fednas.data.files.download.FIRST_PAUSE", 0)
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.files, server.sent, server.mishap = files, [], lambda path, start: None
    server.url = f"http://127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@contextmanager
def hosted_cifar(official, files, monkeypatch):
    """A server in the place of the real host. `files` end with the test batch and the meta file."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    sums = [(name.partition("/")[2], hashlib.md5(files[name]).hexdigest()) for name in files]
    with serving({"/cifar.tar.gz": packed.getvalue()}, monkeypatch) as server:
        monkeypatch.setattr(official, "url", f"{server.url}/cifar.tar.gz")
        monkeypatch.setattr(official, "tgz_md5", hashlib.md5(packed.getvalue()).hexdigest())
        monkeypatch.setattr(official, "train_list", sums[:-2])
        monkeypatch.setattr(official, "test_list", sums[-2:-1])
        monkeypatch.setitem(official.meta, "md5", sums[-1][1])
        yield server


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content, asked = self.server.files.get(self.path), self.headers["Range"]
        first, _, last = (asked or "").removeprefix("bytes=").partition("-")
        start, end = int(first) if first else None, int(last) + 1 if last else None
        if last and not first:  # so many bytes from the end
            start, end = max(0, len(content) - int(last)), len(content)
        mishap = 404 if content is None else self.server.mishap(self.path, start)
        if mishap == "stall":
            self.rfile.read(1)  # until the client gives up
            return
        if isinstance(mishap, int):
            self.server.sent.append((self.path, 0))
            self.send_error(mishap)
            return
        ranged = asked and mishap not in ("whole", "drop whole")
        if ranged and start >= len(content):
            self.send_error(416)
            return
        end = end or len(content)
        body = content[start:end] if ranged else content
        self.send_response(206 if ranged else 200)
        if ranged:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(content)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        half = body[: len(body) // 2]
        spoilt = {"drop": half, "drop whole": half, "garble": half.ljust(len(body), b"?")}
        body = spoilt.get(mishap, body)
        self.server.sent.append((self.path, len(body)))
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_workbook(path, rows, edit=None):
    import openpyxl

    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    if edit:
        edit(book.active)
    path.parent.mkdir(parents=True, exist_ok=True)
    book.save(path)
    return path


def write_dicom(path, stored, kind="MONOCHROME2", **tags):
    from pydicom import Dataset

    dataset = Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = "1.2.840.10008.5.1.4.1.1.7", "1.2.3"
    unsigned = stored.view(f"u{stored.itemsize}")
    dataset.set_pixel_data(unsigned, kind, 8 * stored.itemsize, generate_instance_uid=False)
    dataset.PixelRepresentation = int(stored.dtype.kind == "i")
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
