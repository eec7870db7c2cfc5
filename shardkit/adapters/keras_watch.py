"""`shardkit.watch` for Keras, whose compiled step reads the dataset itself."""

from time import perf_counter
from typing import Any

from shardkit.errors import MissingExtra, UsageError
from shardkit.loading.watch import OnVerdict, Verdict, to_stderr

tf = MissingExtra.load("tensorflow", "KerasWatch", "tensorflow")
keras = MissingExtra.load("keras", "KerasWatch", "tensorflow")


class KerasWatch(keras.callbacks.Callback):  # type: ignore[name-defined,misc]
    """Give `fit` this callback and its `dataset`. Each epoch ends with a verdict, which goes to `report`."""

    def __init__(self, dataset: Any, report: OnVerdict = to_stderr) -> None:
        super().__init__()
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
        wait, clock = tf.timestamp() - asked, self._clock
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
