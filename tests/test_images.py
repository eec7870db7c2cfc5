import io
import random
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import shardkit
from helpers import encoded, lay, pixels, write
from shardkit.errors import Fault
from shardkit.images import Recipe, stacks
from shardkit.images.pixels import resize_each_into

GREY, COLOUR = pixels(1, 32, 200), pixels(2, 48, 120, 3)
JPEG, PNG = encoded(GREY, quality=90), encoded(COLOUR, "PNG")
SCAN = JPEG.index(b"\xff\xda")


def stored(data):
    [result] = Recipe().apply([data])
    return result


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def grey_png(width, height, lines, interlaced=0):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, interlaced))
    return PNG[:8] + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def both_readers(tf, data):
    """Return a stored image as we show it, having made sure that stock TensorFlow shows the same."""
    if data.startswith(b"\xff\xd8"):
        theirs = tf.io.decode_jpeg(data, 3, dct_method="INTEGER_ACCURATE")
    else:
        theirs = tf.io.decode_png(data, 3)
    ours = shardkit.preprocess(data, channels=3)
    assert np.abs(ours.astype(int) - theirs.numpy()).max() <= 1
    return ours.astype(int)


KEPT = {
    "grey": JPEG,
    "colour": encoded(COLOUR),
    "progressive": encoded(COLOUR, progressive=True),
    "optimised": encoded(COLOUR, optimize=True, subsampling=0),
    "restart markers": encoded(COLOUR, restart_marker_blocks=2),
    "411 sampling": cv2.imencode(".jpg", COLOUR, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, 0x411111])[1].tobytes(),
    "upright exif": encoded(COLOUR, exif=exif(1)),
    "bytes after the end": JPEG + b"trailer\xff\xd8",
    "zero padding": JPEG[:-2] + bytes(40) + JPEG[-2:],
    "ff padding": JPEG[:-2] + b"\xff" * 40 + JPEG[-2:],
    "two stray bytes": JPEG[:-2] + b"ab" + JPEG[-2:],
    "bytes between segments": JPEG[:SCAN] + b"junk" + JPEG[SCAN:],
    "unknown JFIF version": JPEG[:11] + b"\x07" + JPEG[12:],
    "empty scan fields": JPEG[: SCAN + 8] + b"\0" + JPEG[SCAN + 9 :],
    "png": PNG,
    "interlaced png": grey_png(2, 2, b"\0a\0b\0cd", 1),
}


@pytest.mark.parametrize("name", KEPT)
def test_plain_images_keep_their_bytes(tf, name):
    data, (_, height, width, _) = stored(KEPT[name])
    assert data == KEPT[name]
    assert both_readers(tf, data).shape == (height, width, 3)


BAD = {
    "empty": (b"", Fault.EMPTY),
    "a web page": (b"<html>404</html>", Fault.NOT_AN_IMAGE),
    "cut with the end put back": (JPEG[: len(JPEG) // 2] + JPEG[-2:], Fault.TRUNCATED),
    "cut behind harmless junk": (JPEG[:SCAN] + b"junk" + JPEG[SCAN:-300] + JPEG[-2:], Fault.TRUNCATED),
    "cut and filled with zeros": (JPEG[:-900] + bytes(900), Fault.TRUNCATED),
    "zeroed end": (JPEG[:-200] + bytes(4000) + JPEG[-2:], Fault.DAMAGED),
    "stray data": (JPEG[:-2] + b"x" * 40 + JPEG[-2:], Fault.DAMAGED),
    "flipped png bit": (PNG[:100] + bytes([PNG[100] ^ 1]) + PNG[101:], Fault.DAMAGED),
    "png short of rows": (grey_png(2, 3, b"\0ab\0cd"), Fault.TRUNCATED),
    "png with no such filter": (grey_png(2, 1, b"\x09ab"), Fault.DAMAGED),
    "huge png": (grey_png(20000, 20000, b""), Fault.TOO_MANY_PIXELS),
    "huge jpeg": (JPEG.replace(struct.pack(">HH", 32, 200), struct.pack(">HH", 60000, 60000)), Fault.TOO_MANY_PIXELS),
    "cut bmp": (encoded(COLOUR, "BMP")[:-500], Fault.TRUNCATED),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_images_get_their_reason(name):
    assert stored(BAD[name][0]) is BAD[name][1]


@pytest.mark.parametrize("name", ["grey", "colour", "progressive", "restart markers", "png"])
def test_no_cut_passes(name):
    data = KEPT[name]
    cuts = [data[:size] for size in [*range(1, len(data), 7), len(data) - 2, len(data) - 1]]
    assert all(isinstance(result, Fault) for result in Recipe().apply(cuts))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_stack_gives_the_verdicts_of_single_checks(channels):
    pick = random.Random(0)
    good = [encoded(pixels(seed, 31, 60 + seed % 5, channels)) for seed in range(40)]
    assert sum(len(positions) for positions, _ in stacks.cleared(good)) == 40
    verdicts = set()
    for _ in range(400):
        files, victim = list(good), pick.choice([0, 39, pick.randrange(40)])
        data = bytearray(files[victim])
        at = pick.choice([pick.randrange(len(data) - 2), len(data) - 2 - pick.randrange(12)])
        data[at : min(at + pick.choice([0, 1, 8, 200]), len(data) - 2)] = pick.choice(
            [b"", bytes(9), pick.randbytes(5), b"\xff\xd0"]
        )
        files[victim] = bytes(data)
        together = list(Recipe().apply(files))
        assert together == [stored(data) for data in files]
        verdicts.add(isinstance(together[victim], Fault))
    assert verdicts == {True, False}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [2, 6])
def test_rotation_is_applied(tf, format, orientation):
    data = encoded(COLOUR, format, exif=exif(orientation))
    seen = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert seen.shape == ((120, 48, 3) if orientation == 6 else (48, 120, 3))
    assert np.abs(both_readers(tf, stored(data)[0]) - seen).mean() < 3


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("P", "PNG"), ("P", "GIF"), ("1", "PNG"), ("1", "TIFF"), ("RGB", "BMP"), ("RGB", "WEBP")],
)
def test_other_images_are_converted(tf, mode, format):
    data = encoded(Image.fromarray(COLOUR).convert(mode), format)
    seen = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    assert np.abs(both_readers(tf, stored(data)[0]) - seen).mean() < (3 if format == "JPEG" else 1e-9)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_keep_their_brightness(tf, format):
    shown = both_readers(tf, stored(encoded(GREY.astype(np.uint16) * 257, format))[0])
    np.testing.assert_array_equal(shown[:, :, 0], GREY)


@pytest.mark.parametrize("ink", [0, 255])
def test_text_on_a_transparent_ground_stays_readable(tf, ink):
    image = np.full((4, 4, 4), ink, np.uint8)
    image[:, :, 3] = np.eye(4) * 255
    shown = both_readers(tf, stored(encoded(image, "PNG"))[0])
    np.testing.assert_array_equal(shown[:, :, 0], np.where(np.eye(4), ink, 255 - ink))


def test_shrinking_keeps_thin_strokes():
    for column in range(16):
        page = np.full((256, 256), 255, np.uint8)
        page[:, 100 + column : 102 + column] = 0
        assert shardkit.preprocess(page, (32, 32)).min() < 245


def test_every_real_image_is_kept_and_looks_as_in_a_viewer(tf, real):
    files = [file for file in real.glob("images_*/*") if file.name not in ("SOURCE.txt", "LICENSE")]
    assert len(files) > 40
    for file in files:
        shown, image = both_readers(tf, stored(file.read_bytes())[0]), Image.open(file)
        if not image.has_transparency_data and image.mode[0] != "I":
            assert np.abs(shown - np.asarray(ImageOps.exif_transpose(image).convert("RGB"))).mean() < 3, file


@pytest.mark.parametrize(("channels", "subsampling"), [(1, 0), (3, 0), (3, 1), (3, 2)])
@pytest.mark.parametrize("size", [(32, 100), (31, 7), (31, 64), (16, 300)])
def test_stacks_give_the_pixels_of_single_images(channels, subsampling, size):
    sides = [(31 + seed % 2, 61 + seed % 4) for seed in range(300)]
    files = [encoded(pixels(seed, *side, channels), subsampling=subsampling) for seed, side in enumerate(sides)]
    batch, seen = np.zeros((300, *size), np.uint8), []
    for positions, crops in stacks.grey(files):
        resize_each_into(crops, batch, positions)
        seen += positions
    assert sorted(seen) == list(range(300))
    np.testing.assert_array_equal(batch[..., None], [shardkit.preprocess(data, size, 1) for data in files])


@pytest.mark.parametrize(
    "deep", [GREY.astype(np.uint16), GREY.astype(np.int32), GREY.astype(np.float32) / 250], ids=range(3)
)
def test_deep_files_with_shallow_values_do_not_turn_black(tf, deep):
    assert np.abs(both_readers(tf, stored(encoded(deep, "TIFF"))[0])[:, :, 0] - GREY).max() <= 5


@pytest.mark.parametrize("channels", [1, 3])
def test_pngs_decode_alike_in_sheets_and_alone(tmp_path, out, channels):
    files = {}
    for number in range(90):
        image = Image.fromarray(pixels(number, 3 + number % 40, 1 + number * 7, 3 if number % 3 else 1))
        files[f"c{number % 2}/{number}.png"] = encoded(
            image, "PNG", compress_level=number % 10, optimize=number % 4 == 0
        )
    write(lay(tmp_path / "in", files), out)
    data = shardkit.open(out)
    [batch] = data.batches(90, size=(20, 50), channels=channels, shuffle=False)
    assert np.array_equal(batch["image"], [shardkit.preprocess(one.image, (20, 50), channels) for one in data])
