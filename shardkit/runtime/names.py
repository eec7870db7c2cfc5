"""How to tell what a file or a folder is, by its name or its first bytes."""

import re

IMAGE_EXTENSION = r"\.(?i:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgpn]m|jp2|avif|mpo)"
IMAGE_NAME = re.compile(rf"{IMAGE_EXTENSION}(?:\?\S*)?$")
SPLIT_WORD = r"train(?:ing)?|val(?:id(?:ation)?)?|dev|test(?:ing)?|eval"
GZIP_START = b"\x1f\x8b"
