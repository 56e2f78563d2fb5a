"""From a file to the tower's pixels, against Pillow and torchvision."""

import hashlib
import io
import random
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from harness.scores import golden
from harness.server import BINARY, PATIENCE
from harness.vision import PROCESSOR, RESIZED, encoded, picture

DUMP = Path(BINARY).with_name("dump_pixels")
PICTURE, CLEAR = picture(96, 64), picture(96, 64, channels=4)
KINDS = ("PNG", "JPEG", "WEBP", "GIF")


@pytest.fixture
def read(tmp_path):
    def pixels_of(files, least=1024, most=2**24):
        """An array for each file, or its error."""
        paths = [tmp_path / str(number) for number in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        command = [DUMP, str(least), str(most), *paths]
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE, check=False)
        assert done.returncode == 0 and not done.stderr, done.stderr.decode()[-3000:]
        stream, found = io.BytesIO(done.stdout), []
        while line := stream.readline().decode():
            if line.startswith("error"):
                found.append(line)
                continue
            width, height = map(int, line.split())
            values = np.frombuffer(stream.read(3 * width * height), "u1")
            found.append(values.reshape(height, width, 3).astype(int))
        assert len(found) == len(files)
        return found

    return pixels_of


def as_pillow_sees(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    white = Image.new("RGBA", image.size, "white")
    return np.array(Image.alpha_composite(white, image).convert("RGB"), int)


def check(read, files, levels=0):
    for (name, file), got in zip(files.items(), read(list(files.values())), strict=True):
        assert not isinstance(got, str), (name, got)
        assert np.abs(got - as_pillow_sees(file)).max() <= levels, name


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, rows, depth=8, interlaced=False):
    header = struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, interlaced)
    body = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + body


def filtered(values):
    return b"".join(b"\0" + row.tobytes() for row in values)


def test_lossless_files_give_pillows_pixels(read):
    values = np.array(PICTURE)
    passes = ((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2))
    adam7 = b"".join(filtered(values[y::dy, x::dx]) for y, x, dy, dx in (*passes, (1, 0, 2, 1)))
    plain = encoded(PICTURE)
    frames = {"save_all": True, "append_images": [picture(96, 64, 1)]}
    files = {mode: encoded(CLEAR.convert(mode)) for mode in ("RGB", "RGBA", "L", "LA", "1", "P")}
    files |= {
        "16 bits": png(96, 64, filtered((values.astype("u2") * 256 + 77).astype(">u2")), 16),
        "interlaced": png(96, 64, adam7, interlaced=True),
        "a clear colour": encoded(PICTURE, transparency=tuple(map(int, values[0, 0]))),
        "gamma": plain[:33] + chunk(b"gAMA", struct.pack(">I", 100_000)) + plain[33:],
        "trailing bytes": plain + b"\n",
        "animated PNG": encoded(PICTURE, **frames),
        "GIF": encoded(PICTURE, "GIF", interlace=False),
        "interlaced GIF": encoded(PICTURE, "GIF", interlace=True),
        "clear GIF": encoded(PICTURE.quantize(8), "GIF", transparency=3),
        "animated GIF": encoded(PICTURE, "GIF", comment=b"x" * 600, **frames),
        "WebP": encoded(CLEAR, "WEBP", lossless=True),
        "animated WebP": encoded(PICTURE, "WEBP", lossless=True, **frames),
    }
    check(read, files)


def test_lossy_files_give_pillows_pixels(read):
    plain = encoded(PICTURE, "JPEG")
    files = {
        "JPEG": plain,
        "progressive": encoded(PICTURE, "JPEG", progressive=True, subsampling=0),
        "grey": encoded(PICTURE.convert("L"), "JPEG"),
        "CMYK": encoded(Image.frombytes("CMYK", CLEAR.size, CLEAR.tobytes()), "JPEG"),
        "stray bytes": plain[:-2] + b"stray" * 4 + plain[-2:],
        "WebP": encoded(PICTURE, "WEBP"),
        "WebP with alpha": encoded(CLEAR, "WEBP"),
    }
    check(read, files, levels=1)


def test_exif_turns_the_image_upright(read):
    files = {}
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[0x010F], exif[0x0112] = "maker", orientation
        files |= {(k, orientation): encoded(PICTURE, k, exif=exif.tobytes()) for k in KINDS[:3]}
    files["damaged"] = encoded(PICTURE, exif=b"Exif\0\0MM\0*\0\0\0\x08\0\0")
    check(read, files, levels=1)


def test_resizing_gives_torchvisions_bytes(read):
    found = read([encoded(picture(*size)) for size in RESIZED], *PROCESSOR["size"].values())
    got = [
        [p.shape[1], p.shape[0], hashlib.sha256(p.astype("u1").tobytes()).hexdigest()[:16]]
        for p in found
    ]
    assert got == golden("vision")["resized"]


def test_any_size_keeps_to_the_limits_and_close_to_pillow(read):
    rng = random.Random(1)
    sizes = [(rng.randint(3, 500), rng.randint(3, 500)) for _ in range(20)] + [(4000, 20)]
    images = [picture(*size) for size in sizes]
    for image, got in zip(images, read(list(map(encoded, images)), 8192, 65536), strict=True):
        assert 8 <= got.size // 3072 <= 64
        # In one call, Pillow may take the axes in the other order.
        wide = image.resize((got.shape[1], image.height), Image.Resampling.BICUBIC)
        want = np.array(wide.resize(got.shape[1::-1], Image.Resampling.BICUBIC), int)
        assert np.abs(got - want).max() <= 2


def test_errors_name_their_cause(read):
    cut = {kind: encoded(picture(200, 200), kind) for kind in KINDS}
    jpeg = bytearray(encoded(PICTURE, "JPEG"))
    size_at = jpeg.index(b"\xff\xc0") + 5
    jpeg[size_at : size_at + 4] = struct.pack(">HH", 60000, 60000)
    gif = encoded(PICTURE, "GIF")
    scans = encoded(PICTURE, "JPEG", progressive=True)
    cases = [
        *((file[: len(file) // 2], "cut short") for file in cut.values()),
        (png(100_000, 100_000, b""), "100000 by 100000 pixels, and the limit is 67108864"),
        (bytes(jpeg), "60000 by 60000 pixels"),
        (gif[:6] + b"\xff" * 4 + gif[10:], "65535 by 65535 pixels"),
        (encoded(picture(603, 3)), "at most 200 times"),
        (scans[:-2] + scans[scans.rindex(b"\xff\xda") : -2] * 200 + scans[-2:], "JPEG"),
        (encoded(PICTURE, "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (b"", "not a PNG, JPEG, WebP or GIF"),
    ]
    for (_, cause), got in zip(cases, read([file for file, _ in cases]), strict=True):
        assert isinstance(got, str) and cause in got, (cause, got)


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files_give_pixels_or_an_error(read, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    rng, whole = random.Random(kind), encoded(picture(24, 18), kind, exif=exif.tobytes())
    files = [whole[:end] for end in range(0, len(whole), len(whole) // 40)]
    for _ in range(120):
        changed = bytearray(whole)
        changed[rng.randrange(rng.choice([80, len(whole)]))] = rng.choice([0, 1, 128, 255])
        files.append(bytes(changed))
    found = read(files, most=65536)
    assert {isinstance(got, str) for got in found} == {False, True}
