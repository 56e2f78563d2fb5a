/* Numbers, UTF-8, the JSON guard and byte-pair merging. */
#include "base/half.h"
#include "base/json.h"
#include "base/units.h"
#include "base/utf8.h"
#include "support/check.h"
#include "text/bpe.h"
#include "text/tokenizer.h"

static void halves_convert_exactly_and_round_to_even(void **state) {
    for (unsigned bits = 0; bits < 0x7c00; bits++) {
        int exponent = (int)(bits >> 10);
        double want = exponent ? ldexp(1024 + (bits & 1023), exponent - 25) : ldexp(bits, -24);
        float value = qw_half_to_float((qw_half)bits);
        CHECK((double)value == want && qw_half_to_float((qw_half)(bits | 0x8000)) == -value);
        CHECK(qw_half_from_float(value) == bits && qw_half_from_float(-value) == (bits | 0x8000));
        if (bits == 0x7bff) break;
        float middle = (value + qw_half_to_float((qw_half)(bits + 1))) / 2;
        CHECK(qw_half_from_float(middle) == bits + bits % 2);
        CHECK(qw_half_from_float(nextafterf(middle, 0)) == bits);
    }
    CHECK(qw_half_from_float(1e9F) == 0x7bff && isnan(qw_half_to_float(qw_half_from_float(NAN))));
}

static void sizes_read_as_people_write_them(void **state) {
    static const char *const GOOD[] = {"1536M", "1.5G",       "1.5 GiB",
                                       "1.5gb", "1610612736", "1572864k"};
    static const char *const BAD[] = {"", "G", "-1", "1X", "nan", "1e30", "1GG", "1 000"};
    size_t size = 0;
    for (size_t i = 0; i < QW_COUNT(GOOD); i++)
        CHECK(qw_parse_size(GOOD[i], &size) && size == 1536 * QW_MIB);
    for (size_t i = 0; i < QW_COUNT(BAD); i++) CHECK(!qw_parse_size(BAD[i], &size));
}

static void repair_is_the_same_in_any_pieces(void **state) {
    static const char BYTES[] = "a\x80\xbf\xc0\xc3\xa9\xe0\xed\xa0\xe2\xf0\x9f\xf4\x90\xff";
    qw_buf whole = {0};
    /* The example of the Unicode standard's section 3.9. */
    qw_utf8_append_repaired(&whole, QW_STR("a\xf1\x80\x80\xe1\x80\xc2z\x80y\x80\xbfx"), true);
    CHECK(qw_str_is(qw_buf_str(&whole), "a\uFFFD\uFFFD\uFFFDz\uFFFDy\uFFFD\uFFFDx"));
    for (uint64_t round = 0, seed = 1; round < 5000; round++) {
        char text[12];
        for (size_t i = 0; i < sizeof text; i++)
            text[i] = BYTES[random_below(&seed, sizeof BYTES - 1)];
        qw_buf_truncate(&whole, 0);
        qw_utf8_append_repaired(&whole, (qw_str){text, sizeof text}, true);
        qw_buf pieces = {0};
        for (size_t end = 1, taken = 0; end <= sizeof text; end++)
            taken += qw_utf8_append_repaired(&pieces, (qw_str){text + taken, end - taken},
                                             end == sizeof text);
        CHECK(qw_str_equal(qw_buf_str(&pieces), qw_buf_str(&whole)) &&
              qw_utf8_valid_prefix(qw_buf_str(&whole)) == whole.size);
        qw_buf_free(&pieces);
    }
    qw_buf_free(&whole);
}

static qw_status parse(qw_str text, size_t max_values) {
    qw_json *json = NULL;
    qw_error err;
    qw_status st = qw_json_parse(text, max_values, &json, &err);
    qw_json_free(json);
    return st;
}

static void json_depth_and_count_are_limited(void **state) {
    for (size_t depth = QW_JSON_MAX_DEPTH; depth <= QW_JSON_MAX_DEPTH + 1; depth++) {
        qw_buf text = {0};
        memset(qw_buf_extend(&text, depth), '[', depth);
        qw_buf_puts(&text, "\"[[[[\\\"[\"");
        memset(qw_buf_extend(&text, depth), ']', depth);
        CHECK((parse(qw_buf_str(&text), 1000) == QW_OK) == (depth == QW_JSON_MAX_DEPTH));
        qw_buf_free(&text);
    }
    CHECK(parse(QW_STR("[1,2,3,\",,,\"]"), 5) == QW_OK &&
          parse(QW_STR("[1,2,3,4,5]"), 5) == QW_INVALID);
    static const char *const BAD[] = {
        "", "{", "{\"a\":1,}", "{'a':1}", "{} x", "\"\xc0\xaf\"", "{\"a\\u0000\":1}", "\"\\"};
    for (size_t i = 0; i < QW_COUNT(BAD); i++) CHECK(parse(qw_str_of(BAD[i]), 100) == QW_INVALID);
}

static void json_strings_keep_every_character(void **state) {
    qw_json *json = NULL;
    qw_error err;
    CHECK_OK(qw_json_parse(
        QW_STR("\xef\xbb\xbf \"\\uD876\\uDC00 \\ud83e. \\udc00 \\\\ud800 \\u0000\"\r\n"), 9, &json,
        &err));
    CHECK(qw_str_equal(qw_json_text(json), QW_STR("\U0002D800 \uFFFD. \uFFFD \\ud800 \0")));
    qw_json_free(json);
}

/* The definition: merge the leftmost pair of the lowest rank until there is none. */
static void merge_plainly(const qw_vocab *vocab, qw_str word, qw_tokens *out) {
    for (size_t i = 0; i < word.size; i++)
        if (vocab->of_byte[(uint8_t)word.data[i]] != QW_NO_TOKEN)
            QW_PUSH(out, vocab->of_byte[(uint8_t)word.data[i]]);
    QW_RESERVE(out, 0);
    for (qw_token *t = out->items;; out->count--) {
        const qw_merge *best = NULL;
        size_t at = 0;
        for (size_t i = 0; i + 1 < out->count; i++) {
            const qw_merge *merge = qw_vocab_merge(vocab, t[i], t[i + 1]);
            if (merge && (!best || merge->rank < best->rank)) best = merge, at = i;
        }
        if (!best) return;
        t[at] = best->result;
        memmove(t + at + 1, t + at + 2, (out->count - at - 2) * sizeof *t);
    }
}

static void make_vocab(qw_vocab *vocab, uint64_t *seed) {
    enum { SIZE = 40 };
    qw_vocab_init(vocab, SIZE, SIZE);
    qw_vocab_add(vocab, 0, QW_STR("a"));
    qw_vocab_add(vocab, 1, QW_STR("b"));
    for (qw_token id = 2; id < SIZE;) {
        /* Doubling the newest token makes some longer than a window's tail. */
        bool doubles = random_below(seed, 3) == 0 && vocab->pieces[id - 1].size < 400;
        qw_buf bytes = {0};
        qw_buf_append(
            &bytes,
            qw_vocab_piece(vocab, doubles ? id - 1 : (qw_token)random_below(seed, (size_t)id)));
        size_t split = bytes.size;
        qw_buf_append(
            &bytes,
            qw_vocab_piece(vocab, doubles ? id - 1 : (qw_token)random_below(seed, (size_t)id)));
        if (qw_vocab_find(vocab, qw_buf_str(&bytes)) == QW_NO_TOKEN) {
            qw_vocab_add(vocab, id++, qw_buf_str(&bytes));
            CHECK(qw_vocab_add_merge(vocab, qw_buf_str(&bytes), split));
        }
        qw_buf_free(&bytes);
    }
}

static void long_words_merge_as_the_definition_says(void **state) {
    for (uint64_t round = 0, seed = 1; round < 40; round++) {
        qw_vocab vocab;
        make_vocab(&vocab, &seed);
        qw_buf word = {0};
        for (size_t size = round % 4 ? 2500 : 20; word.size < size;) {
            qw_str piece = qw_vocab_piece(&vocab, (qw_token)random_below(&seed, vocab.size));
            for (size_t copies = 1 + random_below(&seed, 5); copies > 0 && word.size < size;
                 copies--)
                qw_buf_append(&word, piece);
            if (random_below(&seed, 9) == 0) qw_buf_putc(&word, '?');
        }
        qw_bpe bpe = {.vocab = &vocab};
        qw_tokens got = {0};
        qw_tokens want = {0};
        qw_bpe_encode(&bpe, qw_buf_str(&word), SIZE_MAX, &got);
        merge_plainly(&vocab, qw_buf_str(&word), &want);
        CHECK(got.items && got.count == want.count &&
              memcmp(got.items, want.items, got.count * sizeof(qw_token)) == 0);
        free(got.items);
        free(want.items);
        qw_bpe_free(&bpe);
        qw_buf_free(&word);
        qw_vocab_free(&vocab);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(halves_convert_exactly_and_round_to_even),
        cmocka_unit_test(sizes_read_as_people_write_them),
        cmocka_unit_test(repair_is_the_same_in_any_pieces),
        cmocka_unit_test(json_depth_and_count_are_limited),
        cmocka_unit_test(json_strings_keep_every_character),
        cmocka_unit_test(long_words_merge_as_the_definition_says),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
