"""The exceptions."""


class Error(RuntimeError):
    """A call has failed."""


class RefusedError(Error, ValueError):
    """An argument is wrong. Nothing was sent, and the communicator is still usable."""


class PeerError(Error):
    """Another rank exited, fell silent or gave up. ``rank`` counts in the communicator that was called."""

    rank: int


class MismatchError(Error):
    """Two ranks made different calls."""


class TimedOutError(Error):
    """A call has waited for longer than its limit."""


# Tracebacks then show the names under which a program can catch them.
for _kind in (Error, *Error.__subclasses__()):
    _kind.__module__ = "tutti"
