/* Calls of the Go core, and the messages. */
#include "internal.h"

#include <pthread.h>
#include <stdarg.h>

_Thread_local char reason[1024];

int fail(const char *function, int error, const char *format, ...) {
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static char latest[sizeof reason];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(reason, sizeof reason, format, arguments);
	va_end(arguments);

	/* After a fault all calls fail alike, and one line is enough. A forked child may have inherited the lock. */
	int locked = pthread_mutex_trylock(&lock) == 0;
	if (!locked || strcmp(latest, reason) != 0) fprintf(stderr, "tutti: %s: %s\n", function, reason);
	if (locked) {
		memcpy(latest, reason, sizeof latest);
		pthread_mutex_unlock(&lock);
	}
	return error;
}

int forward(const char *function, const runtime_call *call) {
	int error;
	if (tutti_private_runtime(call, &error) != TUTTI_OK) error = NOT_INITIALIZED;
	return error ? fail(function, error, "%s", tutti_error() + strlen("tutti: ")) : SUCCESS;
}

/* A status of the library's own is not printed, since programs try what it may refuse. */
word call_library(const char *function, const statuses *own, const word *arguments) {
	struct { uint64_t result; char reason[sizeof reason]; } outcome;
	outcome.reason[0] = 0;
	int error = forward(function, RUNTIME_CALL(Library, (word)&outcome, (word)function, (word)arguments));
	if (!error) {
		if (outcome.reason[0]) memcpy(reason, outcome.reason, sizeof reason);
		return outcome.result;
	}
	if (!own) return 0;
	if (error == INVALID_VALUE || error == INVALID_HANDLE) return own->invalid;
	return error == NOT_SUPPORTED ? own->unsupported : own->failed;
}
