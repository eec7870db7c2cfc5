"""Whatever `write` stores, the loaders, stock TensorFlow, Pillow and OpenCV all open, and see the same picture."""

import io
import random
import struct
import warnings
import zlib

import cv2
import numpy as np
import pytest
import simplejpeg
from PIL import Image

import shardkit
from helpers import encoded, lay, pixels, rejects, write
from odd_images import chunk, odd_jpeg, odd_png
from shardkit.errors import BadImage, Fault
from shardkit.images import jpeg
from shardkit.images.common import JPEG
from shardkit.images.recipe import Recipe

SIZES = {"small": (800, (1, 40), (1, 200)), "large": (24, (500, 1400), (500, 2000))}


def seen_by_the_loader(data, channels):
    """Return each image at its own size, as a transform gets it."""
    seen = {}

    def note(sample, rng):
        seen[sample.index] = sample.image
        return sample

    list(data.batches(8, size=(8, 8), channels=channels, transform=note, workers=0))
    return seen


def seen_by_others(tf, sample, channels):
    """Return a stored image as TensorFlow, Pillow and OpenCV decode it."""
    if sample.format == "jpeg":
        simplejpeg.decode_jpeg(sample.image, strict=True)  # libjpeg has not even a warning
        assert tf.io.decode_image(sample.image).shape == (sample.height, sample.width, sample.channels)
        by_tensorflow = tf.io.decode_jpeg(sample.image, channels, dct_method="INTEGER_ACCURATE")
    else:
        by_tensorflow = tf.io.decode_image(sample.image, channels)
    if channels == 1:  # the other two make grey in ways of their own
        return [by_tensorflow.numpy()]
    with warnings.catch_warnings(action="ignore"):
        image = Image.open(io.BytesIO(sample.image))
        assert image.mode == {1: "L", 3: "RGB"}[sample.channels]
        by_pillow = np.asarray(image.convert("RGB"))
    return [by_tensorflow.numpy(), by_pillow, cv2.imdecode(np.frombuffer(sample.image, np.uint8), cv2.IMREAD_COLOR_RGB)]


def as_a_person_sees(clean):
    """Return the picture on white and on black."""
    image = Image.open(io.BytesIO(clean)).convert("RGBA")
    grounds = (Image.new("RGBA", image.size, colour) for colour in ("white", "black"))
    return [np.asarray(Image.alpha_composite(ground, image))[:, :, :3] for ground in grounds]


def differ(one, other):
    return one.shape != other.shape or np.abs(one.astype(int) - other).max() > 1


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("make", [odd_jpeg, odd_png])
def test_what_is_stored_opens_everywhere(tf, tmp_path, make, size, seed=0):
    count, heights, widths = SIZES[size]
    pick = random.Random(seed)
    made = {f"{number}.jpg": make(pick, pick.randint(*heights), pick.randint(*widths)) for number in range(count)}
    lay(tmp_path, {name: data for name, (data, _) in made.items()} | {"m.txt": "\tx\n".join([*made, ""])})
    report = write(tmp_path / "m.txt", out := tmp_path / "out", max_bad="100%")
    assert report.written + report.rejected == count
    assert [one for one in rejects(out) if made[one["path"]][1]] == [], "harmless oddities were rejected"
    data, outcomes = shardkit.open(out), set()
    for channels in 1, 3:
        loaded = seen_by_the_loader(data, channels)
        for position, sample in enumerate(data):
            ours, (original, clean) = loaded[position], made[sample.path]
            assert not any(differ(ours, theirs) for theirs in seen_by_others(tf, sample, channels)), sample.path
            if clean and channels == 3:
                assert not all(differ(ours, picture) for picture in as_a_person_sees(clean)), sample.path
            [(again, _)] = Recipe().apply([sample.image])
            assert again == sample.image, "the stored bytes pass the check as they are"
            outcomes.add(sample.image == original)
    assert False in outcomes and (True in outcomes or size == "large"), "files were repaired, and others kept"


@pytest.mark.slow
def test_a_batch_clears_only_files_that_the_single_check_passes_unchanged():
    pick = random.Random(1)
    files = [odd_jpeg(pick, pick.randint(1, 30), pick.randint(1, 60))[0] for _ in range(4000)]
    files += [files[0][:size] for size in range(40)]
    pick.shuffle(files)
    ordinary_shapes = [
        (data, shape)
        for data, shape in zip(files, jpeg.ordinary_shapes(files).tolist(), strict=True)
        if shape[0] == JPEG
    ]
    assert len(ordinary_shapes) > 100
    assert [jpeg.check(data) for data, _ in ordinary_shapes] == ordinary_shapes


def test_a_stream_that_only_a_lenient_inflater_takes_is_rejected():
    # One dynamic block, whose code for the literals and the end of the block leaves a quarter of all codes unused.
    order = 16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1
    fields = [(1, 1), (2, 2), (0, 5), (0, 5), (len(order) - 4, 4)]
    fields += [({18: 1, 1: 2, 2: 2}.get(symbol, 0), 3) for symbol in order]
    one, two, zeros = (0b01, 2), (0b11, 2), (0, 1)
    fields += [one, zeros, (138 - 11, 7), zeros, (117 - 11, 7), two, one, (0, 1), (0, 1), (0b01, 2)]
    bits = "".join(f"{value:0{width}b}"[::-1] for value, width in fields)
    stream = (
        b"\x78\x01" + int(bits[::-1], 2).to_bytes(-(-len(bits) // 8), "little") + zlib.adler32(bytes(2)).to_bytes(4)
    )
    with pytest.raises(zlib.error, match="invalid literal/lengths set"):
        zlib.decompress(stream)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0))
    data = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", stream) + chunk(b"IEND", b"")
    assert list(Recipe().apply([data])) == [Fault.DAMAGED]


def test_a_jpeg_with_endless_scans_is_rejected_unread():
    data = encoded(pixels(0), progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(BadImage), pytest.MonkeyPatch.context() as patch:
        patch.delattr(simplejpeg, "decode_jpeg")
        jpeg.check(data[:-2] + last_scan * jpeg.MAX_SCANS + jpeg.END)
