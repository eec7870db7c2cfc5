"""The usual headings of columns, and keys of records."""

import re

PATH = re.compile(
    r'(?i)["# ]*(?=[a-z]{2})(?:image|img|file|picture|photo|crop|filename|fpath)?[ _-]?(?:file|img)?[ _-]?'
    r'(?:name|path|id|url)?s?"?'
)
NUMBERED_PATH = re.compile(r"(?i)(?:image|img|file|picture|photo|path)[ _-]?(?:name|path)?[ _-]?[0-9]")  # of a pair
TEXT = re.compile(r"text|words?|transcription|transcript|caption|sentence|gt|ground.?truth", re.IGNORECASE)
CLASS = re.compile(r"(?:class|category)(?:.?(?:id|name))?", re.IGNORECASE)
LABEL = re.compile(rf"labels?|target|{TEXT.pattern}|{CLASS.pattern}", re.IGNORECASE)
MASK = re.compile(r"(?i)mask|seg|label|annot|gt")  # anywhere in a heading
BOOKKEEPING = re.compile(r"(?i)unnamed: 0|index|idx|id|row|#|no\.?|width|height|split")  # never the label
SPLIT = re.compile(r"(?i)(?:data.?)?(?:splits?|set|subset|partition|usage|phase|stage|mode|fold)(?:.?name)?")
SCORE = re.compile(r"(?i)conf(?:idence)?|score")


def has_word(word: re.Pattern[str], name: str) -> bool:
    """Say whether a heading or a path has a word in it, as `gtFine` and `box_x1` have "gt" and "x"."""
    return any(word.fullmatch(one.lower()) for one in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))
