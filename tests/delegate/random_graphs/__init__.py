"""Random graphs, compared with the reference kernels. `python -m tests.delegate.random_graphs` runs many."""

from tests.delegate.random_graphs.generate import random_sample
from tests.delegate.random_graphs.guards import guarded_programs
from tests.delegate.random_graphs.resizing import with_resizes
from tests.delegate.random_graphs.sample import Sample

__all__ = ["Sample", "guarded_programs", "random_sample", "with_resizes"]
