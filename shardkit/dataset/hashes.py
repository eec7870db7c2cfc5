"""What an image is: a 64-bit hash of its stored bytes, which no spelling of its path changes."""

import numpy as np
from xxhash import xxh3_64_intdigest

from shardkit.redaction import hidden_query
from shardkit.runtime.arrays import Array, any_has
from shardkit.schema.block import Block
from shardkit.schema.field import FileField, Schema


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


def add_hashes(block: Block) -> None:
    """Give rows whose files are as they will be stored, and whose paths are not yet redacted, their hashes."""
    block.numbers["query_hash"] = query_hashes(block)
    for name, files in block.files.items():
        block.numbers[f"{name}_hash"] = content_hashes(files)


def label_hashes(block: Block, schema: Schema) -> Array:
    """Where the label is a file, such as a mask, it is the file's contents that count."""
    if isinstance(schema.label, FileField):
        return block.numbers[f"{schema.label.file}_hash"]
    return content_hashes(block.encoded(schema.label.name))


def sample_hashes(block: Block, schema: Schema) -> Array:
    """Return a hash of each row's image together with its label."""
    both: Array = block.numbers["image_hash"] * np.uint64(1_000_003) + label_hashes(block, schema)
    return both
