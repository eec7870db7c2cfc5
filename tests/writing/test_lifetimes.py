"""Whatever is done to a dataset, in whatever order, it holds what a plain model says that it should."""

import json
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import combinations, count
from pathlib import Path

import google_crc32c
import numpy as np
import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import shardkit
from helpers import crashing, encoded, pixels, tree, web_site, write
from shardkit.errors import OutputError
from shardkit.runtime.arrays import scramble
from shardkit.writing import gather, schedule

FILES = 14
PICTURES = [encoded(pixels(seed, 8, 8)) for seed in range(11)]  # fewer than the files, so some are copies
SHARES = {"val": 0.3, "test": 0.2}


def side_of(file, holdout):
    """The draw of format version 1, which goes by the path alone."""
    key, left = np.array([google_crc32c.value(f"{file}.jpg".encode())], np.uint64), 1.0
    for name in holdout:
        if scramble(key, "holdout", name)[0] / 2.0**64 < SHARES[name] / left:
            return name
        left -= SHARES[name]
    return "train"


@dataclass(frozen=True)
class Sample:
    place: str  # the real folder or the site that it was read from
    file: int
    picture: int
    label: str


@dataclass
class Model:
    samples: dict = field(default_factory=dict)  # by split
    forms: dict = field(default_factory=dict)  # each split's format and shard size
    holdout: tuple = ()  # that an append to train inherits

    def add(self, rows, split, holdout, form):
        """Held-out splits come first, and no image goes to a second side. The split "extra" is the user's own."""
        for side in *holdout, split:
            others = [own for name, own in self.samples.items() if "extra" not in (name, side) and name != side]
            taken = {sample.picture for own in others for sample in own}
            drawn = [row for row in rows if (side_of(row.file, holdout) if holdout else split) == side]
            if kept := [row for row in drawn if row.picture not in taken]:
                self.samples[side] = self.samples.get(side, []) + kept
                self.forms.setdefault(side, form)

    def overwrite(self, rows, split, holdout, form):
        for name in split, *holdout:
            self.samples.pop(name, None)
            self.forms.pop(name, None)
        self.add(rows, split, holdout, form)
        if split == "train":
            self.holdout = holdout

    @property
    def stored(self):
        return [sample for own in self.samples.values() for sample in own]

    def has_other_label(self, rows):
        labels = {(one.place, one.file): set() for one in self.stored}
        for one in self.stored:
            labels[one.place, one.file].add(one.label)
        return any(row.label not in labels.get((row.place, row.file), [row.label]) for row in rows)

    def append(self, rows):
        addresses = {(one.place, one.file) for one in self.stored}
        contents = {(one.picture, one.label) for one in self.stored}
        new = [
            row for row in rows if (row.place, row.file) not in addresses and (row.picture, row.label) not in contents
        ]
        self.add(new, "train", self.holdout, self.forms["train"])

    def relabel(self, target, label):
        for name, own in self.samples.items():
            self.samples[name] = [replace(one, label=label) if (one.place, one.file) == target else one for one in own]


files = st.lists(st.integers(0, FILES - 1), min_size=5, unique=True)
ways = st.sampled_from(["root", "link", "absolute", "through the link", "url"])
holdouts = st.sampled_from([("val",), (), ("val", "test")])
forms = st.tuples(st.sampled_from(["tfrecord", "webdataset"]), st.sampled_from([2, 3, 50]))
changes = st.lists(st.tuples(st.integers(0, FILES - 1), st.integers(0, len(PICTURES) - 1)), max_size=4)
# After how many changes to the folder a run is killed, and which images then change before it is repeated.
kills = st.none() | st.tuples(st.integers(2, 45), changes)


class Lifetime(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.model, self.numbers = ExitStack(), Model(), count()
        self.top = Path(self.stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        self.root, self.link, self.out = self.top / "images", self.top / "link", self.top / "out"
        self.root.mkdir()
        self.link.symlink_to(self.root)
        self.pictures, self.labels = {}, {file: f"w{file % 12}" for file in range(FILES)}
        self.change([(file, file % len(PICTURES)) for file in range(FILES)])
        self.url, _ = self.stack.enter_context(web_site(self.served))

    def teardown(self):
        self.stack.close()

    def served(self, path):
        return (self.root / path[1:].partition("?")[0]).read_bytes()

    def listing(self, files, way):
        """Write a manifest that spells its paths in some way, and return the arguments for it."""
        spelling = {
            "absolute": f"{self.root}/{{}}.jpg",
            "through the link": f"{self.link}/{{}}.jpg",
            "url": f"{self.url}/{{}}.jpg?token=hunter{next(self.numbers)}",
        }.get(way, "./{}.jpg")
        (self.top / "m.txt").write_text("".join(f"{spelling.format(file)}\t{self.labels[file]}\n" for file in files))
        root = {"link": self.link, "through the link": self.link, "url": self.url}.get(way, self.root)
        return {"manifests": self.top / "m.txt", "root": root}

    def rows(self, files, way):
        place = self.url if way == "url" else str(self.root)
        return [Sample(place, file, self.pictures[file], self.labels[file]) for file in files]

    def run(self, kill, in_model, **arguments):
        def attempt():
            report = write(out=self.out, workers=1, **arguments)
            assert report.rows == report.written + report.filtered

        if kill:
            index = self.out / "shardkit.json"
            before = index.exists() and index.stat().st_ino
            crashing(kill[0], attempt)
            if before != (index.exists() and index.stat().st_ino):  # it got as far as its commit
                in_model()
            self.change(kill[1])
        attempt()
        in_model()

    @initialize(files=files, way=ways, holdout=holdouts, form=forms, kill=kills)
    def first_write(self, files, way, holdout, form, kill):
        self.overwrite(files, way, "train", holdout, form, kill)

    @rule(files=files, way=ways, split=st.sampled_from(["train", "extra"]), holdout=holdouts, form=forms, kill=kills)
    def overwrite(self, files, way, split, holdout, form, kill):
        holdout = holdout if split == "train" else ()
        self.run(
            kill,
            lambda: self.model.overwrite(self.rows(files, way), split, holdout, form),
            **self.listing(files, way),
            split=split,
            holdout={name: SHARES[name] for name in holdout},
            format=form[0],
            shard_size=form[1],
            overwrite=True,
        )

    @precondition(lambda self: "train" in self.model.samples)
    @rule(files=files, way=ways, kill=kills)
    def append(self, files, way, kill):
        # The one list is used for every split, so after "extra" it must be told where it goes.
        arguments = self.listing(files, way) | {"split": "train" if "extra" in self.model.samples else None}
        if self.model.has_other_label(self.rows(files, way)):
            with pytest.raises(OutputError, match="is stored as"):
                write(out=self.out, append=True, **arguments)
        else:
            self.run(kill, lambda: self.model.append(self.rows(files, way)), **arguments, append=True)

    @rule(data=st.data(), label=st.sampled_from(["w0", "mended"]), by_link=st.booleans(), kill=kills)
    def relabel(self, data, label, by_link, kill):
        one = data.draw(st.sampled_from(self.model.stored))
        (self.top / "fixes.txt").write_text(f"{one.place}/{one.file}.jpg\t{label}\n")
        self.labels[one.file], alias = label, self.top / f"alias{next(self.numbers)}"
        alias.symlink_to(self.out)
        self.run(
            kill,
            lambda: self.model.relabel((one.place, one.file), label),
            manifests=alias if by_link else self.out,
            relabel=self.top / "fixes.txt",
            overwrite=True,
        )

    @rule(format=st.sampled_from([None, "tfrecord", "webdataset"]), kill=kills)
    def copy(self, format, kill):
        source, self.out = self.out, self.top / f"copy{next(self.numbers)}"
        self.run(kill, lambda: None, manifests=source, format=format)
        self.model.forms = {name: (format or form[0], form[1]) for name, form in self.model.forms.items()}
        shutil.rmtree(source)

    @rule(changes=changes)
    def change(self, changes):
        for file, picture in changes:
            self.pictures[file] = picture
            (self.root / f"{file}.jpg").write_bytes(PICTURES[picture])

    @rule()
    def move_the_root(self):
        self.root = self.root.rename(self.top / f"images{next(self.numbers)}")
        self.link.unlink()
        self.link.symlink_to(self.root)

    @invariant()
    def holds_what_the_model_says(self):
        index = json.loads((self.out / "shardkit.json").read_text())
        assert index["splits"].keys() == self.model.samples.keys()
        pictures = {}
        for name, expected in self.model.samples.items():
            samples = sorted(shardkit.open(self.out, name), key=lambda sample: sample.row)
            found = [(int(Path(one.path).stem), PICTURES.index(one.image), one.label) for one in samples]
            assert found == [(one.file, one.picture, one.label) for one in expected]
            pictures[name] = {one.image for one in samples}
            format, shard_size = self.model.forms[name]
            settings = [run["settings"] for run in index["runs"] if run["split"] == name][-1]
            assert (settings["format"], settings["shard_size"], settings["shuffle"]) == (format, str(shard_size), True)
            assert index["splits"][name]["format"] == format
        for first, second in combinations(pictures.keys() - {"extra"}, 2):
            assert not pictures[first] & pictures[second]
        assert shardkit.verify(self.out, quiet=True).ok
        assert not any(b"hunter" in data for data in tree(self.out).values())


@pytest.mark.slow
def test_a_dataset_through_its_life(monkeypatch):
    monkeypatch.setattr(schedule, "ROUND_ROWS", 5)
    monkeypatch.setattr(gather, "_TASK_SHARDS", 1)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    run_state_machine_as_test(Lifetime, settings=settings(max_examples=30, stateful_step_count=10))
