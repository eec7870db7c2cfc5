"""Turn a dataset into batches for training. `loader.Loader` ties the parts together; start reading there."""
