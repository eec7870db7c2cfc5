"""What the names of classes must be, in a label and in a column."""

import re
import unicodedata

from shardkit.errors import ManifestError
from shardkit.runtime.display import excerpt
from shardkit.schema.field import LabelStats


def refuse_two_spellings(stats: list[LabelStats], stored: list[str], advice: str) -> None:
    """Refuse a new class that differs from another only as `Red_Fox` does from `red fox`."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold())

    known = {plain(name): name for name in stored}
    for one in stats:
        for name in sorted(one.values.difference(stored)):
            other = known.setdefault(plain(name), name)
            are_letters = len(name) == 1 and other in one.values  # as in a set of handwritten characters
            if other != name and one.is_typed and not one.are_names and not are_letters:
                owner = "the dataset has" if other in stored else "there is also"
                raise ManifestError(
                    f"{one.manifest} has the class {excerpt(name)}, and {owner} {excerpt(other)}. Spell them alike "
                    f"or, if they are two classes, {advice}."
                )
