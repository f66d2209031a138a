/* What libnccl needs beyond tutti.h. This is no part of libtutti's interface. */
#ifndef TUTTI_LIBNCCL_H
#define TUTTI_LIBNCCL_H

#include "tutti.h"

/* Sets tutti's variables from NCCL's, the first time that it succeeds. */
tutti_status tutti_private_nccl_settings(void);

/* Applies a configuration's maxCTAs to a communicator that has made no call. */
tutti_status tutti_private_limit_blocks(tutti_comm comm, int most);

/* tutti_new_id, unless NCCL_COMM_ID says where rank 0 is. */
tutti_status tutti_private_nccl_id(tutti_id *id);

/* One member makes the id for the newcomers. Then all call tutti_private_grow: a newcomer with no parent, the id and
 * its rank; a member with the id or with zeros, which are replaced by the id. The parent stays as it was. */
tutti_status tutti_private_grow_id(tutti_comm parent, tutti_id *id);
tutti_status tutti_private_grow(tutti_comm parent, tutti_id *id, int rank, int size, tutti_comm *grown);

#endif
