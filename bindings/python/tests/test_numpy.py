import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal as same
from ranks import ranks

import tutti


@ranks(3, backend=None)
def test_collectives(rank):
    def of(rank):
        return np.arange(12.0).reshape(6, 2) + 100 * rank

    with tutti.join() as comm:
        assert (comm.rank, comm.size, comm.local_rank, comm.local_size) == (rank, 3, rank, 3)
        everyone = np.stack([of(r) for r in range(3)])
        block = slice(2 * rank, 2 * rank + 2)
        same(comm.all_reduce(of(rank), "avg"), of(1))
        same(comm.broadcast(of(rank), root=2), of(2))
        same(comm.all_gather(of(rank)), everyone)
        same(comm.all_gather(np.int16(rank)), [0, 1, 2])
        same(comm.reduce_scatter(of(rank), "max"), of(2)[block])
        same(comm.all_to_all(of(rank)), everyone[:, block].reshape(6, 2))
        same(comm.reduce(of(rank), root=1), 3 * of(1) if rank == 1 else None)
        same(comm.gather(of(rank), root=2), everyone if rank == 2 else None)
        same(comm.scatter(of(9), everyone if rank == 1 else None, root=1), of(rank))
        assert comm.all_gather(np.empty((0, 4))).shape == (3, 0, 4)
        if rank == 0:
            comm.send(of(0).T, to=2, tag=5)
        if rank == 2:
            same(comm.recv(of(9).T, source=0, tag=5), of(0).T)
        pair = comm.split(-1 if rank == 1 else 0, key=-rank)
        assert pair is None if rank == 1 else pair.all_gather(np.int64(rank)).tolist() == [2, 0]
        if pair:
            pair.close()


@ranks(2, backend=None)
def test_layouts_and_types(rank):
    with tutti.join() as comm:
        for dtype in ["i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", ">f4", ">i4"]:
            whole = np.ones((4, 6), dtype, order="CF"[rank])
            whole[::2, ::-3] = [[1, 2], [3, 4]]
            want = whole.copy()
            want[::2, ::-3] *= 2
            comm.all_reduce(whole[::2, ::-3])
            same(whole, want)
        same(comm.all_reduce(np.array([rank, 0], bool), "or"), [True, False])
        same(comm.all_gather(np.array(f"rank {rank}")), ["rank 0", "rank 1"])
        same(comm.all_reduce(np.array(rank + 1.0)), 3)


@ranks(2, backend=None)
def test_refusals_leave_the_communicator_usable(rank):
    frozen = np.zeros(2)
    frozen.flags.writeable = False
    with tutti.join() as comm:
        for call, text in [
            (lambda: comm.all_reduce([1.0]), "needs a NumPy array"),
            (lambda: comm.all_gather([1.0]), "needs a NumPy array"),
            (lambda: comm.all_reduce(frozen), "read-only"),
            (lambda: comm.all_reduce(np.zeros(2), "mean"), "choose from sum"),
            (lambda: comm.all_reduce(np.zeros(2, complex), "max"), "no max of complex128"),
            (lambda: comm.all_reduce(np.zeros(2, "u2")), "no sum of uint16"),
            (lambda: comm.all_gather(np.array([None])), "Python objects"),
            (lambda: comm.all_to_all(np.zeros(3)), "no multiple"),
            (lambda: comm.broadcast(np.zeros(2), root=2), "root is 2"),
            (lambda: comm.broadcast(np.zeros(2), root=2**32), "32 bits"),
            (lambda: comm.send(np.zeros(2), to=0, tag=-1), "negative"),
        ]:
            with pytest.raises(tutti.RefusedError, match=text):
                call()
        same(comm.all_reduce(np.ones(1)), [2])


@ranks(3, backend=None)
def test_survivors_go_on(rank):
    comm = tutti.join()
    if rank == 1:
        for source in (0, 2):
            comm.recv(np.zeros(1), source)
        os._exit(0)
    with pytest.raises(tutti.PeerError, match="rank 1") as caught:
        comm.send(np.zeros(1), 1)
        comm.barrier()
    assert caught.value.rank == 1
    with comm.shrink() as rest:
        same(rest.all_gather(np.int64(rank)), [0, 2])
