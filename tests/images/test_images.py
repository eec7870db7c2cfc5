import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import shardkit
from helpers import encoded, pixels
from odd_images import chunk, segment
from shardkit.errors import Fault
from shardkit.images.depth import WhiteLevel
from shardkit.images.recipe import Recipe

GREY, COLOUR = pixels(1, 32, 200), pixels(2, 48, 120, 3)
JPEG, PNG = encoded(GREY, quality=90), encoded(COLOUR, "PNG")
SCAN = JPEG.index(b"\xff\xda")


def stored(data):
    [result] = Recipe().apply([data])
    return result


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
    "ff padding": JPEG[:-2] + b"\xff" * 40 + JPEG[-2:],
    "two stray bytes": JPEG[:-2] + b"ab" + JPEG[-2:],
    "png": PNG,
    "png with a resolution and a date": PNG[:33]
    + chunk(b"pHYs", bytes(9))
    + chunk(b"tEXt", b"date:create\0x")
    + PNG[33:],
    "interlaced png": grey_png(2, 2, b"\0a\0b\0cd", 1),
}


@pytest.mark.parametrize("name", KEPT)
def test_plain_images_keep_their_bytes(tf, name):
    data, (_, height, width, _) = stored(KEPT[name])
    assert data == KEPT[name]
    assert both_readers(tf, data).shape == (height, width, 3)


REPAIRED = {
    "zero padding": JPEG[:-2] + bytes(40) + JPEG[-2:],
    "bytes between segments": JPEG[:SCAN] + b"junk" + JPEG[SCAN:],
    "unknown JFIF version": JPEG[:11] + b"\x07" + JPEG[12:],
    "empty scan fields": JPEG[: SCAN + 8] + b"\0" + JPEG[SCAN + 9 :],
    "a second start marker": JPEG[:2] + JPEG,
    "a reserved marker": JPEG[:SCAN] + b"\xff\xf7\0\4ab" + JPEG[SCAN:],
    "a short Adobe segment": JPEG[:SCAN] + b"\xff\xee\0\7Adobe" + JPEG[SCAN:],
    "a gamma in colour": PNG[:33] + chunk(b"sRGB", b"\0") + PNG[33:],
    "a background of the wrong size": PNG[:33] + chunk(b"bKGD", bytes(8)) + PNG[33:],
    "a reserved bit": PNG[:33] + chunk(b"abcd", b"x") + PNG[33:],
    "9 MB of XMP": PNG[:33] + chunk(b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + b"x" * 9_000_000) + PNG[33:],
}


@pytest.mark.parametrize("name", REPAIRED)
def test_a_harmless_oddity_is_repaired_without_loss(tf, name):
    data, _ = stored(REPAIRED[name])
    assert data != REPAIRED[name]
    np.testing.assert_array_equal(both_readers(tf, data), both_readers(tf, JPEG if data[0] == 0xFF else PNG))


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


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"progressive": True, "restart_marker_rows": 1}])
@pytest.mark.parametrize("image", [GREY, COLOUR], ids=["grey", "colour"])
def test_no_cut_passes_with_its_end_marker_put_back(image, options):
    data = encoded(image, quality=90, **options)
    cuts = [data[:size] + data[-2:] for size in range(data.index(b"\xff\xda") + 14, len(data) - 2)]
    results = list(Recipe().apply(cuts))
    assert set(results) <= {Fault.TRUNCATED, Fault.DAMAGED}
    assert results.count(Fault.TRUNCATED) > 0.99 * len(cuts)


def test_a_cut_is_seen_in_a_subsampling_that_only_pillow_decodes(tf):
    # All three components share their tables, so the same 60 blocks can be read as 12 groups of 3, 1 and 1.
    data = bytearray(encoded(pixels(0, 8, 160, 3), keep_rgb=True, subsampling=0))
    frame = data.index(b"\xff\xc0")
    data[frame + 7 : frame + 9], data[frame + 11] = (12 * 24).to_bytes(2), 0x31
    assert both_readers(tf, stored(bytes(data))[0]).shape == (8, 288, 3)
    assert stored(bytes(data[:-300] + data[-2:])) is Fault.TRUNCATED


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [2, 6])
def test_rotation_is_applied(tf, format, orientation):
    data = encoded(COLOUR, format, exif=exif(orientation))
    seen = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert seen.shape == ((120, 48, 3) if orientation == 6 else (48, 120, 3))
    assert np.abs(both_readers(tf, stored(data)[0]) - seen).mean() < 3


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("kind", "value"), [(3, "H2x"), (4, "I")], ids=["short", "long"])
def test_rotation_is_applied_whatever_else_is_wrong_with_the_tags(order, kind, value):
    tags = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(order + "IH", 8, 9)
    tags += struct.pack(order + "HHI" + value, 0x0112, kind, 1, 6) + struct.pack(order + "HHII", 0x011A, 1, 1, 0)
    assert stored(JPEG[:2] + segment(0xE1, b"Exif\0\0" + tags) + JPEG[2:])[1][1:3] == (200, 32)
    assert stored(PNG[:33] + chunk(b"eXIf", tags) + PNG[33:])[1][1:3] == (120, 48)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("P", "PNG"), ("P", "GIF"), ("1", "PNG"), ("1", "TIFF"), ("RGB", "BMP"), ("RGB", "WEBP")],
)
def test_other_images_are_converted(tf, mode, format):
    data = encoded(Image.fromarray(COLOUR).convert(mode), format)
    seen = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    assert np.abs(both_readers(tf, stored(data)[0]) - seen).mean() < (3 if format == "JPEG" else 1e-9)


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
        [(data, _)] = Recipe(white=WhiteLevel.given(65535)).apply([file.read_bytes()])
        shown, image = both_readers(tf, data), Image.open(file)
        if not image.has_transparency_data and image.mode[0] != "I":
            assert np.abs(shown - np.asarray(ImageOps.exif_transpose(image).convert("RGB"))).mean() < 3, file


@pytest.mark.parametrize("format", ["BMP", "GIF", "TIFF", "PPM"])
def test_no_setting_of_pillow_changes_the_result_or_is_changed(monkeypatch, format):
    whole = encoded(COLOUR, format)
    expected = stored(whole)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(stored, [whole, whole[: len(whole) // 2]] * 20))
    assert results[::2] == [expected] * 20
    assert set(results[1::2]) <= {Fault.TRUNCATED, Fault.DAMAGED}
    assert (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS) == (True, 10)


def test_any_format_gives_the_same_channels_everywhere(write_images, out, tf):
    colour = np.full((32, 64, 3), (200, 40, 90), np.uint8)
    cmyk = encoded(Image.fromarray(colour).convert("CMYK"))
    write_images(
        {"png.jpg": encoded(colour, "PNG"), "bmp.jpg": encoded(colour, "BMP"), "cmyk.jpg": cmyk}, shuffle=False
    )
    data = shardkit.open(out)
    assert [sample.format for sample in data] == ["png", "png", "jpeg"]
    stock = np.stack([tf.io.decode_image(sample.image) for sample in data])
    for images in stock, next(iter(data.batches(3)))["image"]:
        assert np.abs(images.astype(int) - colour).max() <= 3
