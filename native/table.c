#include <Python.h>

#include <sys/mman.h>

#include "table.h"

/* A shard's load stays between these eighths: 16 to 32 bytes an entry, and about 20 on average. */
#define MIN_EIGHTHS 3
#define RESIZED_EIGHTHS 5
#define MAX_EIGHTHS 6

/* Larger shards are mapped directly, because malloc would keep their memory after a free. */
#define MAPPED_BYTES (16 * 1024)

static Slot *allocate_slots(uint32_t capacity)
{
    size_t bytes = capacity * sizeof(Slot);
    if (bytes < MAPPED_BYTES)
        return PyMem_Calloc(capacity, sizeof(Slot));
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
#ifdef MAP_POPULATE
    flags |= MAP_POPULATE; /* Every page is about to be written. */
#endif
    void *slots = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    return slots == MAP_FAILED ? NULL : slots;
}

static void free_slots(Shard *shard)
{
    size_t bytes = shard->capacity * sizeof(Slot);
    if (bytes < MAPPED_BYTES)
        PyMem_Free(shard->slots);
    else
        munmap(shard->slots, bytes);
}

/* Capacities rise by half at each step. Shards fill evenly, so each one starts from its own
 * offset: otherwise they would all resize within the same few calls. */
static uint64_t capacity_for(const Table *table, const Shard *shard, uint64_t entries)
{
    uint64_t in_256ths = 2 * SHARD_COUNT + (uint64_t)(shard - table->shards);
    while (in_256ths / 256 * RESIZED_EIGHTHS < entries * 8)
        in_256ths += in_256ths / 2;
    return in_256ths / 256;
}

static bool resize(Table *table, Shard *shard, uint64_t entries)
{
    uint64_t capacity = capacity_for(table, shard, entries);
    if (capacity == shard->capacity)
        return true;
    if (capacity > UINT32_MAX / sizeof(Slot))
        return false;
    Shard resized = {allocate_slots((uint32_t)capacity), (uint32_t)capacity, shard->used};
    if (!resized.slots)
        return false;
    for (uint32_t position = 0; position < shard->capacity; position++) {
        Slot slot = shard->slots[position];
        if (slot.value)
            *table_probe(table, &resized, slot.key) = slot;
    }
    free_slots(shard);
    *shard = resized;
    return true;
}

bool table_init(Table *table, uint64_t seed)
{
    table->seed = seed;
    for (int i = 0; i < SHARD_COUNT; i++)
        if (!resize(table, &table->shards[i], 0))
            return false;
    return true;
}

void table_free(Table *table)
{
    for (int i = 0; i < SHARD_COUNT; i++)
        free_slots(&table->shards[i]);
}

bool table_insert(Table *table, uint64_t key, uint32_t value)
{
    Shard *shard = table_shard(table, key);
    uint64_t entries = (uint64_t)shard->used + 1;
    if (entries * 8 > (uint64_t)shard->capacity * MAX_EIGHTHS && !resize(table, shard, entries))
        return false;
    *table_probe(table, shard, key) = (Slot){key, value};
    shard->used++;
    return true;
}

void table_erase(Table *table, Shard *shard, Slot *slot)
{
    Slot *slots = shard->slots;
    uint32_t hole = (uint32_t)(slot - slots);
    for (uint32_t at = shard_next(shard, hole); slots[at].value; at = shard_next(shard, at)) {
        /* An entry moves back if the hole lies on its way from home. Unsigned differences
         * order the two distances correctly even where the run wraps around. */
        uint32_t home = table_home(table, shard, slots[at].key);
        if (hole - home < at - home) {
            slots[hole] = slots[at];
            hole = at;
        }
    }
    slots[hole].value = 0;
    shard->used--;
}

void table_trim(Table *table, Shard *shard)
{
    /* If there is no memory for the smaller copy, the shard just stays as it is. */
    if ((uint64_t)shard->used * 8 < (uint64_t)shard->capacity * MIN_EIGHTHS)
        resize(table, shard, shard->used);
}
