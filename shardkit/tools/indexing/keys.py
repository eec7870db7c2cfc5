"""Which fields of a foreign sample hold its image, its label and its path."""

import re
from dataclasses import dataclass

from shardkit.errors import DatasetError
from shardkit.formats.foreign import ForeignRecord, Value
from shardkit.runtime.display import excerpt
from shardkit.runtime.names import IMAGE_EXTENSION
from shardkit.schema.field import Field
from shardkit.sources.sniffing import field_type_of

_IMAGE = re.compile(rf"(?i)image/encoded|images?|img|(?:image|img)_(?:raw|bytes|data)|encoded|{IMAGE_EXTENSION[2:]}")
_TEXT = re.compile(r"(?i)image/text|text/string|text|(?:gt\.)?txt|transcription|caption")
_CLASS = re.compile(r"(?i)image/class/label|cls|class")
_EITHER = re.compile(r"(?i)labels?")
_MASK = re.compile(r"(?i)image/segmentation/class/encoded|mask|(?:mask|seg)\.png")
_PATH = re.compile(r"(?i)image/filename|file_?name|(?:image_?)?paths?|key")
ANY_IMAGE = "any image"


@dataclass(frozen=True)
class SampleKeys:
    image: str | None = None
    label: str | None = None
    path: str | None = None
    labels: str | None = None  # a field type, or "none"

    def settled(self, record: ForeignRecord, shard: str) -> "SampleKeys":
        """Fill in from a shard's first sample what the user has not given."""
        listed = ", ".join(excerpt(name, 60) for name in sorted(record.fields)[:30]) or "none"

        def one(given: str | None, what: str, *patterns: re.Pattern[str]) -> str:
            usual = [name for name in record.fields if any(pattern.fullmatch(name) for pattern in patterns)]
            if given in record.fields or (given is None and len(usual) == 1):
                return given or usual[0]
            problem = f"it has no key {given!r}" if given else f"cannot tell which key holds the {what}"
            raise DatasetError(
                f"{shard}: {problem}. Its keys are: {listed}. Give --{what}-key"
                + {"image": ", or --shards to leave this file out.", "label": ", or --labels none.", "path": "."}[what]
            )

        image = one(None if self.image == ANY_IMAGE else self.image, "image", _IMAGE)
        label = None if self.labels == "none" else one(self.label, "label", _TEXT, _CLASS, _EITHER, _MASK)
        path = one(self.path, "path") if self.path else next(filter(_PATH.fullmatch, record.fields), None)
        values = record.fields[label] if label else [0]
        if len(values) != 1:
            raise DatasetError(
                f"{shard}: {label!r} holds {len(values) or 'no'} texts or whole numbers. "
                f"Its keys are: {listed}. Give --label-key."
            )
        is_class = isinstance(values[0], int) or _CLASS.fullmatch(label or "")
        labels = self.labels or ("class" if is_class else "mask" if _MASK.fullmatch(label or "") else "text")
        # In a tar, one sample may have a .jpg and the next a .png.
        return SampleKeys(ANY_IMAGE if record.key and self.image in (None, ANY_IMAGE) else image, label, path, labels)

    def value(self, record: ForeignRecord, key: str | None) -> Value | None:
        names = list(filter(_IMAGE.fullmatch, record.fields)) if key == ANY_IMAGE else [key or ""]
        values = [value for name in names for value in record.fields.get(name, ())]
        return values[0] if len(values) == 1 else None

    @property
    def field(self) -> Field:
        return field_type_of(self.labels or "none")()

    def is_unlabelled(self, label: bytes) -> bool:
        """Test sets often give every sample the class -1."""
        return self.labels == "class" and bool(re.fullmatch(rb"-[0-9]+\s*", label))
