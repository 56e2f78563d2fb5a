#include "text/bpe.h"

#include <stdlib.h>

enum { REACH_UNKNOWN, REACHABLE, UNREACHABLE };

/* A long word is merged a window at a time. A window's last tokens are merged again with the
 * next window, because the bytes that follow may change them. */
enum { WINDOW_BYTES = 1024, TAIL_BYTES = 256 };

#define NO_SYMBOL UINT32_MAX

typedef struct qw_symbol {
    qw_token token;
    uint32_t previous, next;
    const qw_merge *merge; /* With the next symbol, or NULL. */
} qw_symbol;

static void heap_push(qw_bpe *bpe, uint64_t key) {
    QW_PUSH(&bpe->heap, key);
    uint64_t *heap = bpe->heap.items;
    size_t at = bpe->heap.count - 1;
    for (; at > 0 && heap[(at - 1) / 2] > key; at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = key;
}

static uint64_t heap_pop(qw_bpe *bpe) {
    uint64_t *heap = bpe->heap.items;
    uint64_t least = heap[0];
    size_t count = --bpe->heap.count;
    size_t at = 0;
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[count] <= heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = heap[count];
    return least;
}

/* Queues the merge of a symbol with the next: lowest rank first, then leftmost. */
static void propose(qw_bpe *bpe, uint32_t at) {
    qw_symbol *s = &bpe->symbols.items[at];
    s->merge = s->next == NO_SYMBOL
                   ? NULL
                   : qw_vocab_merge(bpe->vocab, s->token, bpe->symbols.items[s->next].token);
    if (s->merge) heap_push(bpe, (uint64_t)s->merge->rank << 32 | at);
}

static void merge_bytes(qw_bpe *bpe, qw_str bytes, qw_tokens *out) {
    QW_RESERVE(&bpe->symbols, bytes.size);
    qw_symbol *symbols = bpe->symbols.items;
    uint32_t count = 0;
    for (size_t i = 0; i < bytes.size; i++) {
        qw_token token = bpe->vocab->of_byte[(uint8_t)bytes.data[i]];
        if (token == QW_NO_TOKEN) continue;
        symbols[count] = (qw_symbol){token, count - 1, count + 1, NULL};
        count++;
    }
    if (count == 0) return;
    symbols[count - 1].next = NO_SYMBOL;
    for (uint32_t at = 0; at < count; at++) propose(bpe, at);
    while (bpe->heap.count > 0) {
        uint64_t key = heap_pop(bpe);
        uint32_t at = (uint32_t)key;
        qw_symbol *s = &symbols[at];
        if (!s->merge || s->merge->rank != key >> 32) continue;
        qw_symbol *gone = &symbols[s->next];
        s->token = s->merge->result;
        s->next = gone->next;
        gone->merge = NULL;
        if (s->next != NO_SYMBOL) symbols[s->next].previous = at;
        propose(bpe, at);
        if (s->previous != NO_SYMBOL) propose(bpe, s->previous);
    }
    for (uint32_t at = 0; at != NO_SYMBOL; at = symbols[at].next) QW_PUSH(out, symbols[at].token);
}

/* Whether merging the bytes of both tokens gives the same two back. A run of tokens is the BPE of
 * its bytes exactly when each adjacent pair passes this test, so windows give the exact result. */
static bool stay_apart(qw_bpe *bpe, qw_token left, qw_token right) {
    qw_buf bytes = {0};
    qw_tokens again = {0};
    qw_buf_append(&bytes, qw_vocab_piece(bpe->vocab, left));
    qw_buf_append(&bytes, qw_vocab_piece(bpe->vocab, right));
    merge_bytes(bpe, qw_buf_str(&bytes), &again);
    bool same = again.count == 2 && again.items[0] == left;
    free(again.items);
    qw_buf_free(&bytes);
    return same;
}

/* Pops tokens, down to `floor`, until they cover `bytes`. Returns the bytes that they cover. */
static size_t take_back(const qw_bpe *bpe, qw_tokens *out, size_t floor, size_t bytes) {
    size_t taken = 0;
    while (out->count > floor && taken < bytes)
        taken += qw_vocab_piece(bpe->vocab, out->items[--out->count]).size;
    return taken;
}

/* Every byte of the word has a token. Results are reused when a window or a boundary repeats. */
static void merge_windows(qw_bpe *bpe, qw_str word, size_t max_tokens, qw_tokens *out) {
    size_t first = out->count;
    size_t window_bytes = WINDOW_BYTES;
    qw_str window = QW_STR("");
    qw_tokens merged = {0};
    qw_token sound_boundary[2] = {QW_NO_TOKEN, QW_NO_TOKEN};
    for (size_t at = 0; at < word.size && out->count <= max_tokens;) {
        qw_str next = qw_str_slice(word, at, qw_min(word.size, at + window_bytes));
        if (!qw_str_equal(next, window)) {
            merged.count = 0;
            merge_bytes(bpe, next, &merged);
            window = next;
        }
        if (out->count > first && merged.count > 0) {
            qw_token boundary[2] = {out->items[out->count - 1], merged.items[0]};
            if (memcmp(boundary, sound_boundary, sizeof boundary) != 0 &&
                !stay_apart(bpe, boundary[0], boundary[1])) {
                at -= take_back(bpe, out, first, window_bytes);
                window_bytes *= 4;
                continue;
            }
            memcpy(sound_boundary, boundary, sizeof boundary);
        }
        size_t floor = out->count + 1;
        qw_tokens_append(out, merged.items, merged.count);
        at += next.size;
        if (at < word.size) at -= take_back(bpe, out, floor, TAIL_BYTES);
    }
    free(merged.items);
}

static void encode_long_word(qw_bpe *bpe, qw_str word, size_t max_tokens, qw_tokens *out) {
    char *kept = qw_realloc(NULL, word.size, 1);
    size_t size = 0;
    for (size_t i = 0; i < word.size; i++)
        if (bpe->vocab->of_byte[(uint8_t)word.data[i]] != QW_NO_TOKEN) kept[size++] = word.data[i];
    merge_windows(bpe, (qw_str){kept, size}, max_tokens, out);
    free(kept);
}

void qw_bpe_encode(qw_bpe *bpe, qw_str word, size_t max_tokens, qw_tokens *out) {
    if (word.size > WINDOW_BYTES) {
        encode_long_word(bpe, word, max_tokens, out);
        return;
    }
    /* Most words are one token, and one look-up replaces their merges. */
    qw_token whole = qw_vocab_find(bpe->vocab, word);
    atomic_uchar *reach = whole == QW_NO_TOKEN ? NULL : &bpe->vocab->reachable[whole];
    if (reach && (bpe->vocab->takes_whole_words ||
                  atomic_load_explicit(reach, memory_order_relaxed) == REACHABLE)) {
        QW_PUSH(out, whole);
        return;
    }
    size_t first = out->count;
    merge_bytes(bpe, word, out);
    if (!reach) return;
    bool reached = out->count == first + 1 && out->items[first] == whole;
    atomic_store_explicit(reach, reached ? REACHABLE : UNREACHABLE, memory_order_relaxed);
}

void qw_bpe_free(qw_bpe *bpe) {
    free(bpe->symbols.items);
    free(bpe->heap.items);
}
