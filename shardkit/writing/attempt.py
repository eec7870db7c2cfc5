"""One attempt at one split: what an interrupted attempt left that this one can keep."""

import json
import logging
import re
from typing import Any

import numpy as np

from shardkit.catalog import Shard, sidecar_name
from shardkit.errors import Fault, OutputError
from shardkit.formats import FORMATS
from shardkit.images import Recipe
from shardkit.storage import PRIVATE
from shardkit.writing.gather import Finished
from shardkit.writing.job import Job
from shardkit.writing.output import STATE, Output
from shardkit.writing.parts import any_is_good
from shardkit.writing.plan import Plan
from shardkit.writing.settings import Settings
from shardkit.writing.source import Source
from shardkit.writing.spool import Spool

logger = logging.getLogger("shardkit")


class Attempt:
    """Making one changes nothing, and refuses to spoil shards that are not this run's."""

    plan: Plan

    def __init__(self, output: Output, job: Job, identity: dict[str, Any], settings: Settings) -> None:
        self.job, self._output, self._out = job, output, job.out
        self._identity, self._overwrite = identity, settings.overwrite
        self._indexed = set(output.index.files(job.split)) if output.index else set()
        self.chain: list[Finished] = []  # grows until it covers the split's rows
        self.parts: set[str] = set()  # that an earlier attempt made
        ours, foreign = self._loose_shards()
        if foreign:
            raise OutputError(
                f"{self._out.locate(foreign[0])} was not written by shardkit, which never replaces such a file. "
                "Move it away, or choose another folder or --split."
            )
        state = output.state(job.split)
        # Adding --overwrite to a command asks for the images to be read again.
        is_same = state.get("identity") == identity and (state["overwrite"] or not self._overwrite)
        self._earlier = Plan(**state["plan"]) if is_same else None
        self.was_begun = is_same
        self.white_level: float | None = state["white_level"] if is_same else None
        if is_same or self._overwrite:
            return
        if state.get("identity", {}).get("fingerprint") == identity["fingerprint"]:
            if state["identity"]["context"][1] not in (run.first_row for run in output.runs if run.split == job.split):
                logger.warning("Starting afresh: the dataset or shardkit has changed since this run was interrupted")
        elif set(ours) & set(self._out.list()):
            if not job.first_shard:
                raise OutputError(
                    f"{self._out} holds shards of split '{job.split}' from an unfinished run with other manifests "
                    "or options. Repeat that command to finish it, or give --overwrite to discard it."
                )
            logger.warning("Discarding the shards of another append, which was never finished")

    @property
    def shards(self) -> list[Shard]:
        return [shard for finished in self.chain for shard in finished.shards]

    def _loose_shards(self) -> tuple[list[str], list[str]]:
        """Return the split's shard names that the index lacks: ours, which have a sidecar, and foreign ones."""
        suffixes = "|".join(re.escape(format.suffix) for format in FORMATS.values())
        pattern = re.compile(rf"{self.job.split}-\d{{5,}}({suffixes})")
        marked = {name.removesuffix(".npy") for name in self._out.list(PRIVATE) if name.endswith(".npy")}
        ours = set(filter(pattern.fullmatch, marked)) - self._indexed
        return sorted(ours), sorted(set(filter(pattern.fullmatch, self._out.list())) - ours - self._indexed)

    def _finished(self) -> list[Finished]:
        """Return the unbroken series of finished assignments from the start of the run."""
        names = [self.job.work(name) for name in self._out.list(self.job.work("")) if name.endswith(".done")]
        found = [Finished.parse(data) for _, data in self._out.read(names) if not isinstance(data, Fault)]
        chain: list[Finished] = []
        for finished in sorted(found, key=lambda finished: finished.first_shard):
            if finished.first_shard != (chain[-1].first_shard + len(chain[-1].shards) if chain else 0):
                break
            chain.append(finished)
        return chain

    def _still_valid(self, chain: list[Finished], spool: Spool, sources: list[Source]) -> list[Finished]:
        """Cut a chain where a shard has gone, or where a rejected image has been mended since."""
        shards = [(number, shard) for number, finished in enumerate(chain) for shard in finished.shards]
        sizes = self._out.stat([self.job.place(shard.name) for _, shard in shards])
        chain = chain[: min((shards[at][0] for at, size in sizes if size != shards[at][1].size), default=len(chain))]
        for number, finished in enumerate(chain):
            rows = np.sort(finished.rejects["row"]).astype(np.int64)
            if any(any_is_good(self.job, sources[some.source], some, rows) for some in spool.select(rows)):
                return chain[:number]
        return chain

    def start(self, plan: Plan, recipe: Recipe, spool: Spool, sources: list[Source]) -> None:
        """Take over what an earlier attempt left, with its plan, and remove what cannot be used."""
        if self.white_level not in (None, recipe.white.value):  # images have been mended, and need another
            self._earlier = None
        self.plan = self._earlier or plan
        extension = self.job.image_extension or self.plan.image_extension
        self.job = job = self.job._replace(recipe=recipe, image_extension=extension)
        if self._earlier:
            self.chain = self._still_valid(self._finished(), spool, sources)
        else:
            self._output.discard_work([job.split])
        proofs = {Finished.file_name(finished.first_shard) for finished in self.chain}
        work = self._out.list(job.work(""))
        self._out.remove([job.work(name) for name in work if name.endswith(".done") and name not in proofs])
        loose = sorted(set(self._loose_shards()[0]) - {shard.name for shard in self.shards})
        self._out.remove(loose)
        is_list = re.compile(rf"rejects-{job.split}(\.[0-9]+)?\.jsonl").fullmatch
        lists = {f"{PRIVATE}/{name}" for name in self._out.list(PRIVATE) if is_list(name)}
        self._out.remove(sorted({*map(sidecar_name, loose), *lists} - self._indexed))
        state: dict[str, Any] = {"identity": self._identity, "overwrite": self._overwrite, "plan": self.plan._asdict()}
        state["white_level"] = recipe.white.value
        self._out.put(job.work(STATE), json.dumps(state).encode())
        self.parts = {name for name in work if name.endswith(".part")}
