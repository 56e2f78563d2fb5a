/* The token cache against the tokenizer itself. */
#include <stdlib.h>

#include "prompt/prompt.h"
#include "support/check.h"

enum { TEXTS = 40, SMALL_BYTES = 8000, LARGE_BYTES = 1000000 };

static int open_tokenizer(void **state) {
    qw_error err;
    qw_tokenizer *tokenizer = NULL;
    if (qw_tokenizer_random(&tokenizer, &err) != QW_OK) return 1;
    tokenizer->nfc = true;
    *state = tokenizer;
    return 0;
}

static int close_tokenizer(void **state) {
    qw_tokenizer_free(*state);
    return 0;
}

/* The accent is a character of its own, which only normalisation joins to its letter. */
static void encode_and_compare(const qw_tokenizer *tokenizer, qw_token_cache *cache, uint64_t epoch,
                               size_t number, bool verbatim) {
    qw_buf text = {0};
    for (size_t i = 0; i <= number % 7; i++) qw_buf_printf(&text, "the cafe\u0301 %zu ", number);
    qw_encoding how = {.verbatim = verbatim, .max_tokens = SIZE_MAX};
    qw_tokens want = {0};
    qw_tokens got = {0};
    qw_error err;
    QW_PUSH(&want, 1);
    QW_PUSH(&got, 1);
    assert_int_equal(qw_tokenizer_encode(tokenizer, qw_buf_str(&text), how, &want, &err), QW_OK);
    assert_int_equal(qw_token_cache_encode(cache, epoch, qw_buf_str(&text), how, &got, &err),
                     QW_OK);
    assert_int_equal(got.count, want.count);
    assert_memory_equal(got.items, want.items, want.count * sizeof(qw_token));
    how.max_tokens = want.count - 2;
    got.count = 0;
    assert_int_equal(qw_token_cache_encode(cache, epoch, qw_buf_str(&text), how, &got, &err),
                     QW_OVERFLOW);
    free(got.items);
    free(want.items);
    qw_buf_free(&text);
}

static void equals_the_tokenizer_within_its_bound(void **state) {
    qw_token_cache *cache = qw_token_cache_create(*state, SMALL_BYTES);
    uint64_t seed = 1;
    for (size_t i = 0; i < 1000; i++) {
        uint64_t draw = qw_random_next(&seed);
        encode_and_compare(*state, cache, 1, draw / 2 % TEXTS, draw % 2);
        assert_in_range(qw_token_cache_get_stats(cache).held_bytes, 1, SMALL_BYTES);
    }
    qw_token_cache_free(cache);
}

static void alternating_texts_are_tokenized_once(void **state) {
    qw_token_cache *cache = qw_token_cache_create(*state, LARGE_BYTES);
    for (size_t i = 0; i < TEXTS; i++) encode_and_compare(*state, cache, 1, i, false);
    size_t encoded = qw_token_cache_get_stats(cache).encoded_bytes;
    assert_true(encoded > 0);
    for (size_t i = 0; i < TEXTS; i++) encode_and_compare(*state, cache, 1, i, false);
    assert_int_equal(qw_token_cache_get_stats(cache).encoded_bytes, encoded);
    qw_token_cache_free(cache);
}

static void holds_nothing_from_before_a_clear(void **state) {
    qw_token_cache *cache = qw_token_cache_create(*state, LARGE_BYTES);
    encode_and_compare(*state, cache, 1, 0, false);
    qw_token_cache_advance(cache, 2);
    encode_and_compare(*state, cache, 1, 1, false);
    assert_int_equal(qw_token_cache_get_stats(cache).held_bytes, 0);
    encode_and_compare(*state, cache, 2, 1, false);
    qw_token_cache_advance(cache, 2);
    assert_true(qw_token_cache_get_stats(cache).held_bytes > 0);
    qw_token_cache_free(cache);
}

/* Some parts are the same text as a control token, or differ only in being the model's own. */
static qw_prompt prompt_of(const qw_tokenizer *tokenizer, const size_t *parts, size_t count) {
    static const char *const WORDS[] = {"the", " then", "\n", "e\xcc\x81", "<|im_end|>", "in", ""};
    qw_prompt p = {.tokenizer = tokenizer};
    for (size_t i = 0; i < count; i++) {
        qw_str text = qw_str_of(WORDS[parts[i] % QW_COUNT(WORDS)]);
        switch (parts[i] / QW_COUNT(WORDS)) {
        case 0: qw_prompt_put_generated(&p, text); break;
        case 1: qw_prompt_put_markup(&p, parts[i] % 2 ? "<|im_end|>" : "<|im_start|>"); break;
        case 2: qw_prompt_mark(&p, QW_SAVE_HUMAN); break;
        default: qw_prompt_put_text(&p, text);
        }
        qw_prompt_begin_region(&p, i);
    }
    return p;
}

static void earlier_prompts_change_no_token_of_the_next(void **state) {
    enum { PARTS = 24, KINDS = 28 };
    qw_error err;
    const qw_tokenizer *tokenizer = *state;
    qw_token_cache *kept = qw_token_cache_create(tokenizer, LARGE_BYTES);
    qw_token_cache *none = qw_token_cache_create(tokenizer, 0);
    size_t parts[PARTS] = {0};
    uint64_t seed = 1;
    for (size_t round = 0; round < 5000; round++) {
        parts[qw_random_next(&seed) % PARTS] = qw_random_next(&seed) % KINDS;
        size_t count = PARTS - qw_random_next(&seed) % 4;
        qw_prompt got = prompt_of(tokenizer, parts, count);
        qw_prompt want = prompt_of(tokenizer, parts, count);
        CHECK_OK(qw_prompt_tokenize(&got, kept, SIZE_MAX, &err));
        CHECK_OK(qw_prompt_tokenize(&want, none, SIZE_MAX, &err));
        CHECK(got.tokens.count == want.tokens.count);
        for (size_t i = 0; i < got.tokens.count; i++)
            CHECK(got.tokens.items[i] == want.tokens.items[i]);
        for (size_t i = 0; i < count; i++)
            CHECK(got.regions.items[i].place.token == want.regions.items[i].place.token);
        for (size_t i = 0; i < got.save_points.count; i++)
            CHECK(got.save_points.items[i].place.token == want.save_points.items[i].place.token);
        qw_prompt_free(&got);
        qw_prompt_free(&want);
    }
    qw_token_cache_free(none);
    qw_token_cache_free(kept);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(equals_the_tokenizer_within_its_bound),
        cmocka_unit_test(alternating_texts_are_tokenized_once),
        cmocka_unit_test(earlier_prompts_change_no_token_of_the_next),
        cmocka_unit_test(holds_nothing_from_before_a_clear),
    };
    return cmocka_run_group_tests(tests, open_tokenizer, close_tokenizer);
}
