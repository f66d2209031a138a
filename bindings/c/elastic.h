/* What Python's tutti.Elastic needs beyond tutti.h. This is no part of libtutti's interface; internal/elastic has the rules. */
#ifndef TUTTI_ELASTIC_H
#define TUTTI_ELASTIC_H

#include "tutti.h"

/* What each call below leaves. After a failure, only closing is left to do. */
typedef struct {
	uint64_t run;     /* the handle */
	tutti_comm comm;  /* for the calls of the next transaction */
	uint64_t changes; /* grows whenever the participants may have changed */
	int rank, size;   /* among those of the latest transaction */
	int committed;    /* else the transaction has to be repeated */
	int newcomer;     /* it has entered a running job */
	int left;         /* this member has, as it was told to */
} elastic_view;

/* Saves or loads the state by tutti_private_elastic_copy, on a thread of its own. It returns 0 for success.
 * A load changes nothing before it has all. */
typedef int (*elastic_transfer)(uint64_t stream, int load);

tutti_status tutti_private_elastic_join(elastic_transfer transfer, elastic_view *view);
tutti_status tutti_private_elastic_copy(uint64_t stream, void *data, size_t bytes);

/* First waits for the streams that have the transaction's calls on GPUs. */
tutti_status tutti_private_elastic_commit(elastic_view *view, const tutti_place *places, size_t count);
tutti_status tutti_private_elastic_next(elastic_view *view);
tutti_status tutti_private_elastic_leave(uint64_t run);

/* Fills in the ids of the participants, or with present set those of view->comm. */
tutti_status tutti_private_elastic_ids(uint64_t run, int present, int64_t *ids);

/* With a reason, the others are told that. */
tutti_status tutti_private_elastic_close(uint64_t run, const char *reason);

#endif
