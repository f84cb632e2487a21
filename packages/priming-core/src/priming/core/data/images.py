"""Image files as people have them, read as upright RGB squares."""

from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")
"""What is decoded, whatever the file is called. Some of Pillow's other formats start outside programs."""
SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .jp2".split()  # noqa: SIM905
    # These cannot be read, but their owner should hear so.
    + ".heic .heif .jxl .dng .cr2 .cr3 .nef .arw .psd .svg .tga .exr".split()  # noqa: SIM905
)
MAX_PIXELS = 178_956_970
"""Where Pillow refuses by default. Any library can turn that check off, for the whole process."""
MAX_BYTES = 2**30
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. `ImageOps.exif_transpose` rewrites the other fields, and fails on damaged ones."""
Stored = Path | bytes | np.ndarray
"""An image file, its content, or uint8 pixels `[height, width]` or `[height, width, channels]`."""


class Decoded(NamedTuple):
    """uint8 `[size, size, 3]`, or `None` if the file is unusable; and what is wrong with it, if anything."""

    pixels: np.ndarray | None
    problem: str | None = None


def looks_like_image(path: str) -> bool:
    """By its suffix or, if that is not an image's, by its first bytes."""
    if "." + path.rpartition(".")[2].lower() in SUFFIXES:
        return True
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)  # Its owner should hear of it.


def open_image(file: Path | bytes, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """With only its header read. Past a limit, a `ValueError` says which."""
    if (size := len(file) if isinstance(file, bytes) else file.stat().st_size) > MAX_BYTES:
        raise ValueError(f"it has {size:,} bytes, over the limit of {MAX_BYTES:,} for an image")
    too_large = f"it is over the limit of {max_pixels:,} pixels; scale it down"
    try:
        image = Image.open(BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    if image.width * image.height > max_pixels:
        image.close()
        raise ValueError(too_large)
    return image


def decode(file: Stored, size: int) -> Decoded:
    """Turn upright, lay any transparency over white, resize the short side to `size`, and crop the centre."""
    try:
        if isinstance(file, np.ndarray):
            return Decoded(np.asarray(_square(_rgb(Image.fromarray(file)), size)))
        with open_image(file) as opened:
            opened.draft(None, (2 * size, 2 * size))  # A large JPEG decodes faster at a fraction of its size.
            opened.load()
            image, (turn, damaged) = _rgb(opened), _orientation(opened)
        problem = "its EXIF data is damaged" if damaged else None
        return Decoded(np.asarray(_square(image if turn is None else image.transpose(turn), size)), problem)
    except UnidentifiedImageError:
        return Decoded(None, f"it is not in a format that can be read ({', '.join(FORMATS)})")
    except Exception as error:  # Pillow's decoders raise all sorts on damaged files.
        return Decoded(None, str(error) or type(error).__name__)


def _orientation(image: Image.Image) -> tuple[Image.Transpose | None, bool]:
    """What makes the image upright, and whether its EXIF data is damaged."""
    try:
        fields = dict(image.getexif())
        turn = UPRIGHT.get(fields.get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None, True
    # Pillow skips what it cannot parse. A block that really has no fields ends in six zero bytes.
    lost = not fields and not (image.info.get("exif") or bytes(6)).endswith(bytes(6))
    return turn, lost or any(getattr(value, "denominator", 1) == 0 for value in fields.values())


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8)).convert("RGB")
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no set range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _square(image: Image.Image, size: int) -> Image.Image:
    """The paper's resize: halve with a box filter while that leaves enough, then bicubic."""
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    width, height = (round(side * size / min(image.size)) for side in image.size)
    left, top = (width - size) // 2, (height - size) // 2
    # Resizing only the part that is kept bounds the memory that a long, thin image takes.
    x, y = image.width / width, image.height / height
    box = (left * x, top * y, min((left + size) * x, image.width), min((top + size) * y, image.height))
    return image.resize((size, size), Image.Resampling.BICUBIC, box)
