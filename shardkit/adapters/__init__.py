"""Thin layers between a loader and each framework. Only this package imports one."""
