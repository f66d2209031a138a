/* The NCCL_ variables that mean something to tutti. Its own variables win over them. */
#include "internal.h"

#include <net/if.h>
#include <strings.h>

static int is(const char *name, const char *value) {
	const char *set = getenv(name);
	return set && strcasecmp(set, value) == 0;
}

/* A pattern is a list of prefixes; after = of whole names; after ^ of those to leave out. */
static int picks(const char *pattern, const char *name) {
	int exclude = *pattern == '^';
	pattern += exclude;
	int exact = *pattern == '=';
	pattern += exact;
	while (*pattern) {
		size_t length = strcspn(pattern, ",");
		if (length > 0 && strncmp(pattern, name, length) == 0 && !(exact && name[length])) return !exclude;
		pattern += length + (pattern[length] == ',');
	}
	return exclude;
}

static void adopt_interfaces(const char *pattern) {
	char *list = NULL;
	size_t length = 0;
	FILE *out = open_memstream(&list, &length);
	if (!out) return;
	struct if_nameindex *all = if_nameindex();
	for (struct if_nameindex *i = all; i && i->if_name; i++)
		if (picks(pattern, i->if_name)) fprintf(out, "%s,", i->if_name);
	fclose(out);
	setenv("TUTTI_IFACE", length ? list : pattern, 0); /* with no match, joining says what there is */
	free(list);
	if (all) if_freenameindex(all);
}

static void adopt(void) {
	const char *interfaces = getenv("NCCL_SOCKET_IFNAME");
	if (interfaces && *interfaces) adopt_interfaces(interfaces);
	if (is("NCCL_DEBUG", "INFO")) setenv("TUTTI_LOG", "info", 0);
	if (is("NCCL_DEBUG", "TRACE")) setenv("TUTTI_LOG", "debug", 0);
	if (is("NCCL_IB_DISABLE", "1")) setenv("TUTTI_TRANSPORT", "shm,tcp", 0);
}

void adopt_settings(void) {
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, adopt);
}
