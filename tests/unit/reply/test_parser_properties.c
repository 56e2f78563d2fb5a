/* Seeded properties of the reply parser, over generated output. */
#include "parsing.h"

#define PICK(seed, ...)                                                                            \
    ((const char *const[]){__VA_ARGS__})[random_below(                                             \
        seed, sizeof((const char *const[]){__VA_ARGS__}) / sizeof(const char *))]

#define LONG_TEXT                                                                                  \
    "a run of text that passes the longest scalar, and soon makes a call long enough to stream"

static const char *const FRAGMENTS[] = {(OPEN("f")),
                                        (OPEN("g")),
                                        CLOSE,
                                        (CALL(ARG("path", "a"))),
                                        "<tool_call>",
                                        "<function=",
                                        "<function=f>\n",
                                        "<parameter=text>\n",
                                        "<parameter=either>",
                                        "<parameter=count>\n",
                                        "<parameter=path\n",
                                        "  <parameter=list>\r\n",
                                        "\n</parameter>\n",
                                        "</parameter>",
                                        "</function>",
                                        "</tool_call>",
                                        "</para",
                                        "</text>",
                                        "<text>",
                                        "<tool_response>",
                                        "{\"name\": \"f\", \"arguments\": ",
                                        "{",
                                        "}",
                                        "<",
                                        ">",
                                        "\n",
                                        "\n\n",
                                        "\r\n",
                                        " ",
                                        "    ",
                                        "ab",
                                        "[1, ",
                                        "]",
                                        "12",
                                        "\"",
                                        "'",
                                        "\\",
                                        "`",
                                        "\n```\n",
                                        "~~~",
                                        "\xc3\xa9",
                                        "\xf0\x9f",
                                        "<think>",
                                        "</think>",
                                        END_THINK,
                                        ("\n" END_THINK),
                                        LONG_TEXT};

static void expect_same(const qw_buf *output, qw_buf got, const char *want) {
    if (strcmp(got.data, want) != 0)
        FAIL("%s\ngives\n%s\nand not\n%s", output->data, got.data, want);
    qw_buf_free(&got);
}

static void any_output_parses_the_same_in_any_pieces(void **state) {
    for (uint64_t round = 0, seed = 1; round < 6000; round++) {
        qw_buf output = {0};
        qw_buf_puts(&output, PICK(&seed, "", "", OPEN("f"), OPEN("f") "<parameter=either>\n"));
        for (size_t count = random_below(&seed, 16); count > 0; count--)
            qw_buf_puts(&output, FRAGMENTS[random_below(&seed, QW_COUNT(FRAGMENTS))]);
        parse_options o = {random_below(&seed, 3) == 0, random_below(&seed, 3) == 0,
                           random_below(&seed, 8) == 0,
                           .stop = random_below(&seed, 4) ? NULL : "\n<"};
        qw_buf whole = parse(qw_buf_str(&output), o, 1000000, 0);
        expect_same(&output, parse(qw_buf_str(&output), o, 1 + round % 7, round), whole.data);
        qw_buf_free(&whole);
        qw_buf_free(&output);
    }
}

static bool holds_answer(const qw_reply *reply) {
    qw_buf text = {0};
    qw_reply_join(reply, QW_ITEM_TEXT, &text);
    bool has_text = qw_utf8_trim(qw_buf_str(&text)).size > 0;
    qw_buf_free(&text);
    return has_text || qw_reply_complete_calls(reply) > 0 || reply->finish == QW_FINISH_LENGTH;
}

/* The sampler may end the turn as soon as the parser says that there is an answer. */
static void a_promised_answer_is_there(void **state) {
    for (uint64_t round = 0, seed = 2; round < 6000; round++) {
        qw_buf output = {0};
        for (size_t count = random_below(&seed, 8); count > 0; count--)
            qw_buf_puts(&output, FRAGMENTS[random_below(&seed, QW_COUNT(FRAGMENTS))]);
        parsing p;
        parsing_begin(&p, (parse_options){.thinking = true});
        parsing_feed(&p, qw_buf_str(&output), 4, round);
        bool promised = qw_parser_has_answer(&p.parser);
        qw_parser_finish(&p.parser, true);
        if (promised && !holds_answer(&p.reply)) FAIL("no answer in\n%s", output.data);
        parsing_free(&p);
        qw_buf_free(&output);
    }
}

/* Output, and the description of the calls that it was written from. */
typedef struct {
    uint64_t seed;
    qw_buf output, calls;
} writer;

static void write_argument(writer *w, const char *key, const char *text, const char *json) {
    for (size_t times = random_below(&w->seed, 8) ? 1 : 2; times > 0; times--) {
        const char *bracket = PICK(&w->seed, ">", ">", ">", "");
        /* A tag that is repeated within an unclosed value is that value's text. */
        const char *close = times > 1 ? "</parameter>\n"
                                      : PICK(&w->seed, "</parameter>\n", "</parameter>\n", "",
                                             "</parameter>\n</parameter>\n");
        qw_buf_printf(&w->output, "<parameter=%s%s\n%s\n%s", key, bracket, text, close);
    }
    qw_buf_printf(&w->calls, "\"%s\": %s", key, json);
}

/* A call with any number of slips. */
static void write_call(writer *w) {
    const char *text = PICK(&w->seed, "a.c", "  if (a < b) {\n", "", "é `x", "```\nx\n```",
                            (LONG_TEXT LONG_TEXT LONG_TEXT), "x = '</parameter>';");
    qw_buf json = {0};
    qw_json_quote(&json, qw_str_of(text));
    qw_buf_puts(&w->output, PICK(&w->seed, "<tool_call>\n", "<tool_call>\n", "", "<tool_call>"));
    qw_buf_puts(&w->output, PICK(&w->seed, "<function=f>\n", "<function=f>\n", "<function=f\n"));
    qw_buf_puts(&w->calls, "C[f{");
    write_argument(w, "text", text, json.data);
    qw_buf_puts(&w->calls, ", ");
    write_argument(w, "count", PICK(&w->seed, "20", "20.0", "2e1"), "20");
    qw_buf_puts(&w->calls, ", ");
    write_argument(w, "list", PICK(&w->seed, "[\"a\", true]", "['a', True]"), "[\"a\", true]");
    qw_buf_puts(&w->calls, "}]");
    qw_buf_puts(&w->output, PICK(&w->seed, CLOSE, CLOSE, "</function>\n" CLOSE,
                                 CLOSE "\n</tool_call>", "</function>", "</tool_call>"));
    qw_buf_putc(&w->output, '\n');
    qw_buf_free(&json);
}

static void write_calls(writer *w) {
    for (size_t count = 1 + random_below(&w->seed, 3); count > 0; count--) write_call(w);
}

static void free_writer(writer *w) {
    qw_buf_free(&w->output);
    qw_buf_free(&w->calls);
}

static void calls_survive_any_combination_of_slips(void **state) {
    for (uint64_t round = 0; round < 1500; round++) {
        writer w = {round};
        bool thinking = round % 3 > 0;
        bool closes_first = round % 3 == 1;
        qw_buf_puts(&w.output, closes_first ? "Hm.\n" END_THINK "\n\nSo.\n\n" : "So.\n\n");
        qw_buf_puts(&w.calls, closes_first ? "R[Hm.]T[So.]" : thinking ? "R[So.]" : "T[So.]");
        write_calls(&w);
        qw_buf_puts(&w.output, PICK(&w.seed, "", END_THINK));
        qw_buf_puts(&w.calls, "calls");
        qw_buf got = parse(qw_buf_str(&w.output), (parse_options){thinking}, 1 + round % 9, round);
        expect_same(&w.output, got, w.calls.data);
        free_writer(&w);
    }
}

static void calls_in_a_code_fence_stay_text(void **state) {
    for (uint64_t round = 0; round < 500; round++) {
        writer w = {round};
        const char *fence = PICK(&w.seed, "````", "~~~", "  ~~~~");
        qw_buf_printf(&w.output, "%s%s%s\n%s", PICK(&w.seed, "", "So:\n\n", "```\nx\n```\n"), fence,
                      PICK(&w.seed, "", "xml", "xml\r"), PICK(&w.seed, "", "\n", "# Example\n"));
        write_calls(&w);
        qw_buf_printf(&w.output, "%s%s", fence, PICK(&w.seed, "", "\n", "\n\nNot run."));
        char *want = qw_format("T[%s]stop", w.output.data);
        qw_buf got = parse(qw_buf_str(&w.output), (parse_options){0}, 1 + round % 9, round);
        expect_same(&w.output, got, want);
        free(want);
        free_writer(&w);
    }
}

static void a_cut_never_gives_a_different_call(void **state) {
    for (uint64_t round = 0; round < 3000; round++) {
        writer w = {round};
        write_calls(&w);
        qw_buf_truncate(&w.output, random_below(&w.seed, w.output.size));
        qw_buf got = parse(qw_buf_str(&w.output), (parse_options){.cut = true}, 5, round);
        size_t last = qw_str_find_last(qw_buf_str(&got), QW_STR("C[f{"));
        size_t size = last == QW_NOWHERE ? 0 : (size_t)(strstr(got.data + last, "}]") - got.data);
        if (strncmp(got.data, w.calls.data, size) != 0 || !qw_str_ends(qw_buf_str(&got), "length"))
            FAIL("%s\ngives\n%s", w.output.data, got.data);
        qw_buf_free(&got);
        free_writer(&w);
    }
}

/* Each of these could make a parser go back once per repeat. */
static void repetitive_output_is_read_a_bounded_number_of_times(void **state) {
    static const char *const SHAPES[][2] = {
        {"```\nx\n", OPEN("f") "<parameter=text>\n"},
        {"", "<function=f>\n<parameter=text>\n"},
        {"", CALL("<parameter=text>\na\n") "\nb\n"},
        {"", "a " END_THINK " " CALL("") " b\n"},
        {"", "<tool_call>\n{\"a\": \""},
        {OPEN("f"), ARG("count", "1")},
        {OPEN("f") "<parameter=list>\n", "[<\n"},
    };
    for (size_t i = 0; i < QW_COUNT(SHAPES) * 2; i++) {
        qw_buf output = {0};
        qw_buf_puts(&output, SHAPES[i / 2][0]);
        while (output.size < 50000) qw_buf_puts(&output, SHAPES[i / 2][1]);
        parsing p;
        parsing_begin(&p, (parse_options){.thinking = i % 2});
        parsing_feed(&p, qw_buf_str(&output), 8, i);
        qw_parser_finish(&p.parser, true);
        size_t read = p.parser.reread_bytes;
        if (read > 20 * output.size) FAIL("shape %zu: went back over %zu bytes", i, read);
        parsing_free(&p);
        qw_buf_free(&output);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_output_parses_the_same_in_any_pieces),
        cmocka_unit_test(a_promised_answer_is_there),
        cmocka_unit_test(calls_survive_any_combination_of_slips),
        cmocka_unit_test(calls_in_a_code_fence_stay_text),
        cmocka_unit_test(a_cut_never_gives_a_different_call),
        cmocka_unit_test(repetitive_output_is_read_a_bounded_number_of_times),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
