"""What a sample is: an image, and the named, typed fields that go with it.

A new field type is a subclass of `field.Field` in a file of its own, and a line in `FIELD_TYPES`.
"""

# By name, so that a type loads only if it is used, and `--help` can list them without loading NumPy.
FIELD_TYPES = {
    "text": "shardkit.schema.text:TextField",
    "class": "shardkit.schema.classes:ClassField",
    "mask": "shardkit.schema.mask:MaskField",
}
