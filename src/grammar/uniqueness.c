#include "grammar/uniqueness.h"

#include <stdlib.h>

/* Keep the hashes of different things apart. */
enum {
    STRING_SEED = 1,
    KEY_SEED,
    LIST_SEED,
    OBJECT_SEED,
    END_OF_TEXT = 256,
    PREFIX,
    KEY_OF_OBJECT
};

static uint64_t combine(uint64_t a, uint64_t b) {
    return qw_mix64(qw_mix64(a + 0x9e3779b97f4a7c15U) ^ b);
}

/* --- The store --- */

static uint64_t *find_slot(const qw_uniqueness_store *s, uint64_t fingerprint) {
    for (size_t at = fingerprint >> 1;; at++) {
        uint64_t *slot = &s->set[at & (s->set_capacity - 1)];
        if (*slot == 0 || *slot == fingerprint) return slot;
    }
}

static void insert(qw_uniqueness_store *s, uint64_t fingerprint) {
    if (s->set_size * 2 >= s->set_capacity) {
        uint64_t *old = s->set;
        size_t old_capacity = s->set_capacity;
        s->set_capacity = qw_max(old_capacity * 2, 256);
        s->set = qw_alloc(s->set_capacity, sizeof *s->set);
        for (size_t i = 0; i < old_capacity; i++)
            if (old[i]) *find_slot(s, old[i]) = old[i];
        free(old);
    }
    uint64_t *slot = find_slot(s, fingerprint);
    s->set_size += *slot == 0;
    *slot = fingerprint;
}

/* Records the fingerprint, and returns whether it had been recorded before. */
static bool record(qw_uniqueness_store *s, qw_uniqueness *u, uint64_t fingerprint) {
    fingerprint |= 1;
    if (s->set && *find_slot(s, fingerprint)) return true;
    for (uint32_t at = u->log; at; at = s->log.items[at - 1].previous)
        if (s->log.items[at - 1].fingerprint == fingerprint) return true;
    QW_PUSH(&s->log, (qw_logged_fingerprint){fingerprint, u->log});
    u->log = (uint32_t)s->log.count;
    return false;
}

void qw_uniqueness_commit(qw_uniqueness_store *s, qw_uniqueness *const *all, size_t count) {
    for (size_t i = 0; i < count; i++)
        for (; all[i]->log; all[i]->log = s->log.items[all[i]->log - 1].previous)
            insert(s, s->log.items[all[i]->log - 1].fingerprint);
    s->log.count = 0;
    size_t needed = 0;
    for (size_t i = 0; i < count; i++)
        if (all[i]->container.depth > 0) needed = qw_max(needed, all[i]->container.outer + 1U);
    s->containers.count = needed;
}

void qw_uniqueness_store_free(qw_uniqueness_store *s) {
    free(s->containers.items);
    free(s->log.items);
    free(s->set);
}

/* --- Following the text --- */

static uint64_t doubt_bit(const qw_container *container) {
    return (uint64_t)1 << (container->depth - 1);
}

/* Records something about the current member of `inner` with every list around it that has
 * uniqueItems. Returns whether `inner` is such a list and had it already. */
static bool record_in_lists(qw_uniqueness_store *s, qw_uniqueness *u, const qw_container *inner,
                            uint64_t hash) {
    bool is_repeat = false;
    for (const qw_container *c = inner; c->in_unique; c = &s->containers.items[c->outer]) {
        if (c->is_unique && record(s, u, combine(c->identity, hash)))
            is_repeat |= c == inner;
        else if (c->is_unique)
            u->doubts &= ~doubt_bit(c);
        hash = combine(c->member, hash);
    }
    return is_repeat;
}

qw_uniqueness qw_uniqueness_start(uint64_t seed) {
    return (qw_uniqueness){{.identity = seed}};
}

void qw_uniqueness_open(qw_uniqueness_store *s, qw_uniqueness *u, bool is_unique) {
    qw_container outer = u->container;
    QW_PUSH(&s->containers, outer);
    u->container = (qw_container){combine(outer.identity, outer.member),
                                  .outer = (uint32_t)s->containers.count - 1,
                                  .depth = (uint8_t)(outer.depth + 1), .is_unique = is_unique,
                                  .in_unique = is_unique || outer.in_unique};
}

uint64_t qw_uniqueness_close(const qw_uniqueness_store *s, qw_uniqueness *u, bool is_list) {
    uint64_t hash = combine(is_list ? LIST_SEED : OBJECT_SEED, u->container.digest);
    u->container = s->containers.items[u->container.outer];
    return hash;
}

void qw_uniqueness_begin_item(qw_uniqueness *u) {
    if (u->container.member++ > 0 && u->container.is_unique) u->doubts |= doubt_bit(&u->container);
}

void qw_uniqueness_begin_string(qw_uniqueness *u) {
    u->text = STRING_SEED;
}

void qw_uniqueness_begin_key(qw_uniqueness *u, bool may_repeat) {
    u->text = KEY_SEED;
    u->key_in_doubt = may_repeat;
}

void qw_uniqueness_add_string_byte(qw_uniqueness_store *s, qw_uniqueness *u, uint8_t byte) {
    if (!u->container.in_unique) return;
    u->text = combine(u->text, byte);
    record_in_lists(s, u, &u->container, combine(u->text, PREFIX));
}

/* Returns whether an earlier key of the object began, or ended, in the same way. */
static bool extend_key(qw_uniqueness_store *s, qw_uniqueness *u, unsigned symbol, bool may_repeat) {
    u->text = combine(u->text, symbol);
    record_in_lists(s, u, &s->containers.items[u->container.outer], u->text);
    return may_repeat && record(s, u, combine(u->container.identity + KEY_OF_OBJECT, u->text));
}

void qw_uniqueness_add_key_byte(qw_uniqueness_store *s, qw_uniqueness *u, uint8_t byte,
                                bool may_repeat, bool may_be_declared) {
    u->key_in_doubt = extend_key(s, u, byte, may_repeat) || (may_repeat && may_be_declared);
}

bool qw_uniqueness_end_key(qw_uniqueness_store *s, qw_uniqueness *u, bool may_repeat) {
    bool is_repeat = extend_key(s, u, END_OF_TEXT, may_repeat);
    u->container.member = u->text;
    u->key_in_doubt = false;
    return is_repeat;
}

bool qw_uniqueness_end_value(qw_uniqueness_store *s, qw_uniqueness *u, uint64_t hash) {
    if (!u->container.in_unique) return false;
    u->container.digest += combine(u->container.member, hash);
    bool is_repeat = record_in_lists(s, u, &u->container, hash);
    u->doubts &= ~doubt_bit(&u->container);
    return is_repeat;
}
