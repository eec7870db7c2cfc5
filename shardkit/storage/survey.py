"""The sizes or stamps of many files, by listing their folders where that takes fewer requests than asking for each."""

import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import compress

import numpy as np

from shardkit.errors import Fault
from shardkit.runtime.arrays import Array, any_has, hashes, pick
from shardkit.storage import Root
from shardkit.storage.stamps import NO_STAMP, Status

_FEWEST_TO_LIST = 8
_ROWS_A_PAGE = 50  # a page of 1,000 names takes about as long as this many single look-ups
_MAX_FOLDERS = 200_000
_FOLDERS_AT_ONCE = 64
_KNOWN_GOOD = 16
_UNKNOWN = -1000


def normalised(names: list[str]) -> list[str]:
    """Spell relative paths in one way, so that ./a.jpg is a.jpg."""
    if not any_has(names, "./") and not any_has(names, "//"):
        return names
    return [name if "://" in name else posixpath.normpath(name) for name in names]


def _folder(name: str) -> str:
    return name[: name.rfind("/") + 1]


class _Survey:
    """Finds one `field` of each distinct name's `Status`, holding 17 bytes a name. Names are known by 64-bit hashes.

    `batches` yields all the names, and is called more than once.
    """

    field: str

    def __init__(self, root: Root, batches: Callable[[], Iterable[list[str]]], count: int) -> None:
        self._root, self._batches = root, batches
        self._folders: Counter[str] = Counter()
        self._spread: list[str] = []
        every, at = np.empty(count, np.int64), 0
        for names in map(normalised, batches()):
            every[at : at + len(names)] = hashes(names)
            step = count // _KNOWN_GOOD + 1
            self._spread += names[-at % step :: step]
            at += len(names)
            if len(self._folders) < _MAX_FOLDERS and (not root.store.is_local or any_has(names, "://")):
                self._folders.update(map(_folder, names))
        every = every[:at]
        every.sort()
        self._hashes = every[np.r_[True, every[1:] != every[:-1]][:at]]
        del every
        self._values = np.full(len(self._hashes), _UNKNOWN)
        self._seen = np.zeros(len(self._hashes), bool)
        self.known_good: list[str] = []

    def _note(self, folder: str, files: list[tuple[str, Status]]) -> None:
        own = hashes([folder + name for name, _ in files])
        at = self._hashes.searchsorted(own).clip(max=len(self._hashes) - 1)
        wanted = self._hashes[at] == own
        self._values[at[wanted]] = np.array([getattr(status, self.field) for _, status in files], np.int64)[wanted]

    def _list(self) -> set[str]:
        """List the folders that pay. Return those that were listed to their end."""
        complete: set[str] = set()
        by_origin: dict[str, list[tuple[str, str, str, int]]] = {}
        for folder, rows in self._folders.items():
            origin, name = self._root.route(folder)
            if rows >= _FEWEST_TO_LIST and not {"..", "."} & set(name.split("/")) and "//" not in name:
                pages_allowed = max(1, rows // _ROWS_A_PAGE)
                by_origin.setdefault(origin, []).append((folder, name.rstrip("/") or name, "", pages_allowed))
        for origin, todo in by_origin.items():
            store = self._root.store_of(origin)
            while store and todo:
                batch, todo = todo[:_FOLDERS_AT_ONCE], todo[_FOLDERS_AT_ONCE:]
                pages = store.pages([(name, token) for _, name, token, _ in batch])
                if not any(pages):
                    break  # this store cannot list, or forbids it
                for (folder, name, _, allowed), page in zip(batch, pages, strict=True):
                    if page is None:
                        continue
                    self._note(folder, page[0])
                    if page[1] is None:
                        complete.add(folder)
                    elif allowed > 1:
                        todo.append((folder, name, page[1], allowed - 1))
        return complete

    def _ask(self, names: list[str]) -> list[int]:
        values = [0] * len(names)
        for at, status in self._root.status(names, self.known_good):
            values[at] = -status if isinstance(status, Fault) else getattr(status, self.field)
        return values

    def results(self) -> Iterator[tuple[Array, Array]]:
        """For each batch, yield the values, where a fault is its negative, and which names came before."""
        tried = np.array(self._ask(self._spread))
        if len(tried) and (tried == -Fault.REFUSED).all():
            self._root.raise_refusal(self._spread[0])
        self.known_good = sorted(compress(self._spread, tried >= 0))
        complete = self._list()
        for names in map(normalised, self._batches()):
            at = self._hashes.searchsorted(hashes(names))
            is_repeat = np.ones(len(names), bool)
            is_repeat[np.unique(at, return_index=True)[1]] = False
            is_repeat |= self._seen[at]
            self._seen[at] = True
            open_rows = np.flatnonzero(~is_repeat & (self._values[at] == _UNKNOWN))
            if complete:
                is_absent = np.array([_folder(names[row]) in complete for row in open_rows], bool)
                self._values[at[open_rows[is_absent]]] = -Fault.MISSING
                open_rows = open_rows[~is_absent]
            self._values[at[open_rows]] = self._ask(pick(names, open_rows.tolist()))
            values = self._values[at]
            if not self.known_good:
                self.known_good = pick(names, np.flatnonzero(values >= 0)[:1].tolist())
            yield values, is_repeat


class SizeSurvey(_Survey):
    field = "size"


class _StampSurvey(_Survey):
    field = "stamp"


def current_stamps(root: Root, batches: Callable[[], Iterable[list[str]]], count: int) -> Iterator[Array]:
    """For each batch, yield the stamps that a read would give now. A file that cannot be read has `NO_STAMP`."""
    for stamps, _ in _StampSurvey(root, batches, count).results():
        yield np.maximum(stamps, NO_STAMP)
