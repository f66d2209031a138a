/* How the stand-ins for CUDA say why a call has failed, since a program sees only a number. This is no part of
 * libtutti's interface. */
#ifndef TUTTI_REASON_H
#define TUTTI_REASON_H

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { REASON_BYTES = 1024 };

/* Writes the reason and prints it. After a fault all calls fail alike, and one line is enough. */
static inline void print_reason(char reason[static REASON_BYTES], const char *function, const char *format, va_list arguments) {
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static char latest[REASON_BYTES];
	vsnprintf(reason, REASON_BYTES, format, arguments);
	int locked = pthread_mutex_trylock(&lock) == 0; /* a forked child may have inherited it */
	if (!locked || strcmp(latest, reason) != 0) fprintf(stderr, "tutti: %s: %s\n", function, reason);
	if (locked) {
		memcpy(latest, reason, REASON_BYTES);
		pthread_mutex_unlock(&lock);
	}
}

#endif
