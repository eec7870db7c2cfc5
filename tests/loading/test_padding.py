"""What fills a batch beside its images, and how much memory that may take."""

import tracemalloc
from collections import UserDict

import numpy as np
import pytest
from PIL import Image

import shardkit
from helpers import lay, pixels, write
from shardkit.errors import UsageError
from shardkit.loading import buffers, fetcher, pipeline

WIDTHS = 16, 32, 48


def unchanged(sample, rng):
    return sample


@pytest.fixture
def masks(tmp_path, out):
    def masks(values, widths=WIDTHS):
        files = {f"i/{at}.jpg": pixels(at, 16, width) for at, width in enumerate(widths)}
        files |= {f"m/{at}.png": np.resize(np.uint8(values), (16, width)) for at, width in enumerate(widths)}
        lay(tmp_path, files | {"m.txt": "".join(f"i/{at}.jpg m/{at}.png\n" for at in range(len(widths)))})
        write(tmp_path / "m.txt", out, shuffle=False, split="val")
        return shardkit.open(out)

    return masks


def through_torch_dataset(data, **options):
    samples = data.torch_dataset(**options)
    return {name: np.asarray(value) for name, value in samples.collate([samples[at] for at in range(3)]).items()}


WAYS = {
    "loader": lambda data, **options: data.batches(3, **options).peek(),
    "transform": lambda data, **options: next(iter(data.batches(3, transform=unchanged, workers=0, **options))),
    "torch_dataset": through_torch_dataset,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("values", "given", "expected"), [([0, 1, 2], None, 255), ([0, 1, 2], 7, 7), ([0, 255], 0, 0)])
def test_a_masks_padding_is_no_class(masks, way, values, given, expected):
    batch = WAYS[way](masks(values), mask_fill=given)
    for mask, width in zip(batch["mask"], WIDTHS, strict=True):
        assert np.array_equal(mask[:, :width], np.resize(values, (16, width)))
        assert (mask[:, width:] == expected).all()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("values", [[0, 1], [0, 255], [1]])
def test_masks_of_two_values_need_mask_fill_only_where_they_are_padded(masks, way, values):
    data = masks(values)
    for options in {}, {"size": (8, None)}, {"size": (8, None), "padded_width": 24}:
        with pytest.raises(UsageError, match="mask_fill="):
            WAYS[way](data, **options)
    for options in {"size": (8, 8)}, {"size": (8, None), "max_width": 8}:
        assert set(WAYS[way](data, **options)["mask"].flat) <= set(values)
    assert len(list(data.batches(1))) == len(data.batches(3, fields="image").peek()) == 3


def test_the_refusal_comes_before_training(masks):
    with pytest.raises(UsageError, match="mask_fill="):
        masks([0, 1]).batches(2)


@pytest.mark.parametrize("pad_value", [255, (1, 2, 3)])
@pytest.mark.parametrize("padded_width", [None, 40])
@pytest.mark.parametrize("transform", [None, unchanged])
def test_images_are_padded_with_pad_value_to_a_fixed_width(data, pad_value, padded_width, transform):
    options = {"size": (16, None), "channels": 3, "pad_value": pad_value, "padded_width": padded_width}
    batch = data.batches(20, shuffle=False, transform=transform, **options).peek()
    assert batch["image"].shape[2] == (padded_width or batch["width"].max())
    for index, (image, width) in enumerate(zip(batch["image"], batch["width"], strict=True)):
        assert (image[:, width:] == pad_value).all()
        assert np.array_equal(image[:, : padded_width or width], shardkit.preprocess(data[index].image, **options))
    planes = data.torch_loader(20, shuffle=False, transform=transform, **options).peek()["image"]
    assert np.array_equal(planes.permute(0, 2, 3, 1), batch["image"])


def test_a_fixed_width_gives_one_shape_and_the_order_of_a_fixed_size(data):
    padded = list(data.batches(4, size=(16, None), padded_width=300))
    assert {batch["image"].shape for batch in padded} == {(4, 16, 300, 3)}
    assert [batch["index"].tolist() for batch in padded] == [one.tolist() for one in data.batches(4, fields="index")]


def test_floats_are_padded_with_any_number(data):
    floats = lambda sample, rng: {"image": sample["image"].astype("float32")}  # noqa: E731
    batch = data.batches(2, size=(8, None), padded_width=99, pad_value=-0.5, transform=floats).peek()
    assert (batch["image"][:, :, -1] == -0.5).all()


@pytest.mark.parametrize(
    "options",
    [
        {"pad_value": -1},
        {"pad_value": 0.5},
        {"pad_value": (1, 2)},
        {"pad_value": "white"},
        {"mask_fill": 0},
        {"padded_width": 9, "size": (8, 8)},
        {"padded_width": 9, "max_width": 10},
        {"pin_memory": True},
    ],
)
def test_wrong_padding_is_refused_by_name(data, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        data.batches(2, **{"size": (8, None)} | options)


@pytest.mark.parametrize("transform", [None, unchanged])
def test_one_very_wide_image_is_named_with_max_width(write_images, out, transform):
    write_images({"a.jpg": None, "rule.png": pixels(0, 1, 20_000)}, "a.jpg\tx\n" * 63 + "rule.png\tx\n")
    data, options = shardkit.open(out), {"size": (32, None), "transform": transform}
    with pytest.raises(UsageError, match=r"'rule\.png' .* 640,000 pixels wide.*1\.3 GB.*max_width="):
        list(data.batches(64, **options))
    assert data.batches(64, max_width=500, **options).peek()["image"].shape == (64, 32, 500, 1)


def peak_megabytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("transform", [None, lambda sample, rng: {"image": sample["image"][:500]}])
def test_large_files_are_held_a_few_at_a_time(write_images, out, transform):
    noise = np.random.default_rng(0).integers(0, 256, (1000, 1000), np.uint8)
    write_images({"a.png": noise}, "a.png\tx\n" * 100, store="raw")
    loader = shardkit.open(out).batches(100, size=(8, None), transform=transform)
    assert peak_megabytes(loader.peek) < 40  # the records take 100


def test_records_are_fetched_ahead_in_bounded_pieces(data, monkeypatch):
    options = {"size": (8, 8), "shuffle": "blocks", "workers": 0, "fields": ("image", "position")}
    expected, sizes, fetch = list(data.batches(4, **options)), [], fetcher.Fetcher._fetch
    monkeypatch.setattr(fetcher, "_AHEAD_BYTES", 20_000)
    monkeypatch.setattr("shardkit.dataset.shards._TURN_BYTES", 5000)
    monkeypatch.setattr("shardkit.loading.decoder._READ_BYTES", 3000)
    monkeypatch.setattr(fetcher.Fetcher, "_fetch", lambda *call: sizes.append(call[-1]["length"].sum()) or fetch(*call))
    np.testing.assert_equal(list(data.batches(4, **options)), expected)
    assert 10_000 < max(sizes) <= 20_000


def test_a_large_buffer_is_not_lent_to_small_batches_and_spare_ones_are_few():
    pool = buffers.Buffers()
    address = lambda size: pool.allocate((size,), np.uint8).ctypes.data  # noqa: E731
    assert address(10**6) == address(10**6 - 999) != address(10**4)

    def drop_many():
        list(map(len, [pool.allocate((10**7,), np.uint8) for _ in range(20)]))
        assert tracemalloc.get_traced_memory()[0] < 35e6

    assert peak_megabytes(drop_many) > 200


def test_ready_batches_are_bounded_by_their_real_size():
    room, sizes = buffers.Room(least=2), []
    while room._has_room():
        room.correct(room.reserve()[0], 10_000_000)
        sizes.append(10_000_000)
    assert sum(sizes) == 60_000_000


def test_whatever_a_transform_adds_counts_towards_the_bound():
    array = np.zeros(10**6, np.uint8)
    for value in array, UserDict(pixels=array), Image.fromarray(array.reshape(1000, -1)):
        assert 1e6 <= pipeline._size([value]) < 1.1e6
