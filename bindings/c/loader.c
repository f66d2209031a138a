/* Loads the Go core on first use, and keeps its runtime from disturbing the program.
 *
 * A Go runtime hangs in the child of a fork, so it is loaded as late as possible, and a child that has inherited
 * it is refused. A signal handler without SA_ONSTACK would overrun a goroutine's small stack, so the program's
 * signals are blocked wherever Go runs: in Go's own threads for good, and in a calling thread until it returns or
 * looks up from a wait. Unwinding through Go would crash, so a thread cannot be cancelled during a call. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "forward.h"
#include "runtime.h"

static pthread_once_t loading = PTHREAD_ONCE_INIT;
static char core_path[PATH_MAX + 32];
static char load_error[1024];
static void *core;
static int inherited;
static sigset_t program_signals;
_Atomic tutti_pending slots[SLOTS];

static int look_up(caller *self);

static _Thread_local struct thread {
	caller caller;
	int (*interrupted)(void);
	int depth;        /* of calls, which handlers may nest */
	int cancel_state; /* the program's, during a call */
} this_thread = {.caller = {.look_up = look_up, .slots = (tutti_pending *)slots, .rank = -1}};

const char *tutti_error(void) { return this_thread.caller.message; }
int tutti_error_rank(void) { return this_thread.caller.rank; }
void tutti_private_background(void) { this_thread.caller.background = 1; }
int tutti_private_device(void) { return inherited ? -1 : this_thread.caller.device; }
void tutti_set_interrupt(int (*interrupted)(void)) { this_thread.interrupted = interrupted; }

/* The core lies beside this library, whose path may be relative to a folder that the program later leaves. */
__attribute__((constructor)) static void prepare(void) {
	Dl_info self;
	if (dladdr(core_path, &self) && realpath(self.dli_fname, core_path)) strrchr(core_path, '/')[1] = '\0';
	strcat(core_path, "libtutti-core.so");

	static const int left_to_go[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGABRT, SIGURG};
	sigfillset(&program_signals);
	for (size_t i = 0; i < sizeof left_to_go / sizeof *left_to_go; i++) sigdelset(&program_signals, left_to_go[i]);
}

/* The core has marked its sockets with this: see CloseOnFork in internal/job/wire. */
enum { FORK_MARK = 61 };

/* A child that kept them open would hide its parent's death from the other ranks. */
static void note_fork(void) {
	inherited = 1;
	DIR *descriptors = opendir("/proc/self/fd");
	if (!descriptors) return;
	for (const struct dirent *entry; (entry = readdir(descriptors));) {
		int fd = (int)strtol(entry->d_name, NULL, 10);
		if (fcntl(fd, F_GETSIG) == FORK_MARK && !(fcntl(fd, F_GETFL) & O_ASYNC)) close(fd);
	}
	closedir(descriptors);
}

static void load(void) {
	pthread_atfork(NULL, NULL, note_fork);
	if (!(core = dlopen(core_path, RTLD_NOW | RTLD_LOCAL))) snprintf(load_error, sizeof load_error, "%s", dlerror());
}

static int look_up(caller *self) {
	struct thread *t = (struct thread *)self;
	const sigset_t *mask = t->caller.mask;
	int (*interrupted)(void) = t->interrupted;
	t->interrupted = NULL; /* it may make calls of its own */
	pthread_sigmask(SIG_SETMASK, mask, NULL);
	int give_up = interrupted && interrupted();
	pthread_sigmask(SIG_BLOCK, &program_signals, NULL);
	t->interrupted = interrupted;
	t->caller.mask = mask;
	return give_up;
}

static caller *refuse(caller *self, const char *why, const char *detail) {
	snprintf(self->message, sizeof self->message, "tutti: %s%s", why, detail);
	self->rank = -1;
	return NULL;
}

caller *enter(const char *name, void *_Atomic *function, sigset_t *saved) {
	struct thread *t = &this_thread;
	if (inherited)
		return refuse(&t->caller, "this process was forked from one that had used tutti; ",
			      "fork before the first call, or start a fresh program (in Python, use the \"spawn\" start method)");
	pthread_sigmask(SIG_BLOCK, &program_signals, saved);
	if (t->depth++ == 0) pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &t->cancel_state);
	if (!*function) {
		pthread_once(&loading, load);
		if (!core || !(*function = dlsym(core, name))) {
			leave(saved);
			return refuse(&t->caller, "keep the libtutti-core.so of the same build beside libtutti.so: ", core ? name : load_error);
		}
	}
	t->caller.mask = saved;
	return &t->caller;
}

void leave(const sigset_t *saved) {
	struct thread *t = &this_thread;
	if (--t->depth == 0) pthread_setcancelstate(t->cancel_state, NULL);
	pthread_sigmask(SIG_SETMASK, saved, NULL);
}
