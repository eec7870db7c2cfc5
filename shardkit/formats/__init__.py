"""Shard formats: how a block of samples becomes records. Each is a module with the names of `framing.ShardFormat`."""

FORMATS = {"tfrecord": ".tfrecord", "webdataset": ".tar"}  # each with the suffix of its shards
