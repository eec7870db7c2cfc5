"""Keras callbacks: one lets a killed `fit` go on with the very next batch, and one is `shardkit.watch` for `fit`."""

import json
import os
import re
import uuid
from pathlib import Path
from time import perf_counter
from typing import Any

from shardkit.adapters.callers import arguments_of_callers
from shardkit.errors import MissingExtra, UsageError
from shardkit.loading.loader import Loader
from shardkit.loading.watch import OnVerdict, Verdict, to_stderr
from shardkit.runtime.display import logger
from shardkit.runtime.validation import whole_number
from shardkit.storage import LocalStore

keras = MissingExtra.load("keras", "A Keras callback", "tensorflow")
_POSITION = "position.json"
_WEIGHTS = re.compile(r"shardkit-[0-9a-f]{32}\.weights\.h5")


class KerasCheckpoint(keras.callbacks.Callback):  # type: ignore[name-defined,misc]
    """Saves the position, with the weights and optimizer state that belong to it, and restores them when `fit` starts.

    `dataset` is what `tf_dataset` or `batches` returned. It saves after each epoch, and every `every` steps.
    """

    def __init__(self, dataset: Any, folder: str | os.PathLike[str], every: int | None = 1000) -> None:
        super().__init__()
        loader = getattr(dataset, "loader", dataset)
        if not isinstance(loader, Loader):
            raise UsageError("KerasCheckpoint takes what tf_dataset or batches returned, before any map or prefetch")
        self._loader = loader
        self._store = LocalStore(os.path.expanduser(folder))
        self._every = every if every is None else whole_number("every", every, 1)
        self._epoch = self._first_step = self._saved_step = self._step = 0  # steps of the loader, which are batches
        self._batches_a_step = 1  # of `fit`

    def _replicas_fed_in_turn(self) -> int:
        """A strategy divides each batch of a dataset, but takes one for each replica from a dataset function.

        Keras tells a callback nothing of its input, so this looks at the call of `fit`.
        """
        model = self.model
        strategy = getattr(model, "distribute_strategy", None)
        if strategy is None or strategy.num_replicas_in_sync == 1:
            return 1
        calls = [call for call in arguments_of_callers() if call.get("self") is model and "x" in call]
        if not calls:
            raise UsageError("with several replicas, KerasCheckpoint works in Keras's own fit only")
        is_function = type(calls[0]["x"]).__name__ == "DistributedDatasetsFromFunction"
        return len(strategy.extended.worker_devices) if is_function else 1

    def on_train_begin(self, logs: Any = None) -> None:
        if self.params.get("steps") != len(self._loader):
            raise UsageError(
                "KerasCheckpoint needs each epoch of fit to be one pass of its loader: give it the one that fit trains "
                "on, and leave out steps_per_epoch, repeat and filter"
            )
        self._batches_a_step = self._replicas_fed_in_turn()
        if (data := self._store.get(_POSITION)) is None:
            return
        saved = json.loads(data)
        self._loader.load_state_dict(saved["loader"])
        epoch, step = saved["loader"]["epoch"], saved["loader"]["step"]
        if not self.model.built:
            raise UsageError("the model must be built before fit, for its weights to be restored")
        if not self.model.optimizer.built:
            self.model.optimizer.build(self.model.trainable_variables)
        self.model.load_weights(self._store.path(saved["weights"]))
        # `fit` reads this once the callbacks have begun; Keras's own BackupAndRestore sets it too.
        # Keras has no public way for a callback to choose the first epoch.
        self.model._initial_epoch = epoch
        rate = float(keras.ops.convert_to_numpy(self.model.optimizer.learning_rate))
        done = f"{epoch} epochs and {step} steps are done, and the learning rate is {rate:.3g}"
        if epoch >= self.params["epochs"]:
            done += ". Nothing is left to train: raise epochs, or use another folder"
        logger.warning("shardkit: restored %s: %s", self._store, done)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch < (asked := self._loader.options.epoch):
            raise UsageError(f"the dataset starts at epoch {asked}, and fit at {epoch}; give fit initial_epoch={asked}")
        self._epoch = epoch
        self._loader.set_epoch(epoch)
        self._first_step = self._saved_step = self._step = self._loader.state_dict()["step"]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Counted here, since a prefetch takes batches from the loader before the model sees them.
        steps = self.params["steps"]  # the loader's length, which it would work out afresh
        self._step = min(self._first_step + (batch + 1) * self._batches_a_step, steps)
        if self._every and self._saved_step + self._every * self._batches_a_step <= self._step < steps:
            self._save(self._epoch, self._step)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        was_stopped = self.model.stop_training and self._step < len(self._loader)
        self._save(*((epoch, self._step) if was_stopped else (epoch + 1, 0)))

    def _save(self, epoch: int, step: int) -> None:
        """Weights go to a new file, and the position that names it replaces the old one in one step."""
        self._saved_step, name = step, f"shardkit-{uuid.uuid4().hex}.weights.h5"
        path = Path(self._store.path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        self.model.save_weights(path)
        with path.open("rb") as file:
            os.fsync(file.fileno())
        state = self._loader.state_dict(after=[epoch, step])
        with self._store.create_loose(_POSITION) as position:
            position.write(json.dumps({"weights": name, "loader": state}).encode())
        self._store.remove([old for old in self._store.list() if _WEIGHTS.fullmatch(old) and old != name])


class KerasWatch(keras.callbacks.Callback):  # type: ignore[name-defined,misc]
    """Give `fit` this callback and its `dataset`. Each epoch ends with a verdict, which goes to `report`."""

    def __init__(self, dataset: Any, report: OnVerdict = to_stderr) -> None:
        super().__init__()
        self._tf = tf = MissingExtra.load("tensorflow", "KerasWatch", "tensorflow")
        if not isinstance(dataset, tf.data.Dataset):
            raise UsageError("KerasWatch takes a tf.data.Dataset; for any other iterable there is shardkit.watch")
        self._source, self._report, self.verdict = dataset, report, Verdict()
        with tf.device("CPU"):
            self._clock = tf.Variable([0, 0, 0], dtype=tf.float64, trainable=False)  # batches, waits, the longest
        options = tf.data.Options()
        # The prefetch that tf.data would put at the very end must come before the clocks.
        options.experimental_optimization.inject_prefetch = False
        if dataset.options().experimental_optimization.inject_prefetch is not False:
            dataset = dataset.prefetch(tf.data.AUTOTUNE)
        # `zip` asks its inputs in order, so the first gives the moment at which the step began to wait.
        asked = tf.data.Dataset.from_tensors(0).repeat().map(lambda _: tf.timestamp())
        self.dataset = tf.data.Dataset.zip(asked, dataset).map(self._note).with_options(options)
        self._first = self._last = 0.0

    def _note(self, asked: Any, batch: Any) -> Any:
        tf, clock = self._tf, self._clock
        wait = tf.timestamp() - asked
        clock.assign(tf.stack([clock[0] + 1, clock[1] + wait, tf.maximum(clock[2], wait)]))
        return batch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._first = 0.0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._last = perf_counter()
        if not self._first:
            self._first = self._last
            self._clock.assign([0, 0, 0])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        steps, waiting, longest = self._clock.numpy().tolist()
        stepping = max(0.0, self._last - self._first - waiting)
        self.verdict = Verdict(int(steps), waiting, stepping, longest).explained(self._source)
        if not steps and self._last > self._first:
            self.verdict = Verdict(detail="KerasWatch saw no batch. Give fit its `dataset`, not the one that it wraps.")
        if self._report:
            self._report(self.verdict)
