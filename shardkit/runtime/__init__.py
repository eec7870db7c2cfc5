"""What every layer uses, and what knows nothing of datasets: arrays, messages, processes and progress."""
