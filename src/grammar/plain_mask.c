#include "grammar/plain_mask.h"

#include <stdlib.h>

size_t qw_open_strings_room(const qw_open_strings *strings) {
    size_t room = 0;
    for (size_t i = 0; i < strings->count; i++) {
        const qw_open_string *s = &strings->items[i];
        if (!s->set.dfa) room = qw_max(room, s->set.most - s->length);
    }
    return room;
}

bool qw_open_strings_take_words(const qw_open_strings *strings) {
    static const char WORD[] = "inst";
    for (size_t i = 0; i < strings->count; i++) {
        qw_open_string s = strings->items[i];
        for (const char *letter = WORD; s.set.dfa && *letter; letter++)
            s.state = qw_dfa_next(s.set.dfa, s.state, (uint8_t)*letter);
        if (qw_string_may_fit(&s.set, s.state, s.length + (s.set.dfa ? strlen(WORD) : 1)))
            return true;
    }
    return false;
}

static void fill_by_length(const qw_plain_masks *m, size_t room, uint64_t *bits) {
    const qw_token_index *index = m->index;
    if (room >= index->longest_plain) {
        memcpy(bits, index->plain_bits, m->words * sizeof *bits);
        return;
    }
    memset(bits, 0, m->words * sizeof *bits);
    uint8_t longest = (uint8_t)room;
    for (size_t group = 0; room > 0 && group < m->words * 8; group++) {
        uint8_t fits[8];
        for (size_t i = 0; i < 8; i++) fits[i] = index->lengths[group * 8 + i] <= longest;
        uint64_t bytes = 0;
        memcpy(&bytes, fits, sizeof bytes);
        /* The product gathers the low bit of each byte in its top byte. */
        bits[group / 8] |=
            (bytes * 0x0102040810204080U >> 56) << group % 8 * 8 & index->plain_bits[group / 8];
    }
}

/* Runs the automaton over the trie. Plain tokens are valid UTF-8, so it decodes without checks. */
static void fill_by_automaton(const qw_trie *trie, const qw_open_string *s, uint64_t *bits) {
    struct position {
        uint32_t code;
        qw_dfa_state state;
        uint8_t length, missing;
    } path[QW_MAX_TOKEN_BYTES + 1] = {{.state = s->state}};
    bool takes_non_ascii =
        qw_string_may_take(&s->set, s->state, 0, (qw_char_range){0x80, QW_LAST_CODE_POINT});
    for (size_t at = 0; at < trie->count;) {
        qw_trie_node node = trie->items[at];
        struct position p = path[node.depth];
        if (node.byte < 0x80) {
            p.code = node.byte;
        } else if (p.missing > 0) {
            p.code = p.code << 6 | (node.byte & 0x3fU);
            p.missing--;
        } else {
            if (node.depth == 0 && !takes_non_ascii) return; /* The trie is sorted. */
            p.missing = node.byte >= 0xf0 ? 3 : node.byte >= 0xe0 ? 2 : 1;
            p.code = node.byte & 0x3fU >> p.missing;
        }
        if (p.missing == 0) {
            p.state = qw_dfa_next(s->set.dfa, p.state, p.code);
            if (!qw_string_may_fit(&s->set, p.state, ++p.length)) {
                at = node.next;
                continue;
            }
        }
        if (node.token != QW_NO_TOKEN) bits[node.token / 64] |= (uint64_t)1 << node.token % 64;
        path[node.depth + 1] = p;
        at++;
    }
}

/* Counts the bounds from the current position, and drops a bound that no token is long enough to
 * reach. */
static qw_open_string cache_key(const qw_plain_masks *m, qw_open_string s) {
    s.set.least = s.set.least > s.length ? s.set.least - s.length : 0;
    if (s.set.most != QW_UNBOUNDED) s.set.most -= s.length;
    if (s.set.least == 0 && s.set.most >= m->index->longest_plain + s.set.dfa->longest_distance)
        s.set.most = QW_UNBOUNDED;
    s.length = 0;
    return s;
}

static const uint64_t *automaton_mask(qw_plain_masks *m, qw_open_string s) {
    s = cache_key(m, s);
    for (size_t i = 0; i < QW_CACHED_MASKS; i++) {
        const qw_open_string *key = &m->cache[i].key;
        if (key->set.dfa == s.set.dfa && key->state == s.state && key->set.least == s.set.least &&
            key->set.most == s.set.most)
            return m->cache[i].bits;
    }
    size_t victim = m->next_victim++ % QW_CACHED_MASKS;
    free(m->cache[victim].bits);
    m->cache[victim].key = s;
    m->cache[victim].bits = qw_alloc(m->words, sizeof(uint64_t));
    fill_by_automaton(&m->index->plain, &s, m->cache[victim].bits);
    return m->cache[victim].bits;
}

void qw_plain_masks_fill(qw_plain_masks *m, const qw_open_strings *strings, uint64_t *bits) {
    size_t room = qw_open_strings_room(strings);
    fill_by_length(m, room, bits);
    for (size_t i = 0; i < strings->count && room < m->index->longest_plain; i++) {
        if (!strings->items[i].set.dfa) continue;
        const uint64_t *more = automaton_mask(m, strings->items[i]);
        for (size_t w = 0; w < m->words; w++) bits[w] |= more[w];
    }
}

void qw_plain_masks_free(qw_plain_masks *m) {
    for (size_t i = 0; i < QW_CACHED_MASKS; i++) free(m->cache[i].bits);
}
