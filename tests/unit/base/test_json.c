/* The JSON writer and parser, checked against json-c alone. */
#include <math.h>
#include <stdlib.h>

#include "base/json.h"
#include "support/check.h"

/* Writes a random value, and returns the same value as a tree. The texts end in the characters that
 * the writer looks at to place its commas. */
static qw_json *write_random(qw_buf *out, const char *key, size_t depth, uint64_t *seed) {
    static const char *const TEXTS[] = {"", "a{", "[", "b:", "c ", "\n", "\"\\", "\x01é"};
    uint64_t bits = qw_random_next(seed);
    const char *text = TEXTS[(bits >> 8) % QW_COUNT(TEXTS)];
    size_t kind = bits % (depth < 4 ? 7 : 4);
    switch (kind) {
    case 0: qw_json_put_number(out, key, (double)NAN); return NULL;
    case 1: qw_json_put_bool(out, key, *text); return json_object_new_boolean(*text != 0);
    case 2:
        qw_json_put_size(out, key, bits >> 8);
        return json_object_new_int64((int64_t)(bits >> 8));
    case 3: qw_json_put_string(out, key, text); return json_object_new_string(text);
    default: break;
    }
    bool is_array = kind == 4;
    qw_json *tree = is_array ? json_object_new_array() : json_object_new_object();
    (is_array ? qw_json_begin_array : qw_json_begin_object)(out, key);
    for (size_t i = 0; i < (bits >> 16) % QW_COUNT(TEXTS); i++) {
        qw_json *child = write_random(out, is_array ? NULL : TEXTS[i], depth + 1, seed);
        if (is_array)
            json_object_array_add(tree, child);
        else
            json_object_object_add(tree, TEXTS[i], child);
    }
    (is_array ? qw_json_end_array : qw_json_end_object)(out);
    return tree;
}

static void random_values_read_back_and_their_memory_is_not_underestimated(void **state) {
    for (uint64_t round = 0, seed = 1; round < 500; round++) {
        qw_buf text = {0};
        qw_json *written = write_random(&text, NULL, 0, &seed);
        qw_json *parsed = NULL;
        qw_error err;
        CHECK(qw_json_parse(qw_buf_str(&text), SIZE_MAX, &parsed, &err) == QW_OK);
        CHECK(json_object_equal(written, parsed));
        CHECK(qw_json_estimate_tree_bytes(qw_buf_str(&text)) >= qw_json_tree_bytes(parsed));
        qw_json_free(parsed);
        qw_json_free(written);
        qw_buf_free(&text);
    }
}

static void raw_text_gets_its_commas_despite_trailing_space(void **state) {
    qw_buf out = {0};
    qw_buf_puts(&out, "data: ");
    qw_json_begin_object(&out, NULL);
    qw_json_put_raw(&out, "a", QW_STR("{} \n"));
    qw_json_put_raw(&out, NULL, QW_STR("\"b\":1,\"c\":2"));
    qw_json_put_decimal(&out, "d", 0.5, 3);
    qw_json_end_object(&out);
    assert_string_equal(out.data, "data: {\"a\":{},\"b\":1,\"c\":2,\"d\":0.500}");
    qw_buf_free(&out);
}

/* Such strings bypass json-c, which is the oracle here. */
static void long_strings_parse_as_short_ones_do(void **state) {
    static const char *const FORMS[] = {"\"@\"",
                                        "[\"@\",\"a@\" ,{\"@\" :\"@é\"}]",
                                        "{\"a\":\"@\",\"a\":\"@2\",\"b\":\"@\\n\"}",
                                        "[\"@\",\"@\",x]",
                                        "[x,\"@\"]",
                                        "[\"@\" \"@\"]",
                                        "[\"@"};
    for (size_t i = 0; i < QW_COUNT(FORMS); i++) {
        qw_buf text = {0};
        for (const char *c = FORMS[i]; *c; c++)
            for (size_t j = 0; j < (*c == '@' ? 5000 + i : 1); j++)
                qw_buf_putc(&text, (char)(*c == '@' ? 'A' + (int)(j % 26) : *c));
        json_tokener *oracle = json_tokener_new();
        qw_json *want = json_tokener_parse_ex(oracle, text.data, (int)text.size);
        char *place = qw_format("byte %zu:", json_tokener_get_parse_end(oracle));
        qw_json *got = NULL;
        qw_error err;
        CHECK((qw_json_parse(qw_buf_str(&text), SIZE_MAX, &got, &err) == QW_OK) == (want != NULL));
        CHECK(want ? json_object_equal(got, want) : strstr(err.message, place) != NULL);
        free(place);
        json_tokener_free(oracle);
        qw_json_free(want);
        qw_json_free(got);
        qw_buf_free(&text);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_values_read_back_and_their_memory_is_not_underestimated),
        cmocka_unit_test(long_strings_parse_as_short_ones_do),
        cmocka_unit_test(raw_text_gets_its_commas_despite_trailing_space),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
