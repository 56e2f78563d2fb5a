/* The types that a call's arguments get. */
#include "grammar/schema.h"
#include "parsing.h"

static void expect_argument(const char *key, const char *text, const char *json) {
    char *output = qw_format(CALL(ARG("%s", "%s")), key, text);
    char *want = qw_format("C[f{\"%s\": %s}]calls", key, json);
    expect_reply(output, want);
    free(output);
    free(want);
}

static void values_take_the_schemas_types(void **state) {
    expect_argument("text", "12", "\"12\"");
    expect_argument("level", "2", "\"2\"");
    expect_argument("count", " 12 ", "12");
    expect_argument("count", "NaN", "\"NaN\"");
    expect_argument("count", "twelve", "\"twelve\"");
    expect_argument("count", "123456789012345678901234", "123456789012345678901234");
    expect_argument("either", "12", "12");
    expect_argument("either", "007", "\"007\"");
    expect_argument("either", "1.5", "\"1.5\"");
    expect_argument("either", "[\"two\nlines\"]", "[\"two\\nlines\"]");
    expect_argument("linked", "None", "null");
    expect_argument("linked", "True", "true");
    expect_argument("linked", "FALSE", "false");
    expect_argument("loop", "[1]", "[1]");
    expect_argument("unknown", "x y", "\"x y\"");
}

static void whole_numbers_become_integers_where_the_schema_asks(void **state) {
    expect_argument("count", "10.0", "10");
    expect_argument("count", "1e3", "1000");
    expect_argument("count", "-2.50E+1", "-25");
    expect_argument("count", "1200e-2", "12");
    expect_argument("count", "0.0", "0");
    expect_argument("count", "+3", "3");
    expect_argument("count", "9007199254740993.0", "9007199254740993");
    expect_argument("count", "1e22", "10000000000000000000000");
    expect_argument("count", "2.5", "2.5");
    expect_argument("either", "4.0", "4");
    expect_argument("ratio", "10.0", "10.0");
    expect_argument("text", "10.0", "\"10.0\"");
    expect_argument("rows", "[{\"n\": 2.0, \"x\": 2.0}]", "[{\"n\": 2, \"x\": 2.0}]");
}

/* The expected values are those of json.dumps(ast.literal_eval(text), ensure_ascii=False). */
static void python_literals_are_read_where_a_string_would_not_fit(void **state) {
    expect_argument("list", "['a', \"it's\", 'say \"hi\"']",
                    "[\"a\", \"it's\", \"say \\\"hi\\\"\"]");
    expect_argument("list", "['it\\'s', '\\x41\\u00e9\\U0001F600\\101', '\\d\\\\', 'a\\nb']",
                    "[\"it's\", \"Aé😀A\", \"\\\\d\\\\\", \"a\\nb\"]");
    expect_argument("list", "[r'\\n\\'', '''a'b\nc''', '']", "[\"\\\\n\\\\'\", \"a'b\\nc\", \"\"]");
    expect_argument("list", "((1, 2), (3,), (), [.5, 5., 1_000,],)",
                    "[[1, 2], [3], [], [0.5, 5.0, 1000]]");
    expect_argument("map", "{'a': {'b': [True, None]}, 'True': 'None', 1: False}",
                    "{\"a\": {\"b\": [true, null]}, \"True\": \"None\", \"1\": false}");
}

static void other_spellings_with_one_meaning_are_read(void **state) {
    expect_argument("map", "{depth: 2, \"on\": true,}", "{\"depth\": 2, \"on\": true}");
    expect_argument("list", "\"[1, 2]\"", "[1, 2]");
    expect_argument("count", "\"20\"", "20");
    expect_argument("linked", "'true'", "true");
}

static void other_text_stays_a_string(void **state) {
    static const char *const TEXTS[] = {"['a'", "['a' 'b']", "[a]",   "[1 2]",  "(1)",
                                        "[,]",  "{'a'}",     "[nan]", "[f(1)]", "['a'] or so"};
    for (size_t i = 0; i < QW_COUNT(TEXTS); i++) {
        char *json = qw_format("\"%s\"", TEXTS[i]);
        expect_argument("list", TEXTS[i], json);
        free(json);
    }
    expect_argument("text", "['a']", "\"['a']\"");
    expect_argument("either", "['a']", "\"['a']\"");
    expect_argument("text", "\"a\"", "\"\\\"a\\\"\"");
}

static void only_a_declared_default_is_a_default(void **state) {
    qw_json *schema = json_tokener_parse(
        "{\"properties\": {\"a\": {\"default\": false}, \"b\": {\"type\": \"boolean\"},"
        "\"c\": {\"default\": null}, \"d\": {\"$ref\": \"#/properties/a\"}}}");
    qw_json *no = json_object_new_boolean(false);
    CHECK(qw_schema_is_default(schema, "a", no) && qw_schema_is_default(schema, "d", no));
    CHECK(qw_schema_is_default(schema, "c", NULL) && !qw_schema_is_default(schema, "c", no));
    CHECK(!qw_schema_is_default(schema, "b", no) && !qw_schema_is_default(schema, "b", NULL));
    CHECK(!qw_schema_is_default(schema, "a", NULL) && !qw_schema_is_default(NULL, "a", no));
    qw_json_free(no);
    qw_json_free(schema);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_take_the_schemas_types),
        cmocka_unit_test(whole_numbers_become_integers_where_the_schema_asks),
        cmocka_unit_test(python_literals_are_read_where_a_string_would_not_fit),
        cmocka_unit_test(other_spellings_with_one_meaning_are_read),
        cmocka_unit_test(other_text_stays_a_string),
        cmocka_unit_test(only_a_declared_default_is_a_default),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
