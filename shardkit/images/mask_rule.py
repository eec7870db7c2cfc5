"""`--mask-threshold` and `--mask-map`: how a mask's pixels become class indices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardkit.errors import UsageError
from shardkit.runtime.validation import whole_number

_PAIR = re.compile(
    r"[\s,;]*(?:#([0-9a-fA-F]{6})|\(?([0-9]{1,3}), ?([0-9]{1,3}), ?([0-9]{1,3})\)?|([0-9]{1,9})|\*)"
    r" ?[=:] ?([0-9]{1,9})[\s,;]*"
)
Shade = int | tuple[int, ...]


@dataclass(frozen=True)
class MaskRule:
    threshold: int | None = None
    pairs: tuple[tuple[Shade, int], ...] = ()  # a value or an RGB colour, and its class
    rest: int | None = None  # the class of anything else

    @property
    def names_colours(self) -> bool:
        return any(isinstance(key, tuple) for key, _ in self.pairs)

    @classmethod
    def parse(cls, threshold: int | None, mapping: str | Mapping[Any, int] | None) -> "MaskRule":
        if mapping is None:
            return cls(None if threshold is None else whole_number("--mask-threshold", threshold, 1))
        if threshold is not None:
            raise UsageError("give --mask-threshold or --mask-map, not both")
        text = ",".join(f"{key}={value}" for key, value in mapping.items()) if isinstance(mapping, Mapping) else mapping
        found: dict[Shade | None, int] = {}
        for pair in _PAIR.finditer(text := str(text)):
            colour = tuple(bytes.fromhex(pair[1]) if pair[1] else map(int, filter(None, pair.group(2, 3, 4))))
            key, value = colour or (int(pair[5]) if pair[5] else None), int(pair[6])
            if found.setdefault(key, value) != value or max((value, *colour)) > 255:
                raise UsageError(
                    f"--mask-map gives each value or colour one class from 0 to 255; got {pair[0].strip(' ,;')!r}"
                )
        if not found or _PAIR.sub("", text):
            raise UsageError(
                f"--mask-map takes pairs, as in 0=0,255=1 or '#000000=0,#800000=1,*=255'; got {text[:100]!r}"
            )
        return cls(None, tuple((key, value) for key, value in found.items() if key is not None), found.get(None))
