/* Each thread's last error, and the messages. */
#include "internal.h"
#include "reason.h"

static _Thread_local cudaError_t last_error;

cudaError_t fail(const char *function, cudaError_t error, const char *format, ...) {
	char reason[REASON_BYTES];
	va_list arguments;
	va_start(arguments, format);
	print_reason(reason, function, format, arguments);
	va_end(arguments);
	return last_error = error;
}

cudaError_t forward(const char *function, const runtime_call *call) {
	cudaError_t error;
	if (tutti_private_runtime(call, &error) != TUTTI_OK) error = cudaErrorInitializationError;
	if (error == cudaSuccess || error == cudaErrorNotReady) return error;
	return fail(function, error, "%s", tutti_error() + strlen("tutti: "));
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
	cudaError_t error = last_error;
	last_error = cudaSuccess;
	return error;
}

static const char *describe(cudaError_t error, int in_words) {
	static const struct { cudaError_t number; const char *name, *text; } errors[] = {
#define ERROR(number, name, text) {number, #name, text},
#include "errors.def"
	};
	for (size_t i = 0; i < sizeof errors / sizeof *errors; i++)
		if (errors[i].number == error) return in_words && errors[i].text ? errors[i].text : errors[i].name;
	return "unrecognized error code";
}

const char *cudaGetErrorName(cudaError_t error) { return describe(error, 0); }
const char *cudaGetErrorString(cudaError_t error) { return describe(error, 1); }
