// Times an MPI library on float32 data.
//
//   mpi SOCKET                 runs the batches that compare asks for
//   mpi OPERATION BYTES CALLS  runs one batch, and prints the microseconds of a call on the slowest rank

#include "harness.h"

#include <mpi.h>

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

// MPI's default error handler ends the job, so no result needs testing.
static void call(const struct buffers *b) {
	MPI_Comm all = MPI_COMM_WORLD;
	MPI_Datatype t = MPI_FLOAT;
	float *dst = b->dst, *src = b->src;
	int n = b->count;
	switch (work.op) {
	case ALL_REDUCE: MPI_Allreduce(src, dst, n, t, MPI_SUM, all); break;
	case ALL_GATHER: MPI_Allgather(src, n, t, dst, n, t, all); break;
	case REDUCE_SCATTER: MPI_Reduce_scatter_block(src, dst, n, t, MPI_SUM, all); break;
	case ALLTOALL: MPI_Alltoall(src, n, t, dst, n, t, all); break;
	case BROADCAST: MPI_Bcast(rank == 0 ? src : dst, n, t, 0, all); break;
	case REDUCE: MPI_Reduce(src, dst, n, t, MPI_SUM, 0, all); break;
	case GATHER: MPI_Gather(src, n, t, dst, n, t, 0, all); break;
	case SCATTER: MPI_Scatter(src, n, t, dst, n, t, 0, all); break;
	case SENDRECV:
		MPI_Sendrecv(src, n, t, (rank + 1) % ranks, 0, dst, n, t, (rank + ranks - 1) % ranks, 0, all, MPI_STATUS_IGNORE);
		break;
	case PINGPONG: // of two ranks
		if (rank == 0) MPI_Send(src, n, t, 1, 0, all);
		MPI_Recv(dst, n, t, 1 - rank, 0, all, MPI_STATUS_IGNORE);
		if (rank == 1) MPI_Send(src, n, t, 0, 0, all);
		break;
	default: barrier();
	}
}

static int report(const char *operation, size_t bytes, long calls) {
	prepare(operation, bytes, UNCHANGED);
	struct batch b = one_buffer_batch(calls);
	MPI_Allreduce(MPI_IN_PLACE, &b.timed, 1, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
	MPI_Allreduce(MPI_IN_PLACE, &b.wrong, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
	if (rank == 0) printf("%.3f\n", b.timed / 1e3 / calls);
	if (rank == 0 && b.wrong) fprintf(stderr, "%lld wrong values\n", (long long)b.wrong);
	return b.wrong != 0;
}

int main(int argc, char **argv) {
	if (argc != 2 && (argc != 4 || atol(argv[3]) < 1)) {
		fprintf(stderr, "usage: %s SOCKET | OPERATION BYTES CALLS\n", argv[0]);
		return 2;
	}
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int status = 0;
	if (argc == 2) serve(argv[1]);
	else status = report(argv[1], strtoull(argv[2], NULL, 10), atol(argv[3]));
	MPI_Finalize();
	return status;
}
