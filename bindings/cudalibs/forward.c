/* Calls of the Go core, and the messages. */
#include "internal.h"

_Thread_local char reason[REASON_BYTES];

int fail(const char *function, int error, const char *format, ...) {
	va_list arguments;
	va_start(arguments, format);
	print_reason(reason, function, format, arguments);
	va_end(arguments);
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
