"""The commands other than `write`."""
