#include "engine/goal.h"

/* Whether the first `count` tokens end with too few of an image's to tell it from another. */
static bool splits_image_id(const qw_key *key, size_t count) {
    size_t of_image = 0;
    while (of_image < qw_min(count, QW_IMAGE_ID_TOKENS) &&
           qw_token_is_image(key->tokens.items[count - 1 - of_image]))
        of_image++;
    return of_image > 0 && of_image < QW_IMAGE_ID_TOKENS;
}

size_t qw_goal_covered(qw_goal goal, const qw_key *known, size_t length, size_t agreement) {
    const qw_key *prompt = goal.key;
    size_t offset = qw_offset_of(known, length);
    if (length == 0 || offset > agreement) return 0;
    size_t covered = qw_key_tokens_within(prompt, offset);
    if (qw_offset_of(prompt, covered) != offset || covered > goal.deepest ||
        length + prompt->tokens.count - covered > goal.max_tokens ||
        splits_image_id(prompt, covered))
        return 0;
    if (goal.exact && (covered != length || memcmp(known->tokens.items, prompt->tokens.items,
                                                   length * sizeof(qw_token)) != 0))
        return 0;
    return covered;
}

qw_divergence qw_find_divergence(const qw_key *prompt, size_t start, const qw_key *known) {
    size_t agreement = qw_key_agreement(prompt, start, known);
    qw_divergence d = {.token = qw_key_tokens_within(prompt, start + agreement)};
    d.broke = agreement < known->bytes.size && start + agreement < prompt->bytes.size;
    size_t first =
        qw_key_tokens_within(known, qw_max(qw_offset_of(prompt, d.token), start) - start);
    d.known_count = d.broke ? qw_min(QW_DIVERGENCE_TOKENS, known->tokens.count - first) : 0;
    memcpy(d.known, known->tokens.items + first, d.known_count * sizeof *d.known);
    return d;
}

qw_divergence qw_find_stored_divergence(qw_store *store, const qw_key *prompt, size_t known_bytes) {
    qw_divergence d = {0};
    qw_checkpoint nearest;
    if (!qw_store_find_nearest(store, prompt, &nearest) || nearest.end_byte <= known_bytes)
        return d;
    qw_key known = qw_key_make(prompt->spelling, 0);
    qw_error ignored; /* The store has logged it. */
    if (qw_store_read_key(store, &nearest, &known, &ignored) == QW_OK)
        d = qw_find_divergence(prompt, nearest.first_byte, &known);
    qw_key_free(&known);
    return d;
}
