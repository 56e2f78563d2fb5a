/* The reply parser. The end-to-end tests run tests/data/cases.jsonl through it as well. */
#include "base/utf8.h"
#include "reply/parser.h"
#include "support/check.h"

static const char SCHEMA[] =
    "{\"properties\": {\"text\": {\"type\": \"string\"}, \"count\": {\"type\": \"integer\"},"
    "\"either\": {\"type\": [\"string\", \"integer\", \"array\"]}, \"linked\": {\"$ref\": "
    "\"#/$defs/flag\"},"
    "\"loop\": {\"$ref\": \"#/properties/loop\"}, \"level\": {\"enum\": [\"1\", \"2\"]}},"
    "\"$defs\": {\"flag\": {\"oneOf\": [{\"type\": \"boolean\"}, {\"type\": \"null\"}]}}}";

#define CALL(body) "<tool_call>\n<function=f>\n" body "</function>\n</tool_call>"
#define ARG(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define LONG_TEXT                                                                                  \
    "a run of text that passes the longest scalar, and soon makes a call long enough to show"
#define END_THINK "\x01" /* Stands for the control token. */

typedef struct {
    bool thinking, cut;
    const char *stop;
} how;

static void summarize(const qw_reply *reply, qw_buf *out) {
    for (size_t i = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        qw_str text = qw_buf_str(&item->text);
        qw_buf_printf(out, "%c[%s%s]", item->complete ? 'C' : "RTc"[item->kind],
                      qw_buf_str(&item->name).data, text.data);
        CHECK(qw_utf8_valid_prefix(text) == text.size);
        qw_json *arguments = NULL;
        qw_error err;
        if (item->complete) CHECK_OK(qw_json_parse(text, 1000, &arguments, &err));
        qw_json_free(arguments);
    }
    qw_buf_puts(out, (const char *[]){"stop", "string", "calls", "length"}[reply->finish]);
}

/* Feeds pieces of 1 to `most` bytes. The caller frees the summary. */
static qw_buf parse(qw_str output, how h, size_t most, uint64_t seed) {
    qw_json *schema = json_tokener_parse(SCHEMA);
    qw_tool tool = {.name = QW_STR("f"), .parameters = schema};
    qw_str stop = qw_str_of(h.stop ? h.stop : "");
    qw_reply reply = {0};
    qw_parser parser;
    qw_tools tools = {&tool, 1, 1};
    qw_parser_init(&parser, &(qw_parser_config){h.thinking, &tools, {&stop, h.stop != NULL}, 0},
                   &reply);
    while (output.size > 0) {
        size_t size = qw_min(qw_min(most - random_below(&seed, most), output.size),
                             qw_str_find(output, QW_STR(END_THINK)));
        if (size > 0)
            qw_parser_feed(&parser, qw_str_slice(output, 0, size));
        else if (parser.state == QW_IN_REASONING)
            qw_parser_end_reasoning(&parser);
        output = qw_str_from(output, qw_max(size, 1));
    }
    qw_parser_finish(&parser, !h.cut);
    qw_buf summary = {0};
    summarize(&reply, &summary);
    qw_parser_free(&parser);
    qw_reply_free(&reply);
    qw_json_free(schema);
    return summary;
}

static void expect(how h, const char *output, const char *want) {
    static const size_t PIECES[] = {1, 5, 1000000};
    for (size_t i = 0; i < QW_COUNT(PIECES); i++) {
        qw_buf got = parse(qw_str_of(output), h, PIECES[i], 1);
        assert_string_equal(got.data, want);
        qw_buf_free(&got);
    }
}

static void values_take_the_schemas_types(void **state) {
    how h = {0};
    expect(h, CALL(ARG("text", "12") ARG("count", " 12 ") ARG("either", "12") ARG("level", "2")),
           "C[f{\"text\": \"12\", \"count\": 12, \"either\": 12, \"level\": \"2\"}]calls");
    expect(h,
           CALL(ARG("either", "007") ARG("count", "NaN") ARG("linked", "None") ARG("loop", "[1]")),
           "C[f{\"either\": \"007\", \"count\": \"NaN\", \"linked\": null, \"loop\": [1]}]calls");
    expect(
        h,
        CALL(ARG("either", "1.5") ARG("count", "123456789012345678901234") ARG("unknown", "x y")),
        "C[f{\"either\": \"1.5\", \"count\": 123456789012345678901234, \"unknown\": \"x "
        "y\"}]calls");
    expect(h, CALL(ARG("either", "[\"two\nlines\"]")), "C[f{\"either\": [\"two\\nlines\"]}]calls");
}

static void sloppy_calls_are_understood(void **state) {
    how h = {0};
    expect(h, "<tool_call><function=f><parameter=count>3</parameter></function></tool_call>",
           "C[f{\"count\": 3}]calls");
    expect(h, "<tool_call>\n<function=f>\n" ARG("count", "3") "</function>",
           "C[f{\"count\": 3}]calls");
    expect(h, CALL("<parameter=text>\nabc\n"), "C[f{\"text\": \"abc\"}]calls");
    expect(h, CALL(ARG("text", "a\n</parameter>\nb")),
           "C[f{\"text\": \"a\\n</parameter>\\nb\"}]calls");
    expect(h, "One.\n\n" CALL("") "\nTwo.\n", "T[One.]C[f{}]T[\n\nTwo.\n]calls");
}

static void a_broken_call_is_text_and_a_cut_one_is_nothing(void **state) {
    expect((how){0}, "So\n<tool_call>\n<function=f>\n{\"a\": 1}",
           "T[So\n<tool_call>\n<function=f>\n{\"a\": 1}]stop");
    expect((how){0}, "<tool_call>\n<function=f>\n<parameter=text>\nab",
           "T[<tool_call>\n<function=f>\n<parameter=text>\nab]stop");
    expect((how){.cut = true}, "So\n<tool_call>\n<function=f>\n" ARG("count", "3") "</function>",
           "T[So]length");
    expect((how){.cut = true}, CALL("") "\n<tool_call>\n<function=f>\n", "C[f{}]length");
    expect((how){.cut = true}, "So\n\n<tool_call>\n<function=op", "T[So]length");
}

static void calls_in_the_reasoning_count_only_at_its_very_end(void **state) {
    how h = {.thinking = true};
    expect(h, " Try " CALL("") "\n" END_THINK "\n\n  No.", "R[Try " CALL("") "]T[  No.]stop");
    expect(h, CALL("") " or\n" CALL(ARG("count", "1")) "\n",
           "R[" CALL("") " or]C[f{\"count\": 1}]calls");
    expect((how){.thinking = true, .cut = true}, "a " CALL(""), "R[a " CALL("") "]length");
    expect(h, "a </think> b\n\n" END_THINK, "R[a </think> b]stop");
}

static void stop_strings_end_only_the_text(void **state) {
    expect((how){.thinking = true, .stop = "aab"}, "aab" END_THINK "xaaab more",
           "R[aab]T[xa]string");
    expect((how){.stop = "aab"}, CALL(ARG("text", "aab")) "aa",
           "C[f{\"text\": \"aab\"}]T[aa]calls");
}

static void long_arguments_show_before_they_end(void **state) {
    static const char *const KEYS[] = {"text", "either"};
    for (size_t i = 0; i < QW_COUNT(KEYS); i++) {
        char *output = qw_format("<tool_call>\n<function=f>\n<parameter=%s>\nx%0300d", KEYS[i], 0);
        char *want = qw_format("c[f{\"%s\": \"x%0300d]length", KEYS[i], 0);
        expect((how){.cut = true}, output, want);
        expect((how){0}, output, want);
        free(output);
        free(want);
    }
}

static void the_result_is_the_same_in_any_pieces(void **state) {
    static const char *const PARTS[] = {"<tool_call>\n<function=f>\n",
                                        "<tool_call>",
                                        "<function=",
                                        "<parameter=text>\n",
                                        "<parameter=either>",
                                        "<parameter=count>\n",
                                        "\n</parameter>\n",
                                        "</parameter>",
                                        "</function>\n</tool_call>",
                                        "</function>",
                                        "</tool_call>",
                                        "</para",
                                        "<",
                                        ">",
                                        "\n",
                                        " ",
                                        "ab",
                                        "[1, ",
                                        "]",
                                        "12",
                                        "\"",
                                        "\\",
                                        "\xc3\xa9",
                                        "\xf0\x9f",
                                        END_THINK,
                                        LONG_TEXT};
    for (uint64_t round = 0, seed = 1; round < 20000; round++) {
        qw_buf output = {0};
        qw_buf_puts(&output, round % 2 ? "<tool_call>\n<function=f>\n<parameter=either>\n" : "");
        for (size_t count = random_below(&seed, 14); count > 0; count--)
            qw_buf_puts(&output, PARTS[random_below(&seed, QW_COUNT(PARTS))]);
        how h = {random_below(&seed, 3) == 0, random_below(&seed, 3) == 0,
                 random_below(&seed, 4) ? NULL : "\n<"};
        qw_buf whole = parse(qw_buf_str(&output), h, 1000000, 0);
        qw_buf pieces = parse(qw_buf_str(&output), h, 1 + round % 7, round);
        if (strcmp(whole.data, pieces.data) != 0)
            FAIL("%s\ngives\n%s\nand\n%s", output.data, whole.data, pieces.data);
        qw_buf_free(&whole);
        qw_buf_free(&pieces);
        qw_buf_free(&output);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_take_the_schemas_types),
        cmocka_unit_test(sloppy_calls_are_understood),
        cmocka_unit_test(a_broken_call_is_text_and_a_cut_one_is_nothing),
        cmocka_unit_test(calls_in_the_reasoning_count_only_at_its_very_end),
        cmocka_unit_test(stop_strings_end_only_the_text),
        cmocka_unit_test(long_arguments_show_before_they_end),
        cmocka_unit_test(the_result_is_the_same_in_any_pieces),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
