#include <Python.h>

#include <string.h>

#include "index.h"

/* A large table misses the CPU's caches on every block, so the misses are made to overlap. */
#define PREFETCH_DISTANCE 16

/* A sweep's slice, in units of one slot passed over: about a millisecond. */
#define SWEEP_BUDGET 500000
#define SWEEP_COST_PER_BLOCK 32
#define SWEEP_COST_PER_MEMBER 2

#define MAX_HOLDERS (1u << 24)

bool index_init(Index *index, uint64_t seed)
{
    index->lowest_free_id = 1;
    return table_init(&index->blocks, seed) && groups_init(&index->groups, seed);
}

void index_free(Index *index)
{
    table_free(&index->blocks);
    groups_free(&index->groups);
    PyMem_Free(index->holders);
    PyMem_Free(index->scratch);
}

size_t index_size(const Index *index)
{
    size_t size = 0;
    for (int i = 0; i < SHARD_COUNT; i++)
        size += index->blocks.shards[i].used;
    return size;
}

static bool grow_holders(Index *index)
{
    uint32_t old = index->holder_capacity, capacity = old ? 2 * old : 16;
    if (capacity > MAX_HOLDERS)
        return false;
    HolderId *scratch = PyMem_Realloc(index->scratch, capacity * sizeof(HolderId));
    if (!scratch)
        return false;
    index->scratch = scratch;
    Holder *holders = PyMem_Realloc(index->holders, capacity * sizeof(Holder));
    if (!holders)
        return false;
    memset(holders + old, 0, (capacity - old) * sizeof(Holder));
    index->holders = holders;
    index->holder_capacity = capacity;
    return true;
}

bool index_open(Index *index, HolderId *opened)
{
    HolderId id = index->lowest_free_id;
    while (id <= index->last_id && index->holders[id].state != HOLDER_FREE)
        id++;
    if (id >= index->holder_capacity && !grow_holders(index))
        return false;
    if (id > index->last_id)
        index->last_id = id;
    index->lowest_free_id = id + 1;
    index->holders[id] = (Holder){.state = HOLDER_OPEN};
    *opened = id;
    return true;
}

void index_close(Index *index, HolderId id)
{
    index->holders[id].state = HOLDER_CLOSED;
    index->unswept_blocks += index->holders[id].blocks;
}

static inline uint64_t hash_at(Hashes hashes, size_t i)
{
    uint64_t hash;
    memcpy(&hash, hashes.packed + i * sizeof hash, sizeof hash);
    return hash;
}

/* The hash at `i`, for a loop that reads them all in order. */
static inline uint64_t next_hash(Table *table, Hashes hashes, size_t i)
{
    size_t ahead = i ? i + PREFETCH_DISTANCE : 0;
    for (; ahead <= i + PREFETCH_DISTANCE && ahead < hashes.count; ahead++)
        table_prefetch(table, hash_at(hashes, ahead));
    return hash_at(hashes, i);
}

/* Acquires the group that is `group` with `id` present or absent. */
static bool regroup(Index *index, Group group, HolderId id, bool present, Group *result)
{
    Members members = groups_members(&index->groups, &group);
    uint32_t count = 0, i = 0;
    while (i < members.count && members.ids[i] < id)
        index->scratch[count++] = members.ids[i++];
    if (present)
        index->scratch[count++] = id;
    for (; i < members.count; i++)
        if (members.ids[i] != id)
            index->scratch[count++] = members.ids[i];
    if (count != members.count)
        return groups_acquire(&index->groups, (Members){index->scratch, count}, result);
    groups_retain(&index->groups, group);
    *result = group;
    return true;
}

/* Moves a block from its slot's group to another. */
static bool assign(Index *index, Shard *shard, Slot *slot, uint64_t hash, Group group)
{
    Group old = slot->value;
    if (old == NOBODY) {
        if (!table_insert(&index->blocks, hash, group))
            return false;
    } else if (group == NOBODY) {
        table_erase(&index->blocks, shard, slot);
    } else {
        slot->value = group;
    }
    groups_retain(&index->groups, group);
    groups_release(&index->groups, old);
    return true;
}

static bool update(Index *index, HolderId id, Hashes hashes, bool present)
{
    Holder *holder = &index->holders[id];
    /* Neighbouring blocks mostly have the same holders, so the last step is kept for the next. */
    Group before = NOBODY, after = present ? id : NOBODY;
    size_t i;
    for (i = 0; i < hashes.count; i++) {
        uint64_t hash = next_hash(&index->blocks, hashes, i);
        Shard *shard = table_shard(&index->blocks, hash);
        Slot *slot = table_probe(&index->blocks, shard, hash);
        if (slot->value != before) {
            Group next;
            if (!regroup(index, slot->value, id, present, &next))
                break;
            groups_release(&index->groups, after);
            before = slot->value;
            after = next;
        }
        if (after == before)
            continue;
        if (!assign(index, shard, slot, hash, after))
            break;
        if (after == NOBODY)
            table_trim(&index->blocks, shard);
        holder->blocks = present ? holder->blocks + 1 : holder->blocks - 1;
        holder->xor ^= hash;
    }
    groups_release(&index->groups, after);
    return i == hashes.count;
}

bool index_store(Index *index, HolderId id, Hashes hashes)
{
    return update(index, id, hashes, true);
}

bool index_remove(Index *index, HolderId id, Hashes hashes)
{
    return update(index, id, hashes, false);
}

/* Takes `group` holding blocks `start` to `end`, and says whether any member got that far. */
static bool extend_matches(Index *index, Group group, int32_t start, int32_t end, int32_t *depths)
{
    Members members = groups_members(&index->groups, &group);
    bool extended = false;
    for (uint32_t i = 0; i < members.count; i++) {
        HolderId id = members.ids[i];
        if (depths[id - 1] == start && index->holders[id].state == HOLDER_OPEN) {
            depths[id - 1] = end;
            extended = true;
        }
    }
    return extended;
}

void index_match(Index *index, Hashes hashes, int32_t *depths)
{
    memset(depths, 0, index->last_id * sizeof(int32_t));
    Group run = NOBODY;
    int32_t start = 0, end;
    for (end = 0; (size_t)end < hashes.count; end++) {
        uint64_t hash = next_hash(&index->blocks, hashes, (size_t)end);
        Group group = table_find(&index->blocks, hash)->value;
        if (group == NOBODY)
            break;
        if (group != run) {
            if (end && !extend_matches(index, run, start, end, depths))
                return;
            run = group;
            start = end;
        }
    }
    extend_matches(index, run, start, end, depths);
}

/* Takes closed holders off one block. */
static bool sweep_block(Index *index, Shard *shard, Slot *slot, int64_t *budget)
{
    Group group = slot->value, swept;
    Members members = groups_members(&index->groups, &group);
    *budget -= SWEEP_COST_PER_BLOCK + SWEEP_COST_PER_MEMBER * members.count;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < members.count; i++)
        if (index->holders[members.ids[i]].state == HOLDER_OPEN)
            index->scratch[kept++] = members.ids[i];
    if (kept == members.count)
        return true;
    if (!groups_acquire(&index->groups, (Members){index->scratch, kept}, &swept))
        return false;
    for (uint32_t i = 0; i < members.count; i++)
        if (index->holders[members.ids[i]].state == HOLDER_CLOSED)
            index->holders[members.ids[i]].blocks--;
    index->unswept_blocks -= members.count - kept;
    assign(index, shard, slot, slot->key, swept); /* Only a new block can fail. */
    groups_release(&index->groups, swept);
    return true;
}

static bool sweep_shard(Index *index, Shard *shard, int64_t *budget)
{
    *budget -= shard->capacity;
    Slot *slot = shard->slots, *end = slot + shard->capacity;
    while (slot < end) {
        if (slot->value & SHARED || index->holders[slot->value].state == HOLDER_CLOSED) {
            uint32_t used = shard->used;
            if (!sweep_block(index, shard, slot, budget))
                return false;
            if (shard->used < used)
                continue; /* Another block may have moved into this slot. */
        }
        slot++;
    }
    table_trim(&index->blocks, shard);
    return true;
}

/* A list of each holder's blocks would double the memory. So the sweep goes round the table
 * instead, for all closed holders at once, and each is free within one round of its closing. */
bool index_sweep(Index *index)
{
    int64_t budget = SWEEP_BUDGET;
    while (index->unswept_blocks && budget > 0) {
        if (!sweep_shard(index, &index->blocks.shards[index->next_swept_shard], &budget))
            return false;
        index->next_swept_shard = (index->next_swept_shard + 1) % SHARD_COUNT;
    }
    for (HolderId id = index->last_id; id; id--) {
        Holder *holder = &index->holders[id];
        if (holder->state == HOLDER_CLOSED && !holder->blocks) {
            holder->state = HOLDER_FREE;
            if (id < index->lowest_free_id)
                index->lowest_free_id = id;
        }
    }
    return true;
}
