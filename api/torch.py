"""The torch adapter. Order and reading are featcache's own; this only deals steps to workers and wraps arrays."""

from featcache._dataset import Dataset
from featcache._loader import Loader

__all__ = ["Dataset", "Loader"]
