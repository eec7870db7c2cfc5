"""What a dataset and a mix have in common: the three loaders."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from shardkit.alphabet import Alphabet
from shardkit.errors import MissingExtra, UsageError
from shardkit.options import whole
from shardkit.reading.options import Keywords, Options
from shardkit.reading.table import Member

if TYPE_CHECKING:
    from shardkit.reading.loader import Loader
    from shardkit.reading.planner import Planner


class Feed(ABC):
    """The loaders take the same options and give the same samples and pixels. See docs/training.md."""

    weights: list[float] | None = None
    samples_per_epoch: int | None = None

    @property
    @abstractmethod
    def members(self) -> list[Member]: ...

    @property
    def alphabet(self) -> Alphabet | None:
        """What numbers the characters; None for classes."""
        return self.members[0].labelling.alphabet

    @property
    def classes(self) -> list[str] | None:
        """The class names by id, if the labels are names."""
        names = self.members[0].labelling.classes
        return None if names is None else list(names)

    def _planner(self, batch_size: int, keywords: Keywords) -> "Planner":
        from shardkit.reading.planner import Planner  # only the loaders need OpenCV

        return Planner(self.members, self.weights, self.samples_per_epoch, Options.parse(batch_size, keywords))

    def batches(self, batch_size: int, **options: Unpack[Keywords]) -> "Loader":
        """Return an iterable of batches of NumPy arrays, with `len`. Each pass is a new epoch."""
        from shardkit.reading.loader import Loader

        return Loader(self._planner(batch_size, options))

    def torch_loader(self, batch_size: int, **options: Unpack[Keywords]) -> "Loader":
        """As `batches`, with torch tensors and NCHW images. `text` is a list."""
        from shardkit.reading.loader import Loader

        torch = MissingExtra.load("torch", "torch_loader", "torch")
        convert = lambda name, value: value if name == "text" else torch.from_numpy(value)  # noqa: E731
        return Loader(self._planner(batch_size, options), convert, channels_first=True)

    def tf_dataset(self, batch_size: int, **options: Unpack[Keywords]) -> Any:
        """As `batches`, as a `tf.data.Dataset`. Its `loader` attribute holds the position."""
        MissingExtra.load("tensorflow", "tf_dataset", "tensorflow")
        from shardkit.reading.tf_adapter import as_dataset

        return as_dataset(self._planner(batch_size, options))


def _unified(members: list[Member]) -> list[Member]:
    """Give all members one alphabet, or one list of classes. The first member's ids stay."""
    labellings = [member.labelling for member in members]
    if len({(one.alphabet is None, one.classes is None, one.has_masks) for one in labellings}) > 1:
        raise UsageError("datasets in a mix need one kind of label: text, class names, class ids or masks")
    given = {one.alphabet for one in labellings if one.is_given}
    if len(given) > 1:
        raise UsageError("the datasets were opened with different alphabets; a mix needs one for all")
    changes: dict[str, Any] = {}
    if labellings[0].classes is not None:
        changes["classes"] = tuple(dict.fromkeys(name for one in labellings for name in one.classes or ()))
    elif (first := labellings[0].alphabet) is not None:
        characters = dict.fromkeys("".join(one.alphabet.characters for one in labellings if one.alphabet))
        grown = first.characters + "".join(character for character in characters if character not in first)
        changes["alphabet"] = given.pop() if given else Alphabet(grown, first.blank)
    return [replace(member, labelling=replace(member.labelling, **changes)) for member in members]


class Mix(Feed):
    def __init__(self, members: list[Member], weights: list[float], samples_per_epoch: int | None) -> None:
        self._members, self.weights, self.samples_per_epoch = _unified(members), weights, samples_per_epoch

    @property
    def members(self) -> list[Member]:
        return self._members

    def __len__(self) -> int:
        return self.samples_per_epoch or sum(len(member.shards) for member in self._members)


def mix(
    datasets: Sequence[Feed], weights: Sequence[float] | None = None, *, samples_per_epoch: int | None = None
) -> Mix:
    """Draw from several datasets by weight; by default, in proportion to their sizes.

    An epoch has as many samples as all of them together, unless `samples_per_epoch` says
    otherwise. By each epoch's end, a dataset's samples have come equally often, give or take one.
    """
    if (
        isinstance(datasets, Feed)
        or not datasets
        or not all(isinstance(one, Feed) and one.weights is None for one in datasets)
    ):
        raise UsageError("mix takes a list of datasets from shardkit.open")
    members = [dataset.members[0] for dataset in datasets]
    try:
        shares = list(map(float, [len(member.shards) for member in members] if weights is None else weights))
    except (TypeError, ValueError):
        shares = []
    if len(shares) != len(members) or not all(0 <= share < float("inf") for share in shares) or not any(shares):
        raise UsageError(f"mix needs a weight of 0 or more for each of its {len(members)} datasets; got {weights!r}")
    length = None if samples_per_epoch is None else whole("samples_per_epoch", samples_per_epoch, 1)
    return Mix(members, shares, length)
