"""Random access, and guarantee 12."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest

import shardkit
from helpers import write
from shardkit.errors import DatasetError


def test_random_access(written, corpus):
    data = shardkit.open(written)
    samples = [data[index] for index in range(len(data))]
    assert samples == list(data)
    assert sorted((one.row, one.path, one.label, one.image) for one in samples) == [
        (row, *corpus.rows[row], corpus.image(row)) for row in range(300)
    ]
    assert data[-1] == samples[-1] == pickle.loads(pickle.dumps(data))[299]
    with pytest.raises(IndexError):
        data[300]


@pytest.fixture
def copy(written, out):
    """A copy of a dataset, its second shard, and that shard's columns."""
    shutil.copytree(written, out)
    shards = shardkit.open(out).shards
    return shardkit.open(out), out / shards.names[1], next(shards.sidecars([1]))


READS = {
    "index": lambda data: [data[index] for index in range(len(data))],
    "scan": list,
    "loader": lambda data: list(data.batches(32, size=(8, 8))),
    "workers": lambda data: list(data.batches(32, size=(8, 8), workers=1)),
    "blocks": lambda data: list(data.batches(32, size=(8, 8), shuffle="blocks")),
}


@pytest.mark.slow
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("place", [0, 0.5, 0.9999])
def test_a_flipped_bit_names_file_and_record(copy, read, place):
    data, shard, columns = copy
    damaged = bytearray(shard.read_bytes())
    damaged[int(columns["offset"][9] + columns["length"][9] * place)] ^= 4
    shard.write_bytes(damaged)
    with pytest.raises(DatasetError, match=f"{shard.name}, record 9: the checksum"):
        READS[read](data)


@pytest.mark.parametrize("read", READS)
def test_short_missing_and_swapped_shards(copy, read):
    data, shard, columns = copy
    shard.write_bytes(shard.read_bytes()[: columns["offset"][20]])
    with pytest.raises(DatasetError, match=f"{shard.name}, record 20: the shard is cut short"):
        READS[read](data)
    shutil.copy(shard.with_name(data.shards.names[0]), shard)
    with pytest.raises(DatasetError, match=f"{shard.name}, record"):
        READS[read](data)
    shard.unlink()
    with pytest.raises(DatasetError, match=f"{shard.name}, record 0: no such file"):
        READS[read](data)


def test_a_changed_label_in_a_sidecar_is_caught(copy, out):
    data, shard, _ = copy
    sidecar = out / "__shardkit__" / f"{shard.name}.npy"
    sidecar.write_bytes(sidecar.read_bytes()[:-1] + b"?")
    with pytest.raises(DatasetError, match=r"\.npy: the checksum is wrong"):
        data[70]


def test_what_open_refuses(copy, out):
    with pytest.raises(DatasetError, match=r"no split 'val'.*train"):
        shardkit.open(out, "val")
    index = out / "shardkit.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"version": 99}))
    with pytest.raises(DatasetError, match="Upgrade"):
        shardkit.open(out)
    index.write_text("[")
    with pytest.raises(DatasetError, match="damaged"):
        shardkit.open(out)


def test_a_shard_that_is_cut_during_an_epoch(copy):
    data, shard, _ = copy
    with pytest.raises(DatasetError, match=f"{shard.name}, record 0: the shard is cut short"):
        for step, _ in enumerate(data.batches(1, size=(8, 8), workers=1)):
            if not step:
                os.truncate(shard, 0)


@pytest.mark.parametrize("store", ["original", "raw", "png"])
def test_a_sample_decodes_to_the_loaders_pixels(corpus, tmp_path, out, store):
    write(corpus.listing(tmp_path / "m.txt", corpus.rows[:12]), out, root=corpus.root, store=store)
    data = shardkit.open(out)
    loaders = data.batches(1, shuffle=False, channels=3), data.batches(1, shuffle=False, size=(8, 20), channels=1)
    for sample, full, small in zip(data, *loaders, strict=True):
        assert sample.array().shape == (sample.height, sample.width, sample.channels)
        assert sample.array().flags.writeable
        assert np.array_equal(sample.array(3), full["image"][0])
        assert np.array_equal(sample.pil().convert("RGB"), full["image"][0])
        image = pickle.loads(pickle.dumps(sample)).image
        assert np.array_equal(shardkit.preprocess(image, (8, 20), 1), small["image"][0])
