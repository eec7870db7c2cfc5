"""What an image is: a 64-bit hash of its bytes, which no spelling of its path changes.

A file that was converted or resized is known in two forms: as it is stored, and as its source was.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from shardkit.redaction import hidden_query
from shardkit.runtime.arrays import Array, any_has
from shardkit.schema.block import Block
from shardkit.schema.field import Field, FileField
from shardkit.schema.sidecar import Sidecar

Form = dict[str, Array]  # columns such as `image_hash`, one for each of a sample's files


def content_hashes(contents: list[bytes]) -> Array:
    return np.fromiter(map(xxh3_64_intdigest, contents), np.uint64, len(contents))


def query_hashes(block: Block) -> Array:
    """Return for each row a hash of what its URL has that its stored path lacks, or 0 if that is nothing."""
    if "query_hash" in block.numbers:  # the rows are a dataset's
        return block.numbers["query_hash"]
    if not any_has(block.paths, "?"):
        return np.zeros(len(block), np.uint64)
    queries = map(hidden_query, block.paths)
    return np.array([xxh3_64_intdigest(query.encode()) if query else 0 for query in queries], np.uint64)


def note_sources(block: Block) -> None:
    """Note what rows' files are before they are converted. A dataset's rows may know an earlier source."""
    for name, files in block.files.items():
        earlier = block.numbers.get(f"{name}_source_hash", 0)
        block.numbers[f"{name}_source_hash"] = np.where(earlier, earlier, content_hashes(files))


def add_hashes(block: Block) -> None:
    """Give rows whose files are as they will be stored, and whose paths are not yet redacted, their hashes."""
    block.numbers["query_hash"] = query_hashes(block)
    for name, files in block.files.items():
        stored = block.numbers[f"{name}_hash"] = content_hashes(files)
        source = block.numbers.get(f"{name}_source_hash", stored)
        block.numbers[f"{name}_source_hash"] = np.where(source == stored, 0, source)


def forms_of(columns: Mapping[str, Array] | Sidecar, files: Iterable[str]) -> list[Form]:
    """Return the hashes of samples as they are stored and then, if any was converted, as their sources were."""
    stored, original = {}, {}
    for name in files:
        own = stored[f"{name}_hash"] = columns[f"{name}_hash"]
        if (key := f"{name}_source_hash") in columns and columns[key].any():
            original[f"{name}_hash"] = np.where(columns[key], columns[key], own)
    return [stored, stored | original] if original else [stored]


def images_among(forms: list[Form]) -> Array:
    """Return each sample's hash of its image, and the hashes of its other forms where they differ."""
    stored, *others = (form["image_hash"] for form in forms)
    return np.concatenate([stored, *(own[own != stored] for own in others)]) if others else stored


def field_hashes(rows: Block | Sidecar, form: Form, field: Field) -> Array:
    """Of a file, such as a mask, it is the contents that count."""
    if isinstance(field, FileField):
        return form[f"{field.file}_hash"]
    return content_hashes(field.identities(rows.texts(field.name)))


def combined(first: Array, others: Iterable[Array]) -> Array:
    """Return one hash for each row, of all that it has."""
    for other in others:
        first = first * np.uint64(1_000_003) + other
    return first


def sample_hashes(rows: Block | Sidecar, form: Form, fields: Iterable[Field]) -> Array:
    """Return a hash of each row's image together with some of its fields."""
    return combined(form["image_hash"], (field_hashes(rows, form, field) for field in fields))
