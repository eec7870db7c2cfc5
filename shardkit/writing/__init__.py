"""Write a dataset: plan, encode parts, gather them into shards, commit."""
