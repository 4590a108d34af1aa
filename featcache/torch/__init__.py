"""The torch adapter. It deals steps to workers, wraps arrays as tensors, and meets the needs of trainers."""

from featcache.readers.torch.examples import collate
from featcache.readers.torch.loader import Loader
from featcache.torch._dataset import Dataset
from featcache.torch._examples import Examples

__all__ = ["Dataset", "Examples", "Loader", "collate"]
