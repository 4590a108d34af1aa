"""The torch adapter. Order and reading are featcache's own; this only deals steps to workers and wraps arrays."""

from featcache.readers.torch.examples import collate
from featcache.readers.torch.loader import Loader
from featcache.torch._dataset import Dataset
from featcache.torch._examples import Examples

__all__ = ["Dataset", "Examples", "Loader", "collate"]
