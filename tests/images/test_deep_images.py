"""Images and masks whose samples do not have 8 bits."""

import io
import json
import random
import tarfile

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import shardkit
from helpers import cli, crashing, encoded, lay, pixels, tree, write
from odd_images import chunk
from shardkit.errors import Fault, TooManyRejects, UnclearDepth, UsageError
from shardkit.images.depth import WhiteLevel
from shardkit.images.recipe import Recipe
from shardkit.writing import gather, schedule

RAMP = np.linspace(0, 1, 4096).reshape(32, 128)
CLASSES = np.tile(np.arange(4), (4, 1))


def ramp(top, kind=np.uint16):
    return (RAMP * top).astype(kind)


def by_opencv(extension, values):
    return cv2.imencode(extension, values[:, :, ::-1] if values.ndim == 3 else values)[1].tobytes()


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def planar(values, **options):
    return tiff(np.moveaxis(values, 2, 0), photometric="rgb", planarconfig="separate", **options)


def pnm(values, maximum):
    header = f"P{5 if values.ndim == 2 else 6}\n# a comment, 7\n{values.shape[1]} {len(values)}\n{maximum}\n"
    return header.encode() + values.astype(">u2" if maximum > 255 else "u1").tobytes()


def listed(folder, files):
    """Lay out files under a list, in their order. An array becomes a TIFF."""
    files = [data if isinstance(data, bytes) else encoded(data, "TIFF") for data in files]
    names = {f"{number}.png": data for number, data in enumerate(files)}
    return lay(folder, names | {"m.txt": "\tx\n".join([*names, ""])}) / "m.txt"


def stored(out, split=None):
    samples = sorted(shardkit.open(out, split), key=lambda sample: sample.row)
    return [np.asarray(Image.open(io.BytesIO(sample.image))) for sample in samples]


def scaled(values, white):
    return np.rint(values.astype(float).clip(0, white) * 255 / white)


@pytest.mark.parametrize(
    ("values", "white"),
    [
        (ramp(255), 255),
        (ramp(1000), 1023),
        (ramp(4095), 4095),
        (ramp(65535), 65535),
        (ramp(200, np.int32), 255),
        (ramp(1.02, np.float32), 1),
        (ramp(255, np.float32), 255),
    ],
    ids=range(7),
)
def test_the_white_level_comes_from_the_values(tmp_path, out, values, white):
    report = write(listed(tmp_path, [values]), out)
    assert report.white_level == shardkit.open(out).white_level == white
    assert f"{white} is white" in str(report)
    assert np.abs(stored(out)[0] - scaled(values, white)).max() <= 0.5


@pytest.mark.parametrize("extension", [".png", ".tiff", ".ppm"])
@pytest.mark.parametrize("top", [255, 4095, 65535])
def test_deep_colour_keeps_its_levels(tmp_path, out, extension, top):
    values = np.dstack([ramp(top), ramp(top)[::-1], ramp(top // 2)])
    write(listed(tmp_path, [by_opencv(extension, values)]), out)
    np.testing.assert_array_equal(stored(out)[0], scaled(values, top))


def test_deep_colour_is_turned_upright_and_laid_on_white(tmp_path, out):
    values, tags = np.dstack([ramp(255), ramp(200), ramp(100), np.where(RAMP < 0.5, 65535, 0)]), Image.Exif()
    tags[0x0112] = 6
    data = cv2.imencode(".png", values[:, :, [2, 1, 0, 3]].astype(np.uint16))[1].tobytes()
    write(listed(tmp_path, [data[:33] + chunk(b"eXIf", tags.tobytes()[6:]) + data[33:]]), out)
    np.testing.assert_array_equal(stored(out)[0], np.rot90(np.where(values[:, :, 3:], values[:, :, :3], 255), -1))


COLOURS = np.dstack([ramp(4095), ramp(4095)[::-1], ramp(2000)])
OPAQUE = np.full_like(ramp(1), 65535)
LAYOUTS = {
    "planar": (planar(COLOURS), COLOURS),
    "planar, LZW, tiles": (planar(COLOURS, compression="lzw", predictor=True, tile=(16, 16)), COLOURS),
    "big-endian BigTIFF": (tiff(COLOURS, byteorder=">", bigtiff=True), COLOURS),
    "float colour": (tiff(COLOURS.astype(np.float32), photometric="rgb"), COLOURS),
    "float64": (tiff(ramp(4095).astype(float)), ramp(4095)),
    "int64": (tiff(ramp(4095, np.int64)), ramp(4095)),
    "0 is white": (tiff(4095 - ramp(4095), photometric="miniswhite"), ramp(4095)),
    "grey and alpha": (tiff(np.dstack([ramp(4095), OPAQUE]), photometric="minisblack", extrasamples=[2]), ramp(4095)),
    "a fourth band": (tiff(np.dstack([COLOURS, 0 * OPAQUE]), photometric="rgb", extrasamples=[0]), COLOURS),
    "12-bit alpha": (cv2.imencode(".png", np.dstack([COLOURS[:, :, ::-1], OPAQUE >> 4]))[1].tobytes(), COLOURS),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_keeps_its_levels(tmp_path, out, name):
    data, values = LAYOUTS[name]
    assert write(listed(tmp_path, [data, data[:-300]]), out).reasons == {"truncated": 1}
    np.testing.assert_array_equal(stored(out)[0], scaled(values, 4095))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_damaged_deep_file_is_stored_or_rejected(name):
    pick, data, files = random.Random(0), LAYOUTS[name][0], []
    for _ in range(100):
        damaged = bytearray(data)
        for _ in range(pick.randint(1, 3)):
            damaged[pick.randrange(pick.choice([300, len(data)]))] = pick.choice([0, 1, 2, 3, 255, pick.randrange(256)])
        files.append(bytes(damaged))
    for outcome in Recipe(white=WhiteLevel.given(4095)).apply(files):
        assert isinstance(outcome, Fault) or Image.open(io.BytesIO(outcome[0])).size == outcome[1][2:0:-1]


def test_premultiplied_alpha_is_laid_on_white(tmp_path, out):
    values, alpha = np.dstack([ramp(65535)] * 3), ramp(65535)[::-1, :, None] / 65535
    data = tiff(np.dstack([values * alpha, 65535 * alpha]).astype(np.uint16), photometric="rgb", extrasamples=[1])
    write(listed(tmp_path, [data]), out, white_level=65535)
    assert np.abs(stored(out)[0] - scaled(values * alpha + 65535 * (1 - alpha), 65535)).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_others(orientation):
    values, shallow = pixels(0, 6, 9), Image.fromarray(pixels(0, 6, 9))
    shallow.getexif()[0x0112] = orientation
    data = tiff(values.astype(np.uint16), extratags=[(0x0112, "H", 1, orientation)])
    np.testing.assert_array_equal(shardkit.preprocess(data)[:, :, 0], ImageOps.exif_transpose(shallow))


@pytest.mark.parametrize("channels", [1, 3])
def test_a_transparent_colour_is_matched_in_all_its_bits(channels):
    data = by_opencv(".png", np.array([[10, 20, 0]], np.uint16)[:, :, None].repeat(channels, 2))
    keyed = data[:33] + chunk(b"tRNS", b"\0\x14" * channels) + data[33:]
    assert shardkit.preprocess(keyed)[0, :, 0].tolist() == [10, 255, 0]


@pytest.mark.parametrize("maximum", [20, 4095])
def test_a_file_that_says_what_white_is_needs_no_level(tmp_path, out, maximum):
    values = ramp(maximum // 5)
    assert (
        write(listed(tmp_path, [pnm(values, maximum), pnm(np.dstack([values] * 3), maximum)]), out).white_level is None
    )
    assert all(np.abs(np.atleast_3d(image)[:, :, 0] - scaled(values, maximum)).max() <= 1 for image in stored(out))


@pytest.mark.parametrize("workers", [1, 2])
def test_one_scale_holds_for_a_whole_run_wherever_its_deep_images_are(tmp_path, out, workers):
    files = [encoded(pixels(number)) for number in range(300)]
    files[17], files[140], files[299] = ramp(255), ramp(256), ramp(900)
    report = write(listed(tmp_path, files), out, workers=workers)
    assert (report.written, report.white_level, report.resumed) == (300, 1023, False)
    assert [stored(out)[row].max() for row in (17, 140, 299)] == [64, 64, 224]


@pytest.mark.slow
@pytest.mark.parametrize(
    "odd",
    [ramp(255), ramp(4095), ramp(1, np.float32), ramp(5, np.float32), ramp(900, np.int32) - 400, ramp(10**6, np.int32)],
    ids=["8 bits", "12 bits", "floats", "floats up to 5", "negative", "20 bits"],
)
def test_an_unclear_scale_is_refused_with_an_option_that_works(tmp_path, out, odd):
    manifest = listed(tmp_path, [ramp(65535), odd])
    done = cli("write", manifest, out)
    assert done.returncode == 1
    assert "m.txt, line 2: '1.png'" in done.stderr and "--white-level" in done.stderr
    assert json.loads(cli("write", manifest, out, "--white-level", 4095, "--json").stdout)["white_level"] == 4095
    assert np.abs(stored(out)[1] - scaled(odd, 4095)).max() <= 0.5


def test_a_refusal_names_the_image_that_stands_out(tmp_path, out):
    with pytest.raises(UnclearDepth, match=r"line 1: '0.png'.*need a level of 4095, but .*line 3: '2.png' needs 65535"):
        write(listed(tmp_path / "hot", [ramp(4095), ramp(4000), ramp(65535)]), out)
    with pytest.raises(UnclearDepth, match=r"line 2: '1.png'.*negative"):
        write(listed(tmp_path / "signed", [ramp(4095), ramp(900, np.int16) - 400]), tmp_path / "other")


@pytest.mark.parametrize("mended", [1000, 4000])
def test_a_resumed_run_has_the_level_of_the_images_as_they_are_now(tmp_path, out, monkeypatch, mended):
    monkeypatch.setattr(schedule, "ROUND_ROWS", 5)
    monkeypatch.setattr(gather, "_TASK_SHARDS", 1)
    options = {"shard_size": 3, "shuffle": False, "workers": 1, "max_bad": 0}
    with pytest.raises(TooManyRejects):
        write(listed(tmp_path, [ramp(300)] * 18 + [ramp(2000), b""]), out, **options)
    assert list(out.glob("*.tfrecord"))
    manifest = listed(tmp_path, [ramp(300)] * 18 + [ramp(mended)] * 2)
    assert write(manifest, out, **options).resumed == (mended == 4000)
    write(manifest, tmp_path / "expected", **options)
    assert tree(out) == tree(tmp_path / "expected")


def test_another_level_changes_neither_the_datasets_nor_a_copy(tmp_path, out):
    write(listed(tmp_path / "first", [ramp(4095)]), out)
    write(listed(tmp_path / "more", [ramp(65535)]), out, append=True, white_level=65535)
    assert shardkit.open(out).white_level == 4095
    with pytest.raises(UsageError, match="needs the original images"):
        write(out, tmp_path / "copy", white_level=255)


def test_later_runs_keep_the_datasets_scale(tmp_path, out):
    write(listed(tmp_path / "train", [ramp(4095)]), out)
    write(listed(tmp_path / "val", [ramp(1000)]), out, split="val")
    write(listed(tmp_path / "more", [ramp(1000)[:, ::-1]]), out, append=True)
    assert stored(out, "val")[0].max() == stored(out)[1].max() == 62
    with pytest.raises(UnclearDepth, match="need a level of 16383, but the dataset has 4095"):
        write(listed(tmp_path / "bright", [ramp(5000)]), out, append=True)


def test_a_crash_at_every_step_ends_on_the_same_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "ROUND_ROWS", 10)
    files = [encoded(pixels(number)) for number in range(30)]
    files[3], files[27] = ramp(1000), ramp(4095)
    manifest, options = listed(tmp_path, files), {"shard_size": 5, "shuffle": False, "workers": 1}
    write(manifest, tmp_path / "expected", **options)
    for after in range(0, 200, 3):
        out = tmp_path / f"out{after}"
        has_crashed = crashing(after, lambda out=out: write(manifest, out, **options))
        write(manifest, out, **options)
        assert tree(out) == tree(tmp_path / "expected"), after
        if not has_crashed:
            break
    assert not has_crashed


def test_preprocess_asks_for_the_level_unless_the_image_settles_it():
    data = by_opencv(".png", ramp(1000))
    with pytest.raises(UsageError, match="white_level="):
        shardkit.preprocess(data)
    assert shardkit.preprocess(data, white_level=4095).max() == 62
    assert shardkit.preprocess(by_opencv(".png", ramp(65535))).max() == 255


@pytest.mark.parametrize("level", [0, -1, float("nan"), float("inf"), "4095", True])
def test_a_level_that_makes_no_sense_is_refused(corpus, out, level):
    with pytest.raises(UsageError, match="--white-level must be a number above 0"):
        write(corpus.manifest, out, white_level=level)


def test_adopted_shards_are_read_on_one_scale(tmp_path, out):
    def shard(name, top):
        with tarfile.open(tmp_path / name, "w") as archive:
            for member, data in ("a.png", by_opencv(".png", ramp(top))), ("a.txt", b"x"):
                info = tarfile.TarInfo(member)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))

    def brightest():
        return [int(batch["image"].max()) for batch in shardkit.open(tmp_path).batches(1, shuffle=False)]

    shard("1.tar", 4095), shard("2.tar", 1000)
    shardkit.index(tmp_path)
    write(tmp_path, out)
    assert brightest() == [image.max() for image in stored(out)] == [255, 62]
    shard("3.tar", 65535)
    with pytest.raises(UnclearDepth, match=r"3\.tar, record 0.*the dataset has 4095"):
        shardkit.index(tmp_path)
    shardkit.index(tmp_path, white_level=65535)
    write(tmp_path, tmp_path / "copy")
    assert brightest() == [image.max() for image in stored(tmp_path / "copy")] == [16, 4, 255]
    # The first release's index names no level, and its loaders took the high byte.
    index = json.loads((tmp_path / "shardkit.json").read_text())
    del index["runs"][0]["settings"]["white_level"]
    (tmp_path / "shardkit.json").write_text(json.dumps(index))
    assert brightest() == [16, 4, 255]


def four_bit_tiff():
    data = encoded((CLASSES[:, ::2] << 4 | CLASSES[:, 1::2]).astype(np.uint8), "TIFF")
    data = data.replace(b"\0\1\4\0\1\0\0\0\2\0", b"\0\1\4\0\1\0\0\0\4\0")  # the width
    return data.replace(b"\2\1\3\0\1\0\0\0\x08\0", b"\2\1\3\0\1\0\0\0\4\0")  # the bits


MASKS = {
    **{f"PGM up to {maximum}": pnm(CLASSES, maximum) for maximum in (3, 20, 254, 255, 300, 65535)},
    **{f"PPM up to {maximum}": pnm(np.dstack([CLASSES] * 3), maximum) for maximum in (20, 1000, 65535)},
    **{f"16-bit RGB {end}": by_opencv(end, np.dstack([CLASSES] * 3).astype(np.uint16)) for end in (".png", ".tiff")},
    "PGM as text": b"P2 4 4 20 " + b"0 1 2 3\n" * 4,
    "4-bit TIFF": four_bit_tiff(),
    "planar TIFF": planar(np.dstack([CLASSES] * 3).astype(np.uint16)),
    "int64 TIFF": tiff(CLASSES.astype(np.int64)),
    "8-bit TIFF whose 0 is white": tiff(CLASSES.astype(np.uint8), photometric="miniswhite"),
    "16-bit TIFF whose 0 is white": tiff(CLASSES.astype(np.uint16), photometric="miniswhite"),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_keeps_its_own_values(tmp_path, out, name):
    lay(tmp_path, {"a.png": pixels(0, 4, 4), "b.png": MASKS[name], "m.txt": "a.png\tb.png\n"})
    write(tmp_path / "m.txt", out)
    np.testing.assert_array_equal(next(iter(shardkit.open(out).batches(1)))["mask"][0], CLASSES)


def test_a_1_bit_tiff_whose_0_is_white_is_a_mask_only_when_told_how(tmp_path):
    is_set = CLASSES == 3
    lay(tmp_path, {"a.png": pixels(0, 4, 4), "b.tif": tiff(is_set), "m.txt": "a.png\tb.tif\n"})
    with pytest.raises(TooManyRejects, match="1-bit TIFF whose 0 is white"):
        write(tmp_path / "m.txt", tmp_path / "refused")
    for name, value, expected in ("mask_map", "0=0,1=1", is_set), ("mask_threshold", 128, ~is_set):
        write(tmp_path / "m.txt", tmp_path / name, **{name: value})
        np.testing.assert_array_equal(next(iter(shardkit.open(tmp_path / name).batches(1)))["mask"][0], expected)
