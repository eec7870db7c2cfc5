import io

import numpy as np
import pytest
from PIL import Image

import shardkit
from helpers import cli, encoded, lay, pixels, rejects, write
from shardkit.errors import ManifestError, TooManyRejects, TransformError, UsageError

CLASSES = np.kron(np.array([[0, 1, 2, 0], [2, 2, 0, 1]], np.uint8), np.ones((16, 16), np.uint8))
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 255]], np.uint8)
BINARY = (CLASSES > 0).astype(np.uint8)


def with_palette(indices, colours=COLOURS, **options):
    image = Image.fromarray(indices)
    image.putpalette(np.asarray(colours, np.uint8).tobytes())
    return encoded(image, options.pop("format", "PNG"), **options)


def pairs(folder, *masks):
    files = {f"i/{at}.jpg": None for at in range(len(masks))} | {f"m/{at}.png": mask for at, mask in enumerate(masks)}
    return lay(folder, files | {"m.txt": "".join(f"i/{at}.jpg m/{at}.png\n" for at in range(len(masks)))}) / "m.txt"


@pytest.mark.parametrize(
    ("mask", "options", "expected"),
    [
        (CLASSES, {}, CLASSES),
        (BINARY * 255, {}, BINARY * 255),
        (with_palette(CLASSES), {}, CLASSES),
        (with_palette(CLASSES, bits=8, transparency=0), {}, CLASSES),
        (with_palette(CLASSES, format="GIF", optimize=False), {}, CLASSES),
        (encoded(Image.fromarray(BINARY > 0), "PNG"), {}, BINARY),
        (encoded(CLASSES.astype(np.uint16), "PNG"), {}, CLASSES),
        (encoded(CLASSES.astype(np.int32), "TIFF"), {}, CLASSES),
        (np.dstack([CLASSES] * 3), {}, CLASSES),
        (BINARY * 255, {"mask_threshold": 128}, BINARY),
        (encoded(BINARY * 255), {"mask_threshold": 128}, BINARY),
        (COLOURS[CLASSES], {"mask_threshold": 128}, BINARY),
        (with_palette(BINARY, [0, 0, 0, 255, 255, 255]), {"mask_threshold": 128}, BINARY),
        (np.dstack([0 * BINARY] * 3 + [255 * BINARY]), {"mask_threshold": 128}, BINARY),
        (BINARY * 255, {"mask_map": "0=0, 255=1"}, BINARY),
        (with_palette(BINARY, [0, 0, 0, 255, 255, 255]), {"mask_map": "0=0,255=1"}, BINARY),
        (with_palette(BINARY, [0, 0, 0, 255, 255, 255]), {"mask_map": "255=1,*=0"}, BINARY),
        (with_palette(CLASSES), {"mask_map": "0=0,*=1"}, BINARY),
        (with_palette(CLASSES), {"mask_map": "#000000=0,#800000=1,#0080ff=2"}, CLASSES),
        (COLOURS[CLASSES], {"mask_map": "0=0,128,0,0=1,0,128,255=2"}, CLASSES),
        (encoded(COLOURS[CLASSES], subsampling=0), {"mask_map": {(128, 0, 0): 1, (0, 128, 255): 2, "*": 0}}, CLASSES),
        (encoded(CLASSES.astype(np.uint16) * 1000, "PNG"), {"mask_map": "0=0,1000=1,2000=2"}, CLASSES),
    ],
    ids=range(22),
)
def test_masks_become_class_indices(tmp_path, out, tf, mask, options, expected):
    report = write(pairs(tmp_path, mask), out, **options)
    assert report.mask_values == np.unique(expected).tolist()
    [batch] = shardkit.open(out).batches(1)
    assert np.array_equal(batch["mask"][0], expected)
    [record] = tf.data.TFRecordDataset(str(out / "train-00000.tfrecord"))
    features = tf.train.Example.FromString(record.numpy()).features.feature
    assert np.array_equal(
        tf.io.decode_png(features["image/segmentation/class/encoded"].bytes_list.value[0])[..., 0], expected
    )


@pytest.mark.parametrize("mask", [encoded(BINARY * 255), COLOURS[CLASSES], encoded(BINARY * 255, "WEBP")], ids=range(3))
def test_lossy_and_colour_masks_need_a_rule(tmp_path, out, mask):
    with pytest.raises(TooManyRejects, match="--mask-threshold or --mask-map"):
        write(pairs(tmp_path, mask), out)


def test_bad_masks_are_rejects(tmp_path, out):
    manifest = pairs(tmp_path, CLASSES, CLASSES[1:], encoded(CLASSES, "PNG")[:-20], CLASSES + 1, CLASSES)
    (tmp_path / "m/4.png").unlink()
    done = cli("write", manifest, out, "--max-bad", 4, "--mask-map", "0=0,1=7,2=255")
    assert "The masks have the values 0, 7, 255." in done.stdout
    assert [one["reason"] for one in rejects(out)] == ["mask_size", "mask_unreadable", "mask_value", "mask_missing"]
    assert shardkit.check(manifest, quiet=True).missing == 1


def test_a_mask_fits_the_upright_image(tmp_path, out):
    exif = Image.Exif()
    exif[0x0112] = 6
    manifest = pairs(tmp_path, CLASSES, CLASSES.T.copy())
    lay(tmp_path, dict.fromkeys(["i/0.jpg", "i/1.jpg"], encoded(pixels(0, 64, 32), exif=exif)))
    write(manifest, out)
    assert [(one["line"], one["reason"]) for one in rejects(out)] == [(2, "mask_size")]


@pytest.mark.parametrize("format", ["tfrecord", "webdataset"])
def test_masks_are_never_resampled_smoothly(tmp_path, out, format, tf):
    manifest = pairs(tmp_path, *[CLASSES * 100] * 3)
    expected = np.asarray(Image.fromarray(CLASSES * 100).resize((24, 12), Image.NEAREST))
    write(manifest, out, format=format)
    write(out, tmp_path / "small", resize="12x24")
    data, options = shardkit.open(out), {"size": (12, 24), "fields": "mask"}
    loaders = [data.batches(3, workers=1, **options), data.torch_loader(3, **options), data.tf_dataset(3, **options)]
    for loader in *loaders, shardkit.open(tmp_path / "small").batches(3, fields="mask"):
        assert np.array_equal(next(iter(loader))[2], expected)
    assert np.array_equal(Image.open(io.BytesIO(data[0].mask)), CLASSES * 100)
    assert np.array_equal(data[0].mask_array(), CLASSES * 100)


def test_masks_go_through_the_transform(tmp_path, out):
    def crop(sample, rng):
        sample.mask[0, -1] = 9
        return {"image": sample.image[:20, ::-1], "mask": sample.mask[:20, ::-1]}

    write(pairs(tmp_path, with_palette(CLASSES)), out)
    [batch] = shardkit.open(out).batches(1, transform=crop)
    assert batch["mask"][0, 0, 0] == 9
    assert np.array_equal(batch["mask"][0, 1:], CLASSES[1:20, ::-1])
    with pytest.raises(TransformError, match="its image's size"):
        list(shardkit.open(out).batches(1, workers=0, transform=lambda sample, _: sample | {"image": sample.image[1:]}))


def test_folders_of_images_and_masks(tmp_path, out):
    write(lay(tmp_path / "voc", {"JPEGImages/a.b.jpg": None, "SegmentationClass/a.b.png": CLASSES}), out)
    assert shardkit.open(out)[0].label == "SegmentationClass/a.b.png"


def test_text_that_looks_like_a_mask(tmp_path, out):
    lay(tmp_path, {"a.jpg": None, "m.txt": "a.jpg\tlogo.png\n"})
    with pytest.raises(ManifestError, match=r"look like masks.*--labels text"):
        write(tmp_path / "m.txt", out)


@pytest.mark.parametrize("text", ["", "red=1", "0=256", "0=1,0=2", "300,0,0=1"])
def test_a_wrong_map(corpus, out, text):
    with pytest.raises(UsageError, match="--mask-map"):
        write(corpus.manifest, out, mask_map=text)


def test_an_append_does_not_forget_the_rule(tmp_path, out):
    write(pairs(tmp_path, BINARY * 255), out, mask_threshold=128)
    manifest = pairs(tmp_path, BINARY * 255, BINARY * 255)
    manifest.write_text(manifest.read_text().replace(" m/", " ./m/"))
    with pytest.raises(UsageError, match="Give it again"):
        write(manifest, out, append=True)
    assert write(manifest, out, append=True, mask_threshold=128).skipped == 1


def test_a_palette_mask_fits_its_rotated_photo_in_every_reader(write_images, out, tf):
    indices, exif = np.arange(32 * 64, dtype=np.uint8).reshape(32, 64) % 3, Image.Exif()
    mask, exif[0x0112] = Image.fromarray(indices), 8
    mask.putpalette([0, 0, 0, 128, 0, 0, 192, 128, 128])
    report = write_images(
        {"a.jpg": encoded(pixels(0, 64, 32), exif=exif), "a.png": encoded(mask, "PNG")}, "a.jpg a.png\n\n"
    )
    [sample] = shardkit.open(out)
    assert (report.rows, tf.io.decode_jpeg(sample.image).shape[:2]) == (1, (32, 64))
    assert np.array_equal(tf.io.decode_png(sample.mask)[..., 0], indices)
    assert np.array_equal(Image.open(io.BytesIO(sample.mask)), next(iter(shardkit.open(out).batches(1)))["mask"][0])
