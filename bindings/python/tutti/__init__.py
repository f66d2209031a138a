"""tutti moves and reduces tensors between the processes of a training job.

PyTorch needs no import: ``init_process_group("tutti")``. For NumPy arrays::

    with tutti.join() as comm:
        comm.all_reduce(gradient, op="avg")

``tutti.Elastic`` is for PyTorch training that goes on when ranks die. The parameter server is
a module of its own: ``from tutti import kvstore``.

Importing this package loads neither NumPy, PyTorch nor the Go runtime.
"""

from typing import TYPE_CHECKING, Any

from ._errors import Error, MismatchError, PeerError, RefusedError, TimedOutError
from ._numpy import Comm, join
from ._register import register as register_backend

if TYPE_CHECKING:
    from ._elastic.loader import ElasticLoader as ElasticLoader
    from ._elastic.run import Elastic as Elastic

# Not the two that need PyTorch.
__all__ = ["Comm", "Error", "MismatchError", "PeerError", "RefusedError", "TimedOutError", "join", "register_backend"]


def __getattr__(name: str) -> Any:
    if name not in ("Elastic", "ElasticLoader"):
        raise AttributeError(f"module 'tutti' has no attribute {name!r}")
    from ._elastic import run

    return getattr(run, name)
