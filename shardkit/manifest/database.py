"""The LMDB layout of scene-text benchmarks: `image-000000001`, `label-000000001` and `num-samples`."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from shardkit.errors import Fault, ManifestError
from shardkit.manifest import lines
from shardkit.manifest.rows import Listing, Rows
from shardkit.storage.lmdb import LmdbFiles

_BLOCK = 16384


def _keys(kind: str, numbers: range) -> str:
    """Return keys with a space after each."""
    keys = np.tile(np.frombuffer(f"{kind}-000000000 ".encode(), np.uint8), (len(numbers), 1))
    rest = np.arange(numbers.start, numbers.stop, dtype=np.uint32)
    for digit in range(2, 11):
        rest, last = np.divmod(rest, 10)
        keys[:, -digit] += last.astype(np.uint8)
    return keys.tobytes().decode()


def _blocks(files: LmdbFiles, numbers: range, encoding: str) -> Iterator[Rows]:
    for start in range(0, len(numbers), _BLOCK):
        own = numbers[start : start + _BLOCK]
        rows = Rows(_keys("image", own).split(), [], own)
        with files.transaction() as transaction:
            cursor, last = transaction.cursor(), b"label-%09d" % own[-1]
            # Stepping from key to key is twice as fast as looking each one up.
            found = cursor.set_key(b"label-%09d" % own[0])
            labels = list(islice(cursor.iternext(keys=False), len(own))) if found else []
            if cursor.key() != last or len(labels) < len(own):
                labels = list(map(transaction.get, _keys("label", own).encode().split()))
                rows.faults = {at: Fault.NO_LABEL for at, label in enumerate(labels) if label is None}
        if rows.faults and len(rows.faults) == len(own):
            raise ManifestError(f"{files} has no labels from label-{own[0]:09d} on, though num-samples counts them.")
        try:
            rows.labels = [label.decode(encoding) if label else "" for label in labels]
        except UnicodeError:
            for number, label in zip(own, labels, strict=True):
                rows.labels.append(lines.decode_whole(label or b"", f"{files}, label-{number:09d}", encoding))
        yield rows.storable()


def read(files: LmdbFiles, encoding: str) -> Listing:
    with files.transaction() as transaction:
        count, first = (transaction.get(b"num-samples") or b"").strip(), int(not transaction.get(b"label-000000000"))
        if not (count.isdigit() and len(count) < 10):
            raise ManifestError(
                f"{files} lacks num-samples, so it is not in the layout with image-000000001 and label-000000001."
            )
        if transaction.get(b"label-%09d" % (first + int(count))) is not None:
            raise ManifestError(
                f"{files} holds more samples than the {int(count):,} of its num-samples. Mend that key."
            )
    return Listing(
        "lmdb", "an LMDB database", _blocks(files, range(first, first + int(count)), encoding), "text", unit="entry"
    )
