"""How to tell what a file or a folder is, by its name or its first bytes."""

import re

IMAGE_EXTENSION = r"\.(?i:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgpn]m|jp2|avif|mpo)"
IMAGE_NAME = re.compile(rf"{IMAGE_EXTENSION}(?:\?\S*)?$")
SPLIT_WORD = r"train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval"
# What a split's name says of its use, as in "trainval", "train_extra", "val2017", "testA" and "my-holdout".
TRAINING_NAME = re.compile(r"(?i)(?:(?<![a-z])(?:pre|mini)?|(?-i:(?<=[a-z])(?=T)))train")
EVALUATION_NAME = re.compile(
    r"(?i)(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))(?:mini)?"
    r"(?:val(?:id(?:ation)?)?|dev(?:el(?:opment)?)?|test(?:ing)?|eval(?:uation)?|h[oe]ld[-_]?out)(?:set|s)?(?-i:(?![a-z]))"
)
GZIP_START = b"\x1f\x8b"
