"""Hands a job's id from rank 0 to the others, through a store.

A store may outlive a group, or a restart that each agent counts differently, so no key can be named after an attempt.
Each rank takes a ticket instead, and rank 0 answers tickets until as many answers have been read as there are other
ranks. The answer to a rank that has died is read by nobody.
"""

import hashlib
import time

from torch._C._distributed_c10d import PrefixStore, Store

from .._communicator import new_id
from .._errors import TimedOutError


def agree_on_id(store: Store, rank: int, size: int, seconds: float) -> bytes:
    store = PrefixStore("tutti", store)
    if rank > 0:
        job = bytes.fromhex(store.get(f"answer/{store.add('tickets', 1)}").decode())
        store.add(_readers(job), 1)
        return job
    job, start, answered = new_id(), time.monotonic(), store.add("answered", 0)
    while (readers := store.add(_readers(job), 0)) < size - 1:
        waited, tickets = time.monotonic() - start, store.add("tickets", 0)
        if tickets > answered:
            keys = [f"answer/{ticket + 1}" for ticket in range(answered, tickets)]
            for key in keys:
                store.set(key, job.hex())
            answered = store.add("answered", len(keys))
        elif waited > seconds:
            raise TimedOutError(f"tutti: only {readers + 1} of {size} ranks have come to the store in {seconds:g}s")
        else:
            time.sleep(min(waited / 8, 0.02))
    return job


def _readers(job: bytes) -> str:
    return f"readers/{hashlib.sha256(job).hexdigest()[:16]}"
