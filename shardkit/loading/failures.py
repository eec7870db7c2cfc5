"""What goes wrong with one sample of a request. A worker knows only its position there; `View.naming` adds the path."""

from shardkit.errors import DatasetError, ShardkitError, TransformError, UsageError


class SampleFailure(ShardkitError):
    def __init__(self, position: int, detail: str, cause: BaseException | None = None) -> None:
        super().__init__(position, detail, cause)
        self.position, self.detail, self.cause = position, detail, cause

    def error(self, sample: str, record: str) -> ShardkitError:
        """Return the error that the caller sees."""
        raise NotImplementedError


class TransformFailure(SampleFailure):
    def error(self, sample: str, record: str) -> ShardkitError:
        return TransformError(f"the transform failed on {sample}, called as transform(sample, rng):\n{self.detail}")


class DecodeFailure(SampleFailure):
    def error(self, sample: str, record: str) -> ShardkitError:
        return DatasetError(
            f"{record}: cannot decode {sample}: {self.detail}. To check every image again, or to shrink them with "
            "--resize, give the dataset as the source of a `shardkit write`."
        )


class TooWide(SampleFailure):
    def error(self, sample: str, record: str) -> ShardkitError:
        return UsageError(f"{sample} {self.detail}")
