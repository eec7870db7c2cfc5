"""Read a dataset: single samples, and batches for training."""
