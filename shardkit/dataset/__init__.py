"""A dataset as it lies in a folder: its index, its shards, its lists of rejects, and where its paths lead."""
