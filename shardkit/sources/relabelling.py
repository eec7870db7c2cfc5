"""Let a dataset that is a run's source take new labels from a list."""

from dataclasses import replace

from shardkit.errors import UsageError
from shardkit.runtime.display import remark
from shardkit.schema.field import FileField
from shardkit.sources.fixes import Fixes
from shardkit.sources.manifest import Manifest
from shardkit.sources.options import Parsing
from shardkit.sources.reading import ManifestReader
from shardkit.sources.sniffing import LabelOptions
from shardkit.storage import Location


def relabel(manifests: list[Manifest], location: Location, options: LabelOptions, quiet: bool) -> None:
    """The options for parsing that the dataset was given are the list's."""
    manifest, dataset = manifests[0], manifests[0].dataset
    if len(manifests) > 1 or not dataset or isinstance(dataset.index.schema.label, FileField):
        raise UsageError("--relabel mends the text or class labels of one shardkit dataset, given as the source")
    parsing = manifest.parsing
    manifest.parsing = Parsing(labels=parsing.labels if parsing.labels == "class-names" else None)
    labels = parsing.labels or (None if parsing.lexicon else dataset.index.schema.label.type_name)
    fixes = Manifest(location, replace(parsing, labels=labels), manifest.storage_options)
    reader, root = ManifestReader(fixes, options), None if parsing.root is None else str(fixes.root)
    dataset.fixes = Fixes(fixes.name, iter(reader), root, parsing.drop_prefix)
    remark(f"{fixes.name}: " + "\n  ".join(reader.remarks), quiet)
