/* Results and their messages. */
#include "internal.h"

#include <stdarg.h>

static pthread_mutex_t latest_lock = PTHREAD_MUTEX_INITIALIZER;
static char latest[2048];

ncclResult_t fail(ncclResult_t result, const char *format, ...) {
	char message[sizeof latest] = "tutti: ";
	size_t start = strlen(message);
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(message + start, sizeof message - start, format, arguments);
	va_end(arguments);

	pthread_mutex_lock(&latest_lock);
	if (strcmp(latest, message) != 0) fprintf(stderr, "%s\n", message); /* many programs print only the code */
	strcpy(latest, message);
	pthread_mutex_unlock(&latest_lock);
	return result;
}

ncclResult_t translate(tutti_status status) {
	if (status == TUTTI_OK) return ncclSuccess;
	ncclResult_t result = status == TUTTI_REFUSED    ? ncclInvalidArgument
			      : status == TUTTI_PEER     ? ncclRemoteError
			      : status == TUTTI_MISMATCH ? ncclInvalidUsage
							 : ncclSystemError;
	return fail(result, "%s", tutti_error() + strlen("tutti: "));
}

const char *ncclGetLastError(ncclComm_t comm) {
	static _Thread_local char own[sizeof latest];
	(void)comm;
	pthread_mutex_lock(&latest_lock);
	strcpy(own, latest);
	pthread_mutex_unlock(&latest_lock);
	return own;
}

const char *ncclGetErrorString(ncclResult_t result) {
	static const char *const texts[] = {
		[ncclSuccess] = "no error",
		[ncclUnhandledCudaError] = "a CUDA call failed",
		[ncclSystemError] = "a system error, or an abort",
		[ncclInternalError] = "an internal error",
		[ncclInvalidArgument] = "invalid argument",
		[ncclInvalidUsage] = "invalid usage",
		[ncclRemoteError] = "another rank failed",
		[ncclInProgress] = "still in progress",
		[ncclTimeout] = "timed out",
	};
	return result < sizeof texts / sizeof *texts ? texts[result] : "an unknown result";
}

/* NCCL 2.30, whose header this follows. */
ncclResult_t ncclGetVersion(int *version) {
	NOT_NULL(version);
	*version = 23000;
	return ncclSuccess;
}
