"""The content hashes of a shard of format version 1, whose sidecar has none."""

from contextlib import suppress
from itertools import product

import numpy as np
from google_crc32c import value as crc32c

from shardkit.dataset.hashes import Form, content_hashes
from shardkit.dataset.index import hashes_name
from shardkit.dataset.shards import ShardReader
from shardkit.errors import BadImage
from shardkit.images import png
from shardkit.images.checking import check
from shardkit.schema.sidecar import Sidecar


def _as_made_today(data: bytes) -> bytes:
    """Version 1 repaired no PNG, and had another encoder for those that it made from other images and from masks."""
    from shardkit.images import pixels

    if data.startswith(png.SIGNATURE):
        with suppress(BadImage):
            repaired, shape = check(data)
            if shape and repaired == data:
                return png.encode(pixels.decode(data, *shape))
            return repaired
    return data


def _read(shards: ShardReader, number: int, sidecar: Sidecar) -> bytes:
    pieces = []
    for entries, records in shards.sweep(shards.entries(number, sidecar)):
        files = shards.files(entries, records).values()
        pieces.append([[content_hashes(own), content_hashes(list(map(_as_made_today, own)))] for own in files])
    return np.concatenate(pieces, axis=2).astype("<u8").tobytes()


def old_hashes(shards: ShardReader, number: int, sidecar: Sidecar) -> list[Form]:
    """Return columns of hashes for each form that the samples' files could have today, the stored one first.

    The shard is read once, and its hashes are kept in a file, so only the holder of the folder's lease may ask.
    """
    shard, names = shards.shards[number], [f"{name}_hash" for name in shards.schema.files]
    seed = shard.crc32c.to_bytes(4, "little")  # so that the file's CRC fits no other shard
    data = shards.store.get(hashes_name(shard.name)) or b""
    if data[-4:] != crc32c(seed + data[:-4]).to_bytes(4, "little"):
        data = _read(shards, number, sidecar)
        data += crc32c(seed + data).to_bytes(4, "little")
        shards.store.put(hashes_name(shard.name), data)
    by_file = np.frombuffer(data[:-4], "<u8").reshape(len(names), 2, -1)
    forms = [both[:1] if np.array_equal(*both) else both for both in by_file]
    return [dict(zip(names, columns, strict=True)) for columns in product(*forms)]
