"""One client for each kind of store. Only this package knows fsspec.

A new store is a subclass of `base.Client`, and a branch in `registry`.

Each goes round the traps of its library: names taken as patterns, two requests for one read,
retries within retries, and failures that pass for "no such file".
"""
