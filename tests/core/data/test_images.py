import io
import os
import struct
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from priming.core.data import image_cache
from priming.core.data.image_cache import cache_images
from priming.core.data.images import decode
from support import shared, write_images

QUADRANTS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)
PICTURE = Image.fromarray(QUADRANTS.repeat(32, 0).repeat(32, 1))


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_shows(file, expected=QUADRANTS):
    pixels = decode(file, 16).pixels
    assert pixels.shape == (16, 16, 3) and np.abs(pixels[4::8, 4::8].astype(int) - expected).max() <= 8


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGBA", "PNG"), ("RGB", "WEBP"), ("RGB", "GIF")],
)
def test_colours_whatever_the_format_and_the_name(tmp_path, mode, kind):
    (tmp_path / "a.JPEG").write_bytes(saved(PICTURE.convert(mode), kind))
    assert_shows(tmp_path / "a.JPEG")


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(kind):
    grey = Image.fromarray(np.asarray(PICTURE)[..., 0].astype(np.uint16) * 257)
    assert_shows(saved(grey, kind), QUADRANTS[..., :1])


def test_transparency_shows_white_and_not_the_hidden_colour():
    image = PICTURE.copy()
    image.putalpha(0)
    assert_shows(saved(image, "PNG"), 255)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_come_out_upright(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(saved(PICTURE, "JPEG", exif=exif)))))
    assert_shows(saved(PICTURE, kind, exif=exif), expected[16::32, 16::32])


def test_a_zero_denominator_in_exif_leaves_the_photo_upright():
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHII", 0x011A, 5, 1, 38)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + struct.pack("<III", 0, 72, 0)
    assert_shows(saved(PICTURE.rotate(90), "JPEG", exif=exif))
    assert "EXIF" in decode(saved(PICTURE, "JPEG", exif=exif), 16).problem
    assert decode(saved(PICTURE, "JPEG", exif=Image.Exif()), 16).problem is None


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12"])
def test_damaged_exif_is_reported_and_the_photo_is_used(kind, exif):
    assert_shows(saved(PICTURE, kind, exif=exif))
    assert "EXIF" in decode(saved(PICTURE, kind, exif=exif), 16).problem


@given(st.integers(1, 150), st.integers(1, 150))
def test_any_size_gives_the_papers_resize_and_crop(height, width):
    image = original = Image.fromarray(
        np.random.default_rng(0).integers(64, 192, (height, width, 3), np.uint8)
    )
    while min(image.size) >= 32:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    image = image.resize(
        [round(side * 16 / min(image.size)) for side in image.size], Image.Resampling.BICUBIC
    )
    left, top = (image.width - 16) // 2, (image.height - 16) // 2
    expected = np.asarray(image)[top : top + 16, left : left + 16].astype(int)
    assert np.abs(decode(saved(original, "PNG"), 16).pixels - expected).max() <= 2


def test_real_photos_decode():
    with tarfile.open(shared("data/photos/imagenet-sample.tar")) as tar:
        photos = [member for member in tar if member.name.lower().endswith((".jpg", ".jpeg"))][:40]
        assert photos and all(decode(tar.extractfile(photo).read(), 32).pixels.std() > 5 for photo in photos)


class Folder:
    def __init__(self, tmp_path, monkeypatch):
        self.root, self.cache = write_images(tmp_path / "photos", {"": 6}, (8, 8)), tmp_path / "cache"
        self.decoded = []
        monkeypatch.setattr(image_cache, "decode", lambda p, s: self.decoded.append(p.name) or decode(p, s))

    def check(self):
        """Compare the cache with the files, and return the names that had to be decoded."""
        self.decoded.clear()
        names = sorted(os.listdir(self.root))  # noqa: PTH208
        pixels, rows, _ = cache_images(self.root, lambda: names, 8, self.cache)
        assert np.array_equal(pixels[rows], np.stack([Image.open(self.root / name) for name in names]))
        return sorted(self.decoded)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    return Folder(tmp_path, monkeypatch)


def test_the_cache_decodes_once_and_notices_changes(folder):
    assert len(folder.check()) == 6 and folder.check() == []
    changed, before = folder.root / "1.png", (folder.root / "1.png").stat()
    changed.write_bytes((folder.root / "2.png").read_bytes())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    (folder.root / "0.png").rename(folder.root / "new.png")
    assert folder.check() == ["1.png", "new.png"]


@pytest.mark.parametrize("name", ["pixels", "index"])
def test_a_cut_off_cache_is_completed(folder, name):
    folder.check()
    (file,) = folder.cache.rglob(name)
    os.truncate(file, file.stat().st_size - 5)
    assert folder.check() == ["5.png"]


def test_a_cache_that_is_mostly_stale_starts_again(folder):
    folder.check()
    for i in range(4):
        (folder.root / f"{i}.png").unlink()
    folder.check()
    assert next(folder.cache.rglob("pixels")).stat().st_size == 2 * 8 * 8 * 3


def test_unreadable_files_are_named_and_counted_every_time(tmp_path, capsys):
    root = write_images(tmp_path / "photos", {"": 1})
    (root / "empty.jpg").touch()
    (root / "cut.jpg").write_bytes(saved(PICTURE, "JPEG")[:-60])
    for _ in range(2):
        assert cache_images(root, lambda: ["0.png", "cut.jpg", "empty.jpg"], 8).rows.tolist() == [0, -1, -1]
        message = capsys.readouterr().err
        assert "2 files" in message and "cut.jpg" in message and "empty.jpg" in message
