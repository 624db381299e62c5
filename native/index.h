/* The block index: a table from block hash to the group that holds the block.
 *
 * Functions that return false ran out of memory. They may have done part of their work, and they
 * leave the index and every holder's digest consistent with that part.
 */
#ifndef KVROUTE_INDEX_H
#define KVROUTE_INDEX_H

#include <stddef.h>

#include "groups.h"

typedef enum { HOLDER_FREE, HOLDER_OPEN, HOLDER_CLOSED } HolderState;

typedef struct {
    HolderState state;
    uint64_t blocks;
    uint64_t xor;
} Holder;

typedef struct {
    Table blocks;
    Groups groups;
    Holder *holders;   /* By id. The entry for NOBODY is always free. */
    HolderId *scratch; /* Room for every id, in which to build a group. */
    uint32_t holder_capacity;
    HolderId last_id;
    HolderId lowest_free_id; /* No id below it is free. */
    uint64_t unswept_blocks; /* Summed over closed holders. */
    uint32_t next_swept_shard;
} Index;

typedef struct {
    const char *packed; /* Perhaps unaligned. */
    size_t count;
} Hashes;

/* `index` must be zeroed. index_free is safe even after a failure. */
bool index_init(Index *index, uint64_t seed);
void index_free(Index *index);

bool index_open(Index *index, HolderId *id);
void index_close(Index *index, HolderId id);
/* Does a slice of the clean-up. More is left while `unswept_blocks` is not zero. */
bool index_sweep(Index *index);

bool index_store(Index *index, HolderId id, Hashes hashes);
bool index_remove(Index *index, HolderId id, Hashes hashes);

/* Sets depths[id - 1] for every id. There must be at most INT32_MAX hashes. */
void index_match(Index *index, Hashes hashes, int32_t *depths);
size_t index_size(const Index *index);

#endif
