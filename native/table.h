/* A map from 64-bit keys to non-zero 32-bit values, at 12 bytes a slot.
 *
 * It is split into shards that grow and shrink one at a time, so no call rehashes more than a
 * thousandth of it. Each shard uses linear probing without tombstones, so churn never forces a
 * rebuild. Any insertion, erasure or resize invalidates that shard's slot pointers.
 */
#ifndef KVROUTE_TABLE_H
#define KVROUTE_TABLE_H

#include <stdbool.h>
#include <stdint.h>

#define SHARD_BITS 10
#define SHARD_COUNT (1 << SHARD_BITS)

typedef struct __attribute__((packed)) {
    uint64_t key;
    uint32_t value; /* Zero in an empty slot. */
} Slot;

typedef struct {
    Slot *slots;
    uint32_t capacity;
    uint32_t used;
} Shard;

typedef struct {
    /* Secret, so that prompts cannot be crafted to pile up in one place. */
    uint64_t seed;
    Shard shards[SHARD_COUNT];
} Table;

/* `table` must be zeroed. False when out of memory; table_free is safe even then. */
bool table_init(Table *table, uint64_t seed);
void table_free(Table *table);

/* Adds a key that is absent. False, with nothing changed, when out of memory. */
bool table_insert(Table *table, uint64_t key, uint32_t value);

/* Empties a slot, and may move a later entry into it. Follow with table_trim. */
void table_erase(Table *table, Shard *shard, Slot *slot);

/* Gives back the memory of a shard that has become sparse. */
void table_trim(Table *table, Shard *shard);

static inline uint64_t scramble(uint64_t bits)
{
    bits *= 0x9E3779B97F4A7C15u;
    bits ^= bits >> 32;
    return bits * 0x9E3779B97F4A7C15u;
}

static inline Shard *table_shard(Table *table, uint64_t key)
{
    return &table->shards[scramble(key ^ table->seed) >> (64 - SHARD_BITS)];
}

/* Where probing for `key` starts. Its bits are those just below the ones that chose the shard. */
static inline uint32_t table_home(const Table *table, const Shard *shard, uint64_t key)
{
    uint32_t fraction = (uint32_t)(scramble(key ^ table->seed) >> (32 - SHARD_BITS));
    return (uint32_t)((uint64_t)fraction * shard->capacity >> 32);
}

static inline uint32_t shard_next(const Shard *shard, uint32_t position)
{
    return position + 1 == shard->capacity ? 0 : position + 1;
}

/* The slot that holds `key`, or else the empty one where it would go. */
static inline Slot *table_probe(const Table *table, const Shard *shard, uint64_t key)
{
    uint32_t position = table_home(table, shard, key);
    while (shard->slots[position].value && shard->slots[position].key != key)
        position = shard_next(shard, position);
    return &shard->slots[position];
}

static inline Slot *table_find(Table *table, uint64_t key)
{
    return table_probe(table, table_shard(table, key), key);
}

/* Forced inline, or the compiler finds that it has no effect and drops its calls. */
static inline __attribute__((always_inline)) void table_prefetch(Table *table, uint64_t key)
{
    const Shard *shard = table_shard(table, key);
    uintptr_t home = (uintptr_t)&shard->slots[table_home(table, shard, key)];
    __builtin_prefetch((const void *)home);
    __builtin_prefetch((const void *)(home + 64)); /* A probe often runs into the next line. */
}

#endif
