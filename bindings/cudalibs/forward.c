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

/* Package cudart reads this. */
enum { NOTES = 64 };
static struct {
	_Atomic uint64_t written, read;
	struct note { const char *function; few_words arguments; char value[16]; } notes[NOTES];
} journal;

/* If the journal is full or busy, or an argument is odd, the call is made at once. */
int note_call(const char *function, const statuses *own, enum noted kind, few_words arguments) {
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	word *a = arguments.words;
	int fits = a[0] && (kind != SETS_ATTRIBUTE || (a[2] && a[3] <= sizeof journal.notes->value));
	if (!fits || pthread_mutex_trylock(&lock)) return (int)call_library(function, own, a);
	uint64_t at = journal.written;
	if ((fits = at - journal.read < NOTES)) {
		struct note *n = &journal.notes[at % NOTES];
		if (kind == CREATES) a[0] = *(word *)a[0] = (word)1 << 62 | at; /* only cuBLASLt makes any; the core's are small */
		if (kind == SETS_ATTRIBUTE) memcpy(n->value, (const void *)a[2], a[3]);
		n->function = function, n->arguments = arguments;
		journal.written = at + 1;
	}
	pthread_mutex_unlock(&lock);
	return fits ? SUCCESS : (int)call_library(function, own, a);
}

/* A status of the library's own is not printed, since programs try what it may refuse. */
word call_library(const char *function, const statuses *own, const word *arguments) {
	struct { uint64_t result; char reason[sizeof reason]; } outcome;
	outcome.reason[0] = 0;
	int error = forward(function, RUNTIME_CALL(Library, (word)&outcome, (word)function, (word)arguments, (word)&journal));
	if (!error) {
		if (outcome.reason[0]) memcpy(reason, outcome.reason, sizeof reason);
		return outcome.result;
	}
	if (!own) return 0;
	if (error == INVALID_VALUE || error == INVALID_HANDLE) return own->invalid;
	return error == NOT_SUPPORTED ? own->unsupported : own->failed;
}
