#include <Python.h>

#include <string.h>

#include "groups.h"

bool groups_init(Groups *groups, uint64_t seed)
{
    return table_init(&groups->by_fingerprint, seed);
}

void groups_free(Groups *groups)
{
    while (groups->first_free) {
        GroupEntry *entry = &groups->entries[groups->first_free - SHARED];
        groups->first_free = entry->next_free;
        entry->group = NULL;
    }
    for (uint32_t i = 0; i < groups->issued; i++)
        PyMem_Free(groups->entries[i].group);
    PyMem_Free(groups->entries);
    table_free(&groups->by_fingerprint);
}

static uint64_t fingerprint_of(const Groups *groups, Members members)
{
    uint64_t sum = 0;
    for (uint32_t i = 0; i < members.count; i++)
        sum += scramble(members.ids[i] ^ groups->by_fingerprint.seed);
    return sum;
}

static bool has_members(const SharedGroup *shared, Members members)
{
    return shared->count == members.count
           && memcmp(shared->ids, members.ids, members.count * sizeof(HolderId)) == 0;
}

static void free_entry(Groups *groups, Group group)
{
    groups->entries[group - SHARED].next_free = groups->first_free;
    groups->first_free = group;
}

static bool ensure_free_entry(Groups *groups)
{
    if (groups->first_free)
        return true;
    if (groups->issued == groups->capacity) {
        uint32_t capacity = groups->capacity ? 2 * groups->capacity : 16;
        if (capacity > SHARED / sizeof(GroupEntry))
            return false;
        GroupEntry *entries = PyMem_Realloc(groups->entries, capacity * sizeof(GroupEntry));
        if (!entries)
            return false;
        groups->entries = entries;
        groups->capacity = capacity;
    }
    free_entry(groups, SHARED + groups->issued++);
    return true;
}

bool groups_acquire(Groups *groups, Members members, Group *group)
{
    if (members.count < 2) {
        *group = members.count ? members.ids[0] : NOBODY;
        return true;
    }
    uint64_t fingerprint = fingerprint_of(groups, members);
    Group known = table_find(&groups->by_fingerprint, fingerprint)->value;
    if (known && has_members(groups_shared(groups, known), members)) {
        groups_retain(groups, known);
        *group = known;
        return true;
    }
    if (!ensure_free_entry(groups))
        return false;
    Group created = groups->first_free;
    SharedGroup *shared = PyMem_Malloc(sizeof(SharedGroup) + members.count * sizeof(HolderId));
    /* A group whose fingerprint is taken goes unlisted: it works, but is not found for reuse. */
    if (!shared || (!known && !table_insert(&groups->by_fingerprint, fingerprint, created))) {
        PyMem_Free(shared);
        return false;
    }
    shared->references = 1;
    shared->fingerprint = fingerprint;
    shared->count = members.count;
    memcpy(shared->ids, members.ids, members.count * sizeof(HolderId));
    groups->first_free = groups->entries[created - SHARED].next_free;
    groups->entries[created - SHARED].group = shared;
    *group = created;
    return true;
}

void groups_release(Groups *groups, Group group)
{
    if (!(group & SHARED))
        return;
    SharedGroup *shared = groups_shared(groups, group);
    if (--shared->references)
        return;
    Table *table = &groups->by_fingerprint;
    Shard *shard = table_shard(table, shared->fingerprint);
    Slot *slot = table_probe(table, shard, shared->fingerprint);
    if (slot->value == group) {
        table_erase(table, shard, slot);
        table_trim(table, shard);
    }
    PyMem_Free(shared);
    free_entry(groups, group);
}
