/* Finding the deepest known point of a prompt, and bringing the live sequence there. */
#include <stdlib.h>

#include "engine/kv_codec.h"
#include "engine/live.h"

enum { SIBLING_TRIES = 4 };

static size_t offset_of(const qw_key *key, size_t token) {
    return key->points.items[token].offset;
}

/* Whether the goal can go on from the first `length` tokens of `known`, whose bytes agree with it
 * up to `agreement`. If so, *prompt_tokens is how many of its own tokens those stand for. */
static bool leads_to(qw_goal goal, const qw_key *known, size_t length, size_t agreement,
                     size_t *prompt_tokens) {
    const qw_key *prompt = goal.key;
    size_t offset = offset_of(known, length);
    if (length == 0 || offset > agreement) return false;
    size_t covered = qw_key_tokens_within(prompt, offset);
    if (offset_of(prompt, covered) != offset || covered > goal.deepest ||
        length + prompt->tokens.count - covered > goal.max_tokens)
        return false;
    if (goal.exact && (covered != length || memcmp(known->tokens.items, prompt->tokens.items,
                                                   length * sizeof(qw_token)) != 0))
        return false;
    *prompt_tokens = covered;
    return true;
}

static qw_resumption from_memory(const qw_live *live, qw_goal goal) {
    qw_resumption r = {.origin = QW_FROM_NOTHING};
    /* Rounded rows whose checkpoints are gone could never be saved again. */
    if (!live->store || live->lossy_tokens > qw_path_end(&live->path)) return r;
    size_t agreement = qw_key_agreement(goal.key, 0, &live->key);
    if (live->has_state &&
        leads_to(goal, &live->key, qw_live_length(live), agreement, &r.prompt_tokens))
        r.origin = QW_FROM_LIVE;
    else if (leads_to(goal, &live->key, live->undo_tokens, agreement, &r.prompt_tokens))
        r.origin = QW_FROM_UNDO;
    return r;
}

/* How many checkpoints of the path the back end already holds. */
static size_t shared_with(const qw_live *live, const qw_path *path) {
    size_t shared = 0;
    while (shared < qw_min(path->count, live->path.count) &&
           qw_digest_equal(path->items[shared].id, live->path.items[shared].id))
        shared++;
    return shared;
}

/* The best that memory or the index offers. `path` is only filled for QW_FROM_DISK. */
static qw_resumption choose(const qw_live *live, qw_goal goal, qw_path *path) {
    qw_resumption r = from_memory(live, goal);
    if (!live->store) return r;
    qw_store_find(live->store, goal.key, r.prompt_tokens, goal.deepest, path);
    if (path->count == 0) return r;
    r.origin = QW_FROM_DISK;
    r.checkpoint = path->items[path->count - 1];
    r.prompt_tokens = qw_key_tokens_within(goal.key, r.checkpoint.end_byte);
    r.read_bytes = r.checkpoint.snapshot_bytes;
    for (size_t i = shared_with(live, path); i < path->count; i++)
        r.read_bytes += path->items[i].segment_bytes;
    return r;
}

qw_resumption qw_live_estimate(const qw_live *live, qw_goal goal) {
    qw_path path = {0};
    qw_resumption r = choose(live, goal, &path);
    free(path.items);
    return r;
}

/* Appends a checkpoint's tokens to a key. */
static bool read_tokens(const qw_live *live, const qw_checkpoint *checkpoint, qw_key *key) {
    qw_tokens tokens = {0};
    qw_error ignored; /* The store has logged it. */
    bool sound = qw_store_read_tokens(live->store, checkpoint->id, &tokens, &ignored) == QW_OK &&
                 tokens.count == checkpoint->end_token - checkpoint->first_token;
    for (size_t i = 0; i < tokens.count; i++)
        sound &= tokens.items[i] >= 0 && (size_t)tokens.items[i] < key->spelling.vocab;
    if (sound) qw_key_append(key, tokens.items, tokens.count);
    free(tokens.items);
    return sound;
}

static qw_key empty_key(const qw_live *live) {
    return qw_key_make(live->key.spelling, live->key.points.items[0].hash);
}

/* The index only compared hashes. This reads the path's tokens and compares their bytes. */
static bool spells_goal(const qw_live *live, qw_goal goal, const qw_path *path, qw_key *stored) {
    size_t shared = shared_with(live, path);
    qw_store_expect(live->store, path->items + shared, path->count - shared);
    qw_key_append(stored, live->key.tokens.items, shared ? path->items[shared - 1].end_token : 0);
    for (size_t i = shared; i < path->count; i++)
        if (!read_tokens(live, &path->items[i], stored)) return false;
    size_t covered = 0;
    return stored->bytes.size == path->items[path->count - 1].end_byte &&
           leads_to(goal, stored, stored->tokens.count, qw_key_agreement(goal.key, 0, stored),
                    &covered);
}

typedef struct {
    qw_backend *backend;
    size_t end_token;
    size_t layers; /* Of the state, imported so far. */
    size_t lossy_tokens;
    qw_half *block;
    bool malformed;
    size_t segment_start;
    size_t first_mtp_row, mtp_end; /* The latest run of valid rows. */
    bool has_mtp_output;
} importer;

static void import_rows(importer *in, size_t count, const void *rows) {
    in->malformed |= count == 0 || in->backend->length + count > in->end_token;
    if (!in->malformed) in->backend->ops->import_kv(in->backend, count, rows);
}

static void import_kv(importer *in, qw_kv_codec codec, const qw_slice *slice) {
    if (codec.bits == 16) {
        size_t row_bytes = qw_kv_encoded_bytes(codec, 1);
        import_rows(in, slice->size % row_bytes ? 0 : slice->size / row_bytes, slice->data);
        return;
    }
    if (!in->block) in->block = qw_alloc(QW_KV_BLOCK_ROWS * codec.channels, sizeof *in->block);
    for (size_t at = 0; at < slice->size && !in->malformed;
         at += qw_kv_encoded_bytes(codec, QW_KV_BLOCK_ROWS))
        import_rows(in,
                    qw_kv_decode_block(codec, (const uint8_t *)slice->data + at, slice->size - at,
                                       in->block),
                    in->block);
    in->lossy_tokens = in->backend->length;
}

/* Sections of another size are those of another MTP layer, and are passed over. */
static void import_mtp(importer *in, const qw_slice *slice) {
    qw_backend *backend = in->backend;
    size_t row_bytes = qw_shape_mtp_row_bytes(backend->shape);
    size_t first = in->segment_start + slice->offset / row_bytes;
    size_t count = slice->size / row_bytes;
    if (slice->tag == QW_TAG_MTP_OUTPUT && slice->size == backend->shape->hidden * sizeof(float)) {
        backend->mtp->import_output(backend, slice->data);
        in->has_mtp_output = true;
    }
    if (slice->tag != QW_TAG_MTP_ROWS || slice->size % row_bytes || first + count > backend->length)
        return;
    backend->mtp->import_rows(backend, first, count, slice->data);
    if (first != in->mtp_end) in->first_mtp_row = first;
    in->mtp_end = first + count;
}

static void import_slice(void *context, const qw_slice *slice) {
    importer *in = context;
    const qw_shape *shape = in->backend->shape;
    qw_kv_codec codec = {qw_kv_bits_of(slice->tag), qw_shape_kv_row_bytes(shape) / sizeof(qw_half)};
    if (codec.bits && slice->offset == 0) in->segment_start = in->backend->length;
    if (codec.bits && codec.channels) import_kv(in, codec, slice);
    if (in->backend->mtp) import_mtp(in, slice);
    size_t layer_bytes = qw_shape_layer_state_bytes(shape);
    for (size_t at = 0; slice->tag == QW_TAG_STATE && at < slice->size; at += layer_bytes) {
        in->malformed |=
            in->layers == qw_shape_delta_layers(shape) || slice->size - at < layer_bytes;
        if (in->malformed) return;
        in->backend->ops->import_state(in->backend, in->layers++, (const char *)slice->data + at);
    }
}

/* Loads the path, whose tokens are `stored`. After a failure the verified segments stay, so that
 * the next try need not read them again. */
static bool load(qw_live *live, const qw_path *path, const qw_key *stored) {
    qw_backend *backend = live->backend;
    const qw_shape *shape = backend->shape;
    size_t shared = shared_with(live, path);
    size_t kept = shared ? path->items[shared - 1].end_token : 0;
    importer in = {.backend = backend, .end_token = qw_path_end(path)};
    qw_error ignored; /* The store logs what it finds. */
    if (backend->ops->reserve(backend, in.end_token, &ignored) != QW_OK) return false;
    qw_live_cut(live, kept);
    in.first_mtp_row = live->first_mtp_row;
    in.mtp_end = kept;
    size_t verified = 0;
    qw_status st =
        qw_store_restore(live->store, path->items + shared, path->count - shared,
                         path->items[path->count - 1].id, import_slice, &in, &verified, &ignored);
    free(in.block);
    /* Without attention layers, rows are empty and only their number counts. */
    if (qw_shape_kv_row_bytes(shape) == 0)
        backend->ops->import_kv(backend, in.end_token - kept, &in);
    bool whole = st == QW_OK && !in.malformed && backend->length == in.end_token &&
                 in.layers == qw_shape_delta_layers(shape);
    size_t end = verified ? path->items[shared + verified - 1].end_token : kept;
    if (!whole && (st == QW_OK || in.malformed || backend->length < end)) {
        verified = 0;
        end = kept;
    }
    backend->ops->cut(backend, end);
    qw_key_append(&live->key, stored->tokens.items + kept, end - kept);
    QW_APPEND(&live->path, path->items + shared, verified);
    live->lossy_tokens = qw_max(live->lossy_tokens, qw_min(in.lossy_tokens, end));
    live->first_mtp_row = in.mtp_end < end ? end : qw_min(in.first_mtp_row, end + 1);
    if (whole && !in.has_mtp_output) live->first_mtp_row = end + 1;
    live->has_state = whole;
    return whole;
}

static bool restore(qw_live *live, qw_goal goal, const qw_path *path) {
    qw_key stored = empty_key(live);
    bool restored = spells_goal(live, goal, path, &stored);
    if (restored) {
        QW_PUSH(&live->wanted, path->items[path->count - 1].id);
        qw_live_pin(live);
        qw_live_retire(live, QW_SAVE_TIP, live->policy.min_gain);
        live->wanted.count--;
        restored = load(live, path, &stored);
    }
    qw_key_free(&stored);
    return restored;
}

qw_resumption qw_live_resume(qw_live *live, qw_goal goal) {
    if (live->store) qw_store_check_path(live->store, &live->path);
    qw_path path = {0};
    qw_resumption r = choose(live, goal, &path);
    for (size_t tries = 1; r.origin == QW_FROM_DISK && !restore(live, goal, &path); tries++) {
        qw_store_avoid(live->store, r.checkpoint.id);
        /* A rescan may offer a bad file again, so in the end every try is shallower than the last.
         */
        if (tries >= SIBLING_TRIES) goal.deepest = r.prompt_tokens - 1;
        r = choose(live, goal, &path);
    }
    free(path.items);
    if (r.origin == QW_FROM_UNDO) qw_live_undo(live);
    if (r.origin == QW_FROM_NOTHING) {
        qw_live_retire(live, QW_SAVE_TIP, live->policy.min_gain);
        qw_live_reset(live);
    }
    live->tip_may_match = true;
    qw_live_pin(live);
    return r;
}

/* `known` starts at `start` in the prompt, and the two agree up to there. */
static qw_divergence compare(const qw_key *prompt, size_t start, const qw_key *known) {
    size_t agreement = qw_key_agreement(prompt, start, known);
    qw_divergence d = {.token = qw_key_tokens_within(prompt, start + agreement)};
    d.broke = agreement < known->bytes.size && start + agreement < prompt->bytes.size;
    size_t first = qw_key_tokens_within(known, qw_max(offset_of(prompt, d.token), start) - start);
    d.known_count = d.broke ? qw_min(QW_DIVERGENCE_TOKENS, known->tokens.count - first) : 0;
    memcpy(d.known, known->tokens.items + first, d.known_count * sizeof *d.known);
    return d;
}

qw_divergence qw_live_divergence(const qw_live *live, const qw_key *prompt) {
    if (!live->store) return (qw_divergence){0};
    qw_divergence best = compare(prompt, 0, &live->key);
    qw_checkpoint nearest;
    if (!qw_store_find_nearest(live->store, prompt, &nearest) ||
        nearest.end_byte <= offset_of(prompt, best.token))
        return best;
    qw_key known = empty_key(live);
    if (read_tokens(live, &nearest, &known)) {
        qw_divergence stored = compare(prompt, nearest.first_byte, &known);
        if (stored.token > best.token) best = stored;
    }
    qw_key_free(&known);
    return best;
}
