"""tutti moves and reduces tensors between the processes of a training job.

PyTorch needs no import: ``init_process_group("tutti")``. For NumPy arrays::

    with tutti.join() as comm:
        comm.all_reduce(gradient, op="avg")

The parameter server is a module of its own: ``from tutti import kvstore``.

Importing this package loads neither NumPy, PyTorch nor the Go runtime.
"""

from ._errors import Error, MismatchError, PeerError, RefusedError, TimedOutError
from ._numpy import Comm, join
from ._register import register as register_backend

__all__ = ["Comm", "Error", "MismatchError", "PeerError", "RefusedError", "TimedOutError", "join", "register_backend"]
