/* What the test programs share. Each runs the case that its argument names, and exits with 0 if that holds. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
	do {                                                                                       \
		if (!(condition)) {                                                                \
			fprintf(stderr, "%s:%d: not %s; last error: %s\n", __FILE__, __LINE__, #condition, LAST_ERROR); \
			exit(1);                                                                   \
		}                                                                                  \
	} while (0)

#define OK(call) CHECK((call) == 0)
#define FAILS(call, status, text) CHECK((call) == (status) && strstr(LAST_ERROR, text))
#define EACH(i, n) for (int i = 0; i < (int)(n); i++)
#define CASE(name) if (argc > 1 && strcmp(argv[1], #name) == 0) return name(), 0
