"""`shardkit index`: offsets for other tools, and the adoption of shards that others wrote."""
