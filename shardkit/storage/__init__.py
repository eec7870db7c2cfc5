"""All file access. `connect` turns a path or URL into a `Store`, and a `Root` says where a manifest's paths lead."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardkit.errors import Fault
from shardkit.runtime.arrays import any_has
from shardkit.runtime.validation import Location as Location
from shardkit.storage.address import ALIASES, ENDPOINTS, URL, Address
from shardkit.storage.base import PRIVATE as PRIVATE, Answers, Files as Files, Store as Store, one_by_one, sizes_of
from shardkit.storage.local import LocalStore as LocalStore
from shardkit.storage.remote import RemoteStore
from shardkit.storage.stamps import Contents, Status

_HOME, _WEB, _NOWHERE = "", "http://", "-"
_FEWEST_FOR_ALL = 8  # files whose refusal, with none that is good, is taken to be the whole store's

StorageOptions = Mapping[str, Any] | None


def store_at(address: Address, options: StorageOptions) -> Store:
    return LocalStore(address.path) if address.protocol == "file" else RemoteStore(address, options or {})


class Root(NamedTuple):
    """Paths lead to its store or, for a row that is a URL, to that URL's."""

    store: Files
    options: StorageOptions = None

    def __repr__(self) -> str:
        return repr(self.store)

    def route(self, name: str) -> tuple[str, str]:
        """Return the origin that serves a name, and the name there."""
        if not (found := URL.match(name)):
            return _HOME, name
        protocol = ALIASES.get(found[1].lower(), found[1].lower())
        if protocol == "http":
            # Headers and other options go only to the root's own host, whatever a manifest names.
            is_home = isinstance(self.store, RemoteStore) and name.startswith(self.store.address.origin + "/")
            return _HOME if is_home else _WEB, name
        if protocol not in ENDPOINTS or (protocol == "file" and not self.store.is_local):
            return _NOWHERE, name
        if protocol == "file":
            return _HOME, name[found.end() :]
        host, _, path = name[found.end() :].partition("/")
        return found[0] + host, path

    def store_of(self, origin: str) -> Files | None:
        if origin in (_HOME, _NOWHERE):
            return self.store if origin == _HOME else None
        store = store_at(Address.parse(origin), None if origin == _WEB else self.options)
        store.retry_seconds = self.store.retry_seconds
        return store

    def _routed[T](
        self,
        call: Callable[[Files, Sequence[str], Sequence[str]], Answers[T]],
        names: Sequence[str],
        known_good: Sequence[str],
    ) -> Answers[T]:
        groups: dict[str, dict[int, str]] = defaultdict(dict)
        for position, (origin, name) in enumerate(map(self.route, names)):
            groups[origin][position] = name
        known = sorted(map(self.route, known_good))
        for origin, group in groups.items():
            positions = list(group)
            if (store := self.store_of(origin)) is None:
                yield from ((position, Fault.MISSING) for position in positions)
                continue
            for at, outcome in call(store, list(group.values()), [name for place, name in known if place == origin]):
                yield positions[at], outcome

    def read_neighbours(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[Contents]:
        if any_has([*names, *known_good], "://"):
            answers = self._routed(_read_apart, names, known_good)
        else:
            answers = self.store.read_neighbours(names, known_good)
        return answers if known_good or len(names) < _FEWEST_FOR_ALL else self._unless_all_refused(answers, names)

    def _unless_all_refused(self, answers: Answers[Contents], names: Sequence[str]) -> Answers[Contents]:
        refused = 0
        for at, outcome in answers:
            refused += outcome is Fault.REFUSED
            yield at, outcome
        if refused == len(names):
            self.raise_refusal(names[0])

    def raise_refusal(self, name: str) -> None:
        """Raise the store's own reason for refusing a file. It is for the caller who has found no file that is good."""
        origin, name = self.route(name)
        if store := self.store_of(origin):
            store.get(name)

    def read(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[bytes]:
        return one_by_one(self.read_neighbours(names, known_good))

    def status(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[Status]:
        if not any_has([*names, *known_good], "://"):
            return self.store.status(names, known_good)
        return self._routed(Files.status, names, known_good)

    def stat(self, names: Sequence[str], known_good: Sequence[str] = ()) -> Answers[int]:
        return sizes_of(self.status(names, known_good))


def _read_apart(store: Files, names: Sequence[str], known_good: Sequence[str]) -> Answers[Contents]:
    """Files that are neighbours on one store may be far apart among the names for all stores."""
    for first, outcome in store.read_neighbours(names, known_good):
        if isinstance(outcome, Fault) or len(outcome) == 1:
            yield first, outcome
        else:
            yield from enumerate(outcome.apart(), first)


def connect(folder: Location, options: StorageOptions = None) -> Store:
    return store_at(Address.parse(folder), options)


def connect_parent(file: Location, options: StorageOptions = None) -> tuple[Store, str]:
    """Return the folder that holds a file, and the file's name in it."""
    folder, name = Address.parse(file).parent()
    return store_at(folder, options), name


def connect_images(folder: Location, options: StorageOptions = None) -> Store:
    """As `connect`, for images. A zip or tar file stands for the folder that it holds."""
    address = Address.parse(folder)
    kind = address.path.rpartition(".")[2].lower()
    is_folder = address.protocol == "file" and os.path.isdir(address.path)
    if kind in ("zip", "tar") and not address.inner and not is_folder:
        address = Address(kind, f"{kind}://", "", inner=address)
    return store_at(address, options)
