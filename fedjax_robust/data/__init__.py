"""Data sets, and how they are dealt to clients."""

from fedjax_robust.data._containers import Dataset, Examples, FederatedData
from fedjax_robust.data._federate import federate
from fedjax_robust.data._load import load
from fedjax_robust.data._queries import read_queries
from fedjax_robust.data._sources import read
from fedjax_robust.data._store import store
from fedjax_robust.data._synthetic import synthetic

__all__ = [
    "Dataset",
    "Examples",
    "FederatedData",
    "federate",
    "load",
    "read",
    "read_queries",
    "store",
    "synthetic",
]
