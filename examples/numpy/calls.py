"""Makes each call of tutti's interface for NumPy, and prints what rank 0 gets.

tutti run -n 2 -- python calls.py
"""

import numpy

import tutti


def main() -> None:
    with tutti.join() as comm:
        if comm.size != 2:
            raise SystemExit("start two ranks: tutti run -n 2 -- python calls.py")
        comm.set_call_timeout(300)

        def show(*values: object) -> None:
            if comm.rank == 0:
                print(*(value.tolist() if isinstance(value, numpy.ndarray) else value for value in values))

        own = numpy.array([1, 2]) + 10 * comm.rank

        # These overwrite their first argument.
        show(comm.all_reduce(own.copy()))  # prints [12, 14]
        show(comm.broadcast(own.copy(), root=1))  # prints [11, 12]
        show(comm.scatter(numpy.empty(1, own.dtype), own.reshape(2, 1), root=1))  # prints [11]

        # These return a new array.
        show(comm.reduce(own, op="max", root=0))  # prints [11, 12]
        show(comm.reduce_scatter(own))  # prints [12]
        show(comm.all_gather(own))  # prints [[1, 2], [11, 12]]
        show(comm.gather(own[0], root=0))  # prints [1, 11]
        show(comm.all_to_all(own))  # prints [1, 11]

        if comm.rank == 1:
            comm.send(own, to=0, tag=7)
        else:
            show(comm.recv(numpy.empty_like(own), source=1, tag=7))  # prints [11, 12]

        backwards = comm.split(color=0, key=-comm.rank)
        assert backwards is not None  # as the color is not negative
        show(backwards.rank, backwards.size)  # prints 1 2

        # One rank gives up. The others hear of it, and all that are alive go on.
        try:
            backwards.barrier()
            if comm.rank == 1:
                backwards.abort("a bad batch")
            backwards.barrier()
        except tutti.Error as error:
            show("a bad batch" in str(error))  # prints True
        survivors = backwards.shrink()
        show(survivors.size)  # prints 2
        survivors.close()

        # No newcomer waits.
        show(comm.grow() is comm)  # prints True


if __name__ == "__main__":
    main()
