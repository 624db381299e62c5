/* Sets of holders, each named by a 32-bit group.
 *
 * Most blocks have one holder, and then the group is that holder's id and takes no memory. Larger
 * sets are stored once and counted, since all the blocks of a shared prefix have the same holders.
 * So memory follows how prefixes are shared, and not how many holders there are.
 */
#ifndef KVROUTE_GROUPS_H
#define KVROUTE_GROUPS_H

#include "table.h"

typedef uint32_t HolderId; /* From 1. */
typedef uint32_t Group;    /* NOBODY, a HolderId, or SHARED plus a position in `entries`. */

#define NOBODY 0u
#define SHARED 0x80000000u

typedef struct {
    uint64_t references;
    uint64_t fingerprint;
    uint32_t count;
    HolderId ids[];
} SharedGroup;

typedef union {
    SharedGroup *group;
    Group next_free;
} GroupEntry;

typedef struct {
    Table by_fingerprint;
    GroupEntry *entries;
    uint32_t capacity;
    uint32_t issued;
    Group first_free;
} Groups;

typedef struct {
    const HolderId *ids; /* Ascending. */
    uint32_t count;
} Members;

/* `groups` must be zeroed. False when out of memory; groups_free is safe even then. */
bool groups_init(Groups *groups, uint64_t seed);
void groups_free(Groups *groups);

/* The group with these members, of which the caller then owns one reference. False when out of
 * memory. */
bool groups_acquire(Groups *groups, Members members, Group *group);
void groups_release(Groups *groups, Group group);

static inline SharedGroup *groups_shared(const Groups *groups, Group group)
{
    return groups->entries[group - SHARED].group;
}

static inline void groups_retain(Groups *groups, Group group)
{
    if (group & SHARED)
        groups_shared(groups, group)->references++;
}

/* The result may point at `*group`. */
static inline Members groups_members(const Groups *groups, const Group *group)
{
    if (!(*group & SHARED))
        return (Members){group, *group != NOBODY};
    const SharedGroup *shared = groups_shared(groups, *group);
    return (Members){shared->ids, shared->count};
}

#endif
