"""What a sample is: an image, a label, and any number of named, typed columns. The label and each column is a field.

A new field type is a subclass of `values.ValueField` in a file of its own, and a line in `FIELD_TYPES`.
"""

# By name, so that a type loads only if it is used, and `--help` can list them without loading NumPy.
# A column whose type is not given gets the first of these that all of its values show.
FIELD_TYPES = {
    "text": "shardkit.schema.text:TextField",
    "class": "shardkit.schema.classes:ClassField",
    "bool": "shardkit.schema.truths:BoolField",
    "int": "shardkit.schema.numbers:IntField",
    "float": "shardkit.schema.numbers:FloatField",
    "ints": "shardkit.schema.number_lists:IntsField",
    "floats": "shardkit.schema.number_lists:FloatsField",
    "multilabel": "shardkit.schema.multilabel:MultilabelField",
    "image": "shardkit.schema.image:ImageField",
    "mask": "shardkit.schema.mask:MaskField",
    "json": "shardkit.schema.json_values:JsonField",
}
ONLY_FOR_COLUMNS = ("image",)
