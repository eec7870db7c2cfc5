"""How to tell what a file or a folder is, by its name or its first bytes."""

import re

IMAGE_EXTENSION = r"\.(?i:jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|p[bgpn]m|jp2|avif|mpo)"
IMAGE_NAME = re.compile(rf"{IMAGE_EXTENSION}(?:\?\S*)?$")
# A URL may go on after the extension, as in /get?file=1.png&w=200 or /1.png;v=2, but not with a list's next cell.
IMAGE_PATH = re.compile(rf"{IMAGE_NAME.pattern}|^\w+://\S*{IMAGE_EXTENSION}\b(?!,)(?:[^\s;|]|;[\w.-]+=)*+$")
GZIP_START = b"\x1f\x8b"

TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y", "t"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n", "f"), False),
}

# The words that name a split, and whether it is for training. docs/writing.md publishes them.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "pretrain", "minitrain"), True),
    **dict.fromkeys(("val", "valid", "validation", "minival", "dev", "devel", "development"), False),
    **dict.fromkeys(("test", "testing", "minitest", "eval", "evaluation", "holdout", "heldout"), False),
}
# A word ends at anything but a letter, or where a capital follows a small letter, as in "val2017" and "testA".
_WORD = re.compile(r"(?i:h[oe]ld[-_ ]out)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SPLIT_WORD = re.compile(rf"({'|'.join(SPLIT_WORDS)})(?:set|data|list|images?|imgs?|labels?|gt)?")


def split_words(name: str) -> list[str]:
    """Return the split words in the name of a file, a folder or a split."""
    found = (_SPLIT_WORD.fullmatch(re.sub("[-_ ]", "", word.lower())) for word in _WORD.findall(name))
    return list(dict.fromkeys("train" if word[1] == "training" else word[1] for word in found if word))


def split_named(name: str) -> str | None:
    """Return the split that a name stands for, such as "val" for "annotation_val.txt", if it stands for one."""
    return "_".join(split_words(name)) or None


def is_training_name(name: str) -> bool:
    return any(SPLIT_WORDS[word] for word in split_words(name))
