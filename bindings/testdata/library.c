/* Uses libtutti, as one of three ranks that tutti run has started. */
#define LAST_ERROR tutti_error()
#include "check.h"

#include <glob.h>
#include <math.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <tutti.h>

enum { SIZE = 3, TOTAL = 0 + 1 + 2 };
static tutti_comm comm;
static int rank;

static void join(void) {
	tutti_info info;
	OK(tutti_join(&comm));
	OK(tutti_describe(comm, &info));
	CHECK(info.size == SIZE && info.rank == atoi(getenv("RANK")) && info.local_size == SIZE);
	rank = info.rank;
}

static int sum(tutti_comm among, int value) {
	OK(tutti_all_reduce(among, &value, &value, 1, TUTTI_INT32, TUTTI_SUM, NULL));
	return value;
}

static void collectives(void) {
	join();
	int own = rank + 1, got = 0, all[SIZE], blocks[SIZE] = {10 * rank, 10 * rank + 1, 10 * rank + 2};
	OK(tutti_reduce(comm, rank == 1 ? &got : NULL, &own, 1, TUTTI_INT32, TUTTI_PROD, 1, NULL));
	CHECK(got == (rank == 1 ? 6 : 0));
	OK(tutti_reduce_scatter(comm, &got, blocks, 1, TUTTI_INT32, TUTTI_MAX, NULL));
	CHECK(got == 20 + rank);
	OK(tutti_all_gather(comm, all, &own, 1, TUTTI_INT32, NULL));
	EACH(i, SIZE) CHECK(all[i] == i + 1);
	OK(tutti_all_to_all(comm, all, blocks, 1, TUTTI_INT32, NULL));
	EACH(i, SIZE) CHECK(all[i] == 10 * i + rank);
	OK(tutti_gather(comm, rank == 2 ? all : NULL, &own, 1, TUTTI_INT32, 2, NULL));
	EACH(i, SIZE) CHECK(rank != 2 || all[i] == i + 1);
	OK(tutti_scatter(comm, &got, rank == 1 ? blocks : NULL, 1, TUTTI_INT32, 1, NULL));
	CHECK(got == 10 + rank);
	OK(tutti_collective(comm, &(tutti_call){TUTTI_BROADCAST, TUTTI_INT32, .root = 2, &got, rank == 2 ? &own : NULL, 1}, NULL));
	OK(tutti_broadcast(comm, &own, 1, TUTTI_INT32, 1, NULL));
	CHECK(got == 3 && own == 2);

	size_t counts[SIZE] = {0, 1, 2};
	tutti_call uneven = {TUTTI_GATHER, TUTTI_INT32, .dst = all, .src = blocks, .count = rank, .dst_counts = counts};
	OK(tutti_collective(comm, &uneven, NULL));
	CHECK(rank != 0 || (all[0] == 10 && all[1] == 20 && all[2] == 21));

	float *shared;
	enum { LONG = 100000 };
	OK(tutti_alloc(LONG * sizeof(float), NULL, (void **)&shared));
	EACH(i, LONG) shared[i] += i * rank;
	OK(tutti_all_reduce(comm, shared, shared, LONG, TUTTI_FLOAT32, TUTTI_AVG, NULL));
	EACH(i, LONG) CHECK(shared[i] == i);
	OK(tutti_free(shared));
	FAILS(tutti_free(shared), TUTTI_REFUSED, "has been freed");
	OK(tutti_close(comm));
}

static void started(void) {
	join();
	enum { CALLS = 50 };
	int values[CALLS], got[CALLS], next = (rank + 1) % SIZE, previous = (rank + SIZE - 1) % SIZE;
	tutti_pending requests[CALLS];
	EACH(i, CALLS) {
		values[i] = rank + i;
		tutti_call call = {TUTTI_ALL_REDUCE, TUTTI_INT32, TUTTI_SUM, .dst = &got[i], .src = &values[i], .count = 1};
		OK(tutti_collective(comm, &call, &requests[i]));
	}
	CHECK(sum(comm, rank) == TOTAL); /* after the others */
	EACH(i, CALLS) {
		CHECK(got[i] == TOTAL + SIZE * i);
		OK(tutti_wait(requests[i], -1) || tutti_release(requests[i]));
	}

	EACH(i, CALLS) OK(tutti_exchange(comm, &(tutti_message){&got[i], 1, TUTTI_INT32, previous, 7, 0}, 1, NULL, &requests[i]));
	CHECK(tutti_wait(requests[0], 0.01) == TUTTI_PENDING);
	OK(tutti_barrier(comm));
	EACH(i, CALLS) OK(tutti_send(comm, &values[i], 1, TUTTI_INT32, next, 7, NULL));
	EACH(i, CALLS) {
		OK(tutti_wait(requests[i], -1));
		CHECK(got[i] == previous + i);
	}
	EACH(i, CALLS) OK(tutti_wait(requests[i], 0) || tutti_release(requests[i]));
	FAILS(tutti_wait(requests[0], 0), TUTTI_REFUSED, "not open");
	FAILS(tutti_release(requests[0]), TUTTI_REFUSED, "not open");

	int passed = rank;
	tutti_message ring[] = {{&passed, 1, TUTTI_INT32, next, 0, 1}, {&passed, 1, TUTTI_INT32, previous, 0, 0}};
	OK(tutti_exchange(comm, ring, 2, NULL, NULL));
	CHECK(passed == previous);
	OK(tutti_close(comm));
}

static void refusals(void) {
	int x[SIZE + 1] = {0};
	tutti_comm part;
	setenv("TUTTI_TRANSPORT", "pigeon", 1); /* after the process has begun */
	FAILS(tutti_join(&comm), TUTTI_REFUSED, "choose from shm");
	unsetenv("TUTTI_TRANSPORT");
	FAILS(tutti_join(NULL), TUTTI_REFUSED, "NULL");
	FAILS(tutti_join_id(&(tutti_id){"zeros"}, 0, 2, 0, &comm), TUTTI_REFUSED, "not made by tutti");
	FAILS(tutti_join_id(&(tutti_id){"zeros"}, 0, 2, -1, &comm), TUTTI_REFUSED, "-1 seconds");
	join();
	FAILS(tutti_set_call_timeout(comm, NAN), TUTTI_REFUSED, "NaN seconds");
	FAILS(tutti_probe(comm, -1, x), TUTTI_REFUSED, "tag is -1");

	tutti_pending pending = 1;
	tutti_message own = {x, 1, TUTTI_INT32, rank, 0, 0};
	FAILS(tutti_exchange(comm, &own, -1, NULL, &pending), TUTTI_REFUSED, "negative");
	OK(pending || tutti_release(0) || tutti_close(0) || tutti_exchange(comm, &own, 1, NULL, &pending));
	FAILS(tutti_wait(pending, NAN), TUTTI_REFUSED, "NaN seconds");
	FAILS(tutti_wait(pending, 0), TUTTI_PENDING, "NaN seconds"); /* the latest failure */
	OK(tutti_send(comm, x + 1, 1, TUTTI_INT32, rank, 0, NULL) || tutti_wait(pending, -1e-12));

	FAILS(tutti_barrier(comm + 1000), TUTTI_REFUSED, "not open");
	FAILS(tutti_wait(comm, 0), TUTTI_REFUSED, "not open");
	FAILS(tutti_all_reduce(comm, NULL, x, 1, TUTTI_INT32, TUTTI_SUM, NULL), TUTTI_REFUSED, "dst is NULL");
	FAILS(tutti_all_reduce(comm, x, x, 1, 256 + TUTTI_INT32, TUTTI_SUM, NULL), TUTTI_REFUSED, "tutti_type");
	FAILS(tutti_all_reduce(comm, x, x, 1, TUTTI_FLOAT32, TUTTI_XOR, NULL), TUTTI_REFUSED, "no reduction");
	FAILS(tutti_all_gather(comm, x, x, -1, TUTTI_INT32, NULL), TUTTI_REFUSED, "negative");
	FAILS(tutti_all_reduce(comm, x, x + 1, 2, TUTTI_INT32, TUTTI_SUM, NULL), TUTTI_REFUSED, "overlap");
	FAILS(tutti_all_reduce(comm, x, x, 1, TUTTI_INT32, TUTTI_SUM, &(tutti_place){1, 99, NULL}), TUTTI_REFUSED, "tutti: ");
	FAILS(tutti_broadcast(comm, x, 1, TUTTI_INT32, SIZE, NULL), TUTTI_REFUSED, "root is 3");
	FAILS(tutti_send(comm, x, 1, TUTTI_INT32, -1, 0, NULL), TUTTI_REFUSED, "peer is -1");
	FAILS(tutti_subset(comm, (int[]){rank, rank}, 2, &part), TUTTI_REFUSED, "once");
	CHECK(sum(comm, rank) == TOTAL);

	OK(tutti_split(comm, 0, 0, &part));
	FAILS(tutti_all_reduce(part, x, x, 1 + (rank == 1), TUTTI_INT32, TUTTI_SUM, NULL), TUTTI_MISMATCH, "int32 x 2");
	OK(tutti_barrier(comm) || tutti_close(part) || tutti_close(comm));
	FAILS(tutti_close(comm), TUTTI_REFUSED, "not open");
}

static void regroup(void) {
	join();
	tutti_comm part, rest;
	OK(tutti_split(comm, rank == 0 ? -1 : 0, -rank, &part));
	CHECK(rank == 0 ? part == 0 : sum(part, rank) == 3 && tutti_close(part) == 0);
	EACH(again, 2) {
		if (rank == 1) break;
		tutti_info info;
		OK(tutti_subset(comm, (int[]){2, 0}, 2, &part));
		OK(tutti_describe(part, &info));
		CHECK(info.rank == (rank == 0) && sum(part, rank) == 2);
		OK(tutti_close(part));
	}

	char note = 0;
	if (rank == 1) {
		EACH(i, 2) OK(tutti_recv(comm, &note, 1, TUTTI_UINT8, 2 * i, 0, NULL));
		_exit(0);
	}
	tutti_send(comm, &note, 1, TUTTI_UINT8, 1, 0, NULL);
	FAILS(tutti_barrier(comm), TUTTI_PEER, "rank 1");
	CHECK(tutti_error_rank() == 1 && tutti_check(comm) == TUTTI_PEER);
	OK(tutti_shrink(comm, &rest));
	CHECK(sum(rest, rank) == 2);
	OK(tutti_close(rest));
}

static volatile sig_atomic_t alarms;
static sigjmp_buf recovery;
static int alarmed(void) { return alarms > 0; }
static void recover(int number) { siglongjmp(recovery, number); }

/* It needs more stack than a goroutine has. */
static void on_alarm(int number) {
	volatile char deep[64 << 10];
	EACH(i, sizeof deep) deep[i] = number;
	alarms++;
}

static void signals(void) {
	signal(SIGSEGV, recover);
	join();
	if (sigsetjmp(recovery, 1) == 0) *(volatile char *)mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0) = 1, abort();

	/* No thread of the library takes a signal that the program means to wait for. */
	sigset_t set;
	int number;
	sigemptyset(&set), sigaddset(&set, SIGTERM);
	pthread_sigmask(SIG_BLOCK, &set, NULL);
	kill(getpid(), SIGTERM);
	CHECK(sigwait(&set, &number) == 0 && number == SIGTERM);

	/* Go's threads take only the signals that docs/reference/c.md names. */
	glob_t tasks;
	OK(glob("/proc/self/task/*/status", 0, NULL, &tasks));
	EACH(i, tasks.gl_pathc) {
		char line[256];
		unsigned long long blocked = 0;
		FILE *status = fopen(tasks.gl_pathv[i], "r");
		while (fgets(line, sizeof line, status) && sscanf(line, "SigBlk: %llx", &blocked) != 1) {}
		fclose(status);
		if (atoi(tasks.gl_pathv[i] + strlen("/proc/self/task/")) == getpid()) continue;
		int taken[] = {SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGSTKFLT, SIGSYS, SIGCHLD, SIGPROF, SIGURG, SIGKILL, SIGSTOP};
		EACH(k, sizeof taken / sizeof *taken) blocked |= 1ull << (taken[k] - 1);
		CHECK((blocked & 0x7fffffff) == 0x7fffffff);
	}

	signal(SIGALRM, on_alarm);
	setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
	while (sum(comm, alarms < 50) > 0) {}

	/* A receive that is given up leaves the communicator usable. */
	alarms = 0;
	tutti_set_interrupt(alarmed);
	FAILS(tutti_recv(comm, &number, 1, TUTTI_INT32, (rank + 1) % SIZE, 0, NULL), TUTTI_INTERRUPTED, "waiting for rank");
	tutti_set_interrupt(NULL);
	OK(tutti_set_call_timeout(comm, 0.1));
	FAILS(tutti_recv(comm, &number, 1, TUTTI_INT32, (rank + 1) % SIZE, 0, NULL), TUTTI_TIMED_OUT, "after 100ms");
	OK(tutti_set_call_timeout(comm, 0));
	CHECK(sum(comm, rank) == TOTAL);
	OK(tutti_close(comm));
}

static int close_in_handler(void) {
	tutti_comm other;
	FAILS(tutti_barrier(comm), TUTTI_REFUSED, "handler");
	FAILS(tutti_split(comm, 0, 0, &other), TUTTI_REFUSED, "handler");
	FAILS(tutti_shrink(comm, &other), TUTTI_REFUSED, "handler");
	OK(tutti_close(comm));
	return 0;
}

/* A handler that shuts the program down finds the thread in a collective. */
static void handlers(void) {
	join();
	char never;
	if (rank == 0) {
		tutti_set_interrupt(close_in_handler);
		FAILS(tutti_barrier(comm), TUTTI_FAILED, "closed by a handler");
	} else {
		FAILS(tutti_recv(comm, &never, 1, TUTTI_UINT8, 0, 0, NULL), TUTTI_PEER, "rank 0");
	}
}

static int at_cancellation_point(void) { return pthread_testcancel(), 1; }

static void *be_cancelled(void *status) {
	char never;
	pthread_cancel(pthread_self());
	tutti_set_interrupt(at_cancellation_point);
	*(int *)status = tutti_recv(comm, &never, 1, TUTTI_UINT8, rank, 0, NULL);
	pthread_testcancel();
	return NULL;
}

static void *sum_often(void *part) {
	EACH(i, 200) CHECK(sum(*(tutti_comm *)part, rank + i) == TOTAL + SIZE * i);
	CHECK(*tutti_error() == 0); /* the main thread's is its own */
	return NULL;
}

static void threads(void) {
	join();
	FAILS(tutti_barrier(0), TUTTI_REFUSED, "not open");
	tutti_comm parts[3];
	pthread_t threads[3];
	EACH(i, 3) OK(tutti_split(comm, 0, 0, &parts[i]) || pthread_create(&threads[i], NULL, sum_often, &parts[i]));
	EACH(i, 3) OK(pthread_join(threads[i], NULL) || tutti_close(parts[i]));

	int status = -1;
	void *result;
	OK(pthread_create(threads, NULL, be_cancelled, &status) || pthread_join(threads[0], &result));
	CHECK(status == TUTTI_INTERRUPTED && result == PTHREAD_CANCELED && sum(comm, rank) == TOTAL);
	OK(tutti_close(comm));
}

/* Memory is in use from the moment that a call on it is started, also while the call waits for its turn. */
static void frees(void) {
	join();
	for (int count = 1; count <= 1000000; count *= 100) {
		int *memory[4];
		tutti_pending pending[4];
		EACH(i, 4) {
			OK(tutti_alloc(count * sizeof(int), NULL, (void **)&memory[i]));
			memory[i][count - 1] = rank == 1 ? i + 1 : 0;
		}
		if (rank != 0) OK(tutti_recv(comm, NULL, 0, TUTTI_INT32, 0, 1, NULL));
		EACH(i, 4) {
			tutti_message m = {memory[i], count, TUTTI_INT32, 1 - rank, 0, rank == 1};
			tutti_call call = {.operation = TUTTI_ALL_REDUCE, .dst = memory[i], .src = memory[i], .count = count, .type = TUTTI_INT32, .op = TUTTI_SUM};
			OK(i < 2 ? tutti_exchange(comm, &m, rank < 2, NULL, &pending[i]) : tutti_collective(comm, &call, &pending[i]));
			if (rank == 0) FAILS(tutti_free(memory[i]), TUTTI_REFUSED, "still using");
		}
		if (rank == 0) EACH(i, 2) OK(tutti_send(comm, NULL, 0, TUTTI_INT32, i + 1, 1, NULL));
		EACH(i, 4) {
			OK(tutti_wait(pending[i], -1) || tutti_release(pending[i]));
			CHECK(rank == 2 || memory[i][count - 1] == i + 1);
			OK(tutti_free(memory[i]));
		}
	}
	OK(tutti_close(comm));
}

static void forks(void) {
	int status;
	if (fork() == 0) { /* before the first call, so the child is the rank */
		join();
		if (fork() == 0) {
			FAILS(tutti_barrier(comm), TUTTI_FAILED, "forked");
			exit(0);
		}
		CHECK(wait(&status) > 0 && status == 0 && sum(comm, rank) == TOTAL);
		exit(tutti_close(comm));
	}
	CHECK(wait(&status) > 0 && status == 0);
}

int main(int argc, char **argv) {
	CASE(collectives);
	CASE(started);
	CASE(refusals);
	CASE(regroup);
	CASE(signals);
	CASE(handlers);
	CASE(threads);
	CASE(frees);
	CASE(forks);
	return 2;
}
