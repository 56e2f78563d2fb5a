/* The reply parser's rules, by example. The expected values are model-labelled. */
#include "grammar/schema.h"
#include "parsing.h"

#define PATH ARG("path", "a.c")
#define COUNT ARG("count", "3")
#define A CALL(PATH)
#define A_DONE "C[f{\"path\": \"a.c\"}]"
#define BOTH_DONE "C[f{\"path\": \"a.c\", \"count\": 3}]"
#define BARE "<function=f>\n" PATH "</function>"
#define INDENTED "    <tool_call>\n    <function=f>\n    </function>\n    </tool_call>\n"
#define JSON "{\"name\": \"f\", \"arguments\": {\"path\": \"a.c\"}}"

static const parse_options THINKING = {.thinking = true};
static const parse_options CUT = {.cut = true};

static void expect_each(const char *const *outputs, const char *want) {
    for (; *outputs; outputs++) want ? expect_reply(*outputs, want) : expect_only_text(*outputs);
}
#define EXPECT_EACH(want, ...) expect_each((const char *const[]){__VA_ARGS__, NULL}, want)
#define EXPECT_TEXT(...) EXPECT_EACH(NULL, __VA_ARGS__)

static void calls_and_text_keep_their_order(void **state) {
    expect_reply("One.\n\n" CALL("") "\nTwo.\n", "T[One.]C[f{}]T[\n\nTwo.\n]calls");
    expect_reply("One." A "\n" A, "T[One.]" A_DONE A_DONE "calls");
    expect_reply("One. " A "\nTwo.", "T[One.]" A_DONE "T[\n\nTwo.]calls");
    expect_reply(CALL_OF("made_up", PATH), "C[made_up{\"path\": \"a.c\"}]calls");
    expect((parse_options){.single_call = true}, A "\n" A "x", A_DONE "calls");
    expect_reply(A "\n<tool_response>\nok\n</tool_response>\n" A, A_DONE "calls");
}

static void missing_and_repeated_tags_are_repaired(void **state) {
    EXPECT_EACH(A_DONE "calls",
                "<tool_call><function=f><parameter=path>a.c</parameter></function></tool_call>",
                "<tool_call>\n" BARE, OPEN("f") PATH "</tool_call>", OPEN("f") PATH,
                BARE "\n</tool_call>", BARE, "<tool_call>\n" A, CALL("<parameter=path>\na.c\n"),
                OPEN("f") "<parameter=path>\na.c\n</function>",
                OPEN("f") "<parameter=path>\na.c\n</tool_call>\n</tool_call>",
                CALL("<parameter=path>a.c"), CALL(PATH "</function>\n"),
                CALL(PATH "</parameter>\n"), A "\n</tool_call>\n</function>\n", A "\n" END_THINK,
                "<tool_call>\n" BARE "\n</function_invocation>\n</tool_call>",
                "<tool_call>\n" BARE "\n<tool_call>", OPEN("f") PATH "</function\n</tool_call",
                "<function=f>\n<parameter=path\na.c\n</function>\n" CLOSE);
    EXPECT_EACH(A_DONE "T[Done.]calls", "<tool_call>\n" BARE "\n\nDone.",
                CALL("<parameter=path>\na.c\n") "\nDone.", BARE "\n</tool_call>\nDone.",
                A "\n</tool_call>\nDone.");
    expect_reply("So: " BARE "\n</tool_call>", "T[So:]" A_DONE "calls");
}

static void misspelled_tags_are_repaired(void **state) {
    EXPECT_EACH(BOTH_DONE "calls", CALL("<parameter=path\na.c\n</parameter>\n" COUNT),
                CALL(PATH "<parameter=count\n3\n</parameter>\n"),
                CALL(PATH "<parameter name=\"count\">3</parameter>\n"),
                CALL(PATH ARG("\"count\"", "3")), CALL(PATH "<count>\n3\n</count>\n"),
                CALL(PATH "parameter=count>\n3\n</parameter>\n"),
                CALL("<parameter=path>\na.c\n</path>\n" COUNT),
                CALL("<parameter=path>\na.c\n</parameter\n" COUNT),
                "<tool_call>\n<function=f\n" PATH COUNT CLOSE,
                "<tool_call>\n<function name=\"f\">\n" PATH COUNT CLOSE,
                "<tool_call>\nfunction=f>\n" PATH COUNT CLOSE, "<tool_call>\nf\n" PATH COUNT CLOSE,
                "<tool_call>\n<f>\n" PATH COUNT "</f>\n</tool_call>", CALL_OF("f()", PATH COUNT),
                CALL_OF("functions.f", ARG("path\"", "a.c") COUNT),
                "<tool_call>\n<function = f>\n<parameter:path>\na.c\n</parameter>\n" COUNT CLOSE,
                CALL("<param=path>\na.c\n</param>\n" COUNT),
                OPEN("f") PATH COUNT "<function>\n</tool_call>",
                "<tool_calls>\n" CALL(PATH COUNT) "\n</tool_calls>",
                "<function_calls>\n<invoke name=\"f\">\n" PATH COUNT "</invoke>\n</function_calls>",
                "<tool_call>\r\n<function=f>\r\n<parameter=path>\r\na.c\r\n</parameter>\r\n"
                "<parameter=count>\r\n3\r\n</parameter>\r\n</function>\r\n</tool_call>\r\n",
                "<tool_call>\n  <function=f>\n    <parameter=path>\n      a.c\n    </parameter>\n"
                "    <parameter=count>3</parameter>\n  </function>\n</tool_call>");
    EXPECT_TEXT(CALL(PATH "<parameter=other\n3\n</parameter>\n"),
                "<tool_call>\n<function=made_up\n" PATH CLOSE, CALL_OF("", PATH),
                "<tool_call>\nmade_up\n" PATH CLOSE, "<f>\n" PATH "</f>");
}

static void the_next_parameter_ends_an_unclosed_value(void **state) {
    EXPECT_EACH(BOTH_DONE "calls", CALL("<parameter=path>\na.c\n" COUNT),
                CALL("<parameter=path>\na.c\n<parameter=count\n3\n"),
                CALL("<parameter=path>a.c<parameter=count>3</parameter>"),
                CALL("<parameter=path>\na.c\n" COUNT COUNT),
                CALL("<parameter=path>\na.c\n" COUNT "</parameter>\n"));
    expect_reply(CALL(ARG("text", "a\n<parameter=path>\nb") PATH),
                 "C[f{\"text\": \"a\\n<parameter=path>\\nb\", \"path\": \"a.c\"}]calls");
    EXPECT_TEXT(CALL(PATH "and also\n" COUNT));
}

static void tags_within_a_value_are_text(void **state) {
    static const char *const VALUES[] = {
        "a\n</parameter>\nb",
        "a\n<parameter=path>\nb",
        "a\n<parameter=other>\nb",
        "a\n<parameter=count>\nis no number",
        "see <parameter=count> there",
        "END = </parameter>",
        "s = '</parameter></function></tool_call>'",
        "s = '</parameter><parameter=x>'",
        ARG("x", "1") "<parameter=y>\n2\n</parameter>",
        "<xsl:function>\n</function>",
        "a\n" CLOSE,
        "a\n" CLOSE "\nb",
        "<text>\na\n</text>",
        "Write\n" CALL(PATH COUNT) "\nor\n" CALL("") "\n" A,
        OPEN("other") "<parameter=x>\nb",
        "```\n" END_THINK "\r",
    };
    for (size_t i = 0; i < QW_COUNT(VALUES); i++) {
        char *output = qw_format(CALL(PATH ARG("text", "%s")), VALUES[i]);
        qw_buf want = {0};
        qw_buf_puts(&want, "C[f{\"path\": \"a.c\", \"text\": \"");
        for (const char *c = VALUES[i]; *c; c++)
            qw_json_escape(&want, *c == END_THINK[0] ? QW_STR("</think>") : (qw_str){c, 1});
        qw_buf_puts(&want, "\"}]calls");
        expect_reply(output, want.data);
        qw_buf_free(&want);
        free(output);
    }
}

static void several_calls_are_told_apart(void **state) {
    EXPECT_EACH(A_DONE A_DONE "calls", "<tool_call>\n" BARE "\n" BARE "\n</tool_call>",
                OPEN("f") PATH BARE "\n</tool_call>", "<tool_call>\n" BARE "\n" A,
                OPEN("f") "<parameter=path>\na.c\n</function>\n" BARE "\n</tool_call>",
                CALL("<parameter=path>\na.c\n") "\n" A, A "\n" BARE "\n</tool_call>",
                BARE "\n" BARE "\n</tool_call>", A "\n</tool_call>\n" A,
                "<tool_call>\n" JSON "\n" JSON "\n</tool_call>",
                "<tool_call>\n[" JSON ", " JSON "]\n</tool_call>",
                A "\n<tool_call>\n" JSON "\n</tool_call>");
    expect_reply(CALL("<parameter=path>\na.c\n") "\nAnd:\n" A, A_DONE "T[And:]" A_DONE "calls");
}

static void a_repeated_parameter_must_agree(void **state) {
    EXPECT_EACH(BOTH_DONE "calls", CALL(PATH COUNT PATH), CALL(PATH COUNT ARG("count", "3.0")));
    EXPECT_TEXT(CALL(PATH ARG("path", "b.c")), CALL(COUNT PATH ARG("count", "4")));
}

static void a_json_body_is_a_call(void **state) {
    EXPECT_EACH(A_DONE "calls", "<tool_call>" JSON "</tool_call>", "<tool_call>\n" JSON,
                "<tool_call>\n" JSON "}\n</tool_call>",
                "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"path\": \"a.c\"}\n</tool_call>",
                "<tool_call>\n{\"arguments\": \"{\\\"path\\\": \\\"a.c\\\"}\", \"name\": \"f\"}",
                "<tool_call>\n{'name': 'f', 'parameters': {'path': 'a.c'}}\n</tool_call>",
                "<tool_call>\n{\"type\": \"function\", \"function\": " JSON "}\n</tool_call>",
                "<tool_call>\n{\"function\": \"f\", \"args\": {\"path\": \"a.c\"}}\n</tool_call>",
                "<tool_call>\n```json\n" JSON "\n```\n</tool_call>", CALL("{\"path\": \"a.c\"}\n"),
                "<tool_call>\n<function>f</function>\n{\"path\": \"a.c\"}\n</tool_call>");
    expect_reply("<tool_call>\n{\"name\": \"f\", \"arguments\": {\"count\": 8.0, \"text\": "
                 "\"}\\\"</tool_call>\", \"list\": \"[1]\"}}\n</tool_call>",
                 "C[f{\"count\": 8, \"text\": \"}\\\"</tool_call>\", \"list\": [1]}]calls");
    EXPECT_TEXT(JSON, "<tool_call>\n{\"name\": \"made_up\", \"arguments\": {}}\n</tool_call>",
                "<tool_call>\n{\"name\": \"f\", \"path\": \"a.c\"}\n</tool_call>",
                "<tool_call>\n{\"name\": \"f\", \"arguments\": [1]}\n</tool_call>",
                "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"count\": 1\n</tool_call>",
                "<tool_call>\n" JSON " is the old form.", CALL("{\"other\": 1}\n"));
}

static void examples_are_not_calls(void **state) {
    EXPECT_TEXT("```xml\n" A "\n```", "So:\n~~~\n" A "\n~~~\n", "So:\n```\n" A,
                "So:\r\n```xml\r\n" A "\r\n```\r\n", "````\n```\n" A "\n```\n" A "\n````",
                "~~~\nx\n```\n" A "\n~~~", "1. Send\n\n   ```\n   " A "\n   ```",
                "- ```\n" A "\n  ```", "So: ```xml\n" A "```", "```\n# one\n" A "\n```",
                "```\n" A "\n" A, "```\n" BARE "\n</tool_call>\n```",
                "```json\n<tool_call>\n" JSON "\n</tool_call>\n```", "Send `" A "`.", "Send `" A,
                "Send ``x ` " A "``", "So:\n\n" INDENTED INDENTED, "> " A, "Send " A " to see it.",
                "Send \"" A "\"", "So: <tool_call><function=f></function></tool_call>\nNot yet.",
                "So:\n" BARE "\nis the inner part.", "Use <function=f></function>",
                "<function=made_up>\n" PATH CLOSE);
    EXPECT_TEXT("<pre>\n" A "\n" A "\n</pre>", "<pre><code class=\"xml\">" A "</code></pre>",
                "<example>\n" A "\n</example>", "<!--\n" A "\n-->", "\"\"\"\n" A "\n\"\"\"",
                "**" A "**", "For Example:\n\n" A "\n\nI have not run it.",
                "I would send:\n" A "\nShall I?", "So:\n" INDENTED "is the form.",
                "```md\n# A\n```c\nx;\n```\n" A "\n```");
    expect((parse_options){.continued = "So:\n```xml\n"}, A, "T[" A "]stop");
}

static void calls_near_code_are_real(void **state) {
    static const char *const TEXTS[] = {
        "```c\nx;\n```",     "~~~\n```\n~~~~",
        "````\n```\n````",   "```c\nforgot to close",
        "Use ```x``` here",  "```x```",
        "Press the ` key",   "Fences start with ```",
        "> A quote",         "So:\n\n    indented",
        "```\n" A "\n```",   "About ~~~ or ~/x",
        "See the example:",  "<pre>x</pre>",
        "\"\"\"x\"\"\"",     "```md\n```c\nx;\n```",
        "Use `<tool_call>`", "```\nx\n" OPEN("f") "<parameter=path>\n```",
    };
    for (size_t i = 0; i < QW_COUNT(TEXTS) * 2; i++) {
        char *output = qw_format("%s%s" A, TEXTS[i / 2], i % 2 ? "\n" : "\n\n");
        char *want = qw_format("T[%s]" A_DONE "calls", TEXTS[i / 2]);
        expect_reply(output, want);
        free(output);
        free(want);
    }
}

static void a_broken_call_is_text(void **state) {
    EXPECT_TEXT("So\n" OPEN("f") "{\"a\": 1}", OPEN("f") "<parameter=text>\nab", OPEN("f"),
                OPEN("g") PATH, OPEN("f") "<parameter=text>\nLike\n" A);
    expect_reply(A "\n" OPEN("f") "oops", A_DONE "T[" OPEN("f") "oops]calls");
}

static void a_cut_call_is_left_out(void **state) {
    expect(CUT, "So\n" OPEN("f") COUNT "</function>", "T[So]length");
    expect(CUT, "So\n\n<tool_call>\n<function=op", "T[So]length");
    expect(CUT, "So\n\n<function=f>\n<parameter=path>\na", "T[So]length");
    expect(CUT, "So\n\n<tool_call>\n{\"name\": \"f\"", "T[So]length");
    expect(CUT, A "\n" OPEN("f"), A_DONE "length");
    expect(CUT, A "\n</tool_c", A_DONE "length");
    expect(CUT, "```\nx\n" A, "T[```\nx\n" A "]length");
}

static void a_forbidden_tool_is_not_called(void **state) {
    parse_options o = {.forbids_g = true};
    expect(o, CALL_OF("g", PATH) "\n" A, "T[" CALL_OF("g", PATH) "]" A_DONE "calls");
    expect(o, CALL_OF("made_up", ""), "T[" CALL_OF("made_up", "") "]stop");
}

static void a_constraint_is_never_bypassed(void **state) {
    qw_value_types none = {0};
    parse_options o = {.strict = true, .value_types = &none, .binding = true};
    expect(o, BARE "\n</tool_call>", "T[" BARE "\n</tool_call>]stop");
    expect(o, "<tool_call>" BARE "</tool_call>", "T[<tool_call>" BARE "</tool_call>]stop");
    o.thinking = true;
    expect(o, A "\n" END_THINK, "R[" A "]stop");
    expect(o, "a `" END_THINK "` b", "R[a `]T[` b]stop");
    unsigned string = QW_TYPE_STRING;
    o = (parse_options){.value_types = &(qw_value_types){&string, 1}};
    qw_buf got = parse(QW_STR(CALL(ARG("text", "a\n<parameter=count>\n3"))), o, 1000000, 0);
    assert_string_equal(got.data, "C[f{\"text\": \"a\\n<parameter=count>\\n3\"}]calls");
    qw_buf_free(&got);
}

static void calls_in_the_reasoning_count_only_if_nothing_follows(void **state) {
    expect(THINKING, " Try " A "\n" END_THINK "\n\n  No.", "R[Try " A "]T[  No.]stop");
    expect(THINKING, CALL("") " or\n" A "\n", "R[" CALL("") " or]" A_DONE "calls");
    expect(THINKING, "So.\n" A "\n" A "\n" END_THINK "\n\n", "R[So.]" A_DONE A_DONE "calls");
    expect(THINKING, "So.\n" BARE "\n" END_THINK, "R[So.]" A_DONE "calls");
    expect(THINKING, "So.\n" A END_THINK "\n" END_THINK, "R[So.]" A_DONE "calls");
    expect(THINKING, A "\n" END_THINK "\n\n" A, "R[" A "]" A_DONE "calls");
    expect(THINKING, OPEN("f") "<parameter=path>\n" END_THINK "\n\n" A,
           "R[" OPEN("f") "<parameter=path>]" A_DONE "calls");
    expect(THINKING, CALL(ARG("text", "a " END_THINK " b")),
           "C[f{\"text\": \"a </think> b\"}]calls");
    expect(THINKING, "```\n" A "\n```\n" END_THINK, "R[```\n" A "\n```]stop");
    expect(THINKING, CALL_OF("made_up", "") "\n" END_THINK, "R[" CALL_OF("made_up", "") "]stop");
    expect((parse_options){.thinking = true, .cut = true}, "a\n" A "\n" END_THINK,
           "R[a\n" A "]length");
}

static void a_quoted_think_end_does_not_end_the_reasoning(void **state) {
    static const char *const AROUND[][2] = {
        {"At `", "`, so"},   {"At `x", "y` so"},     {"At \"", "\" so"},         {"At ", " so"},
        {"<think>a", " or"}, {"```\n", "\n```\nso"}, {"~~~\na\n", "\n\nb\n~~~"},
    };
    for (size_t i = 0; i < QW_COUNT(AROUND); i++) {
        char *output =
            qw_format("x\n%s" END_THINK "%s\n" END_THINK "\n\nOk", AROUND[i][0], AROUND[i][1]);
        char *want = qw_format("R[x\n%s</think>%s]T[Ok]stop", AROUND[i][0], AROUND[i][1]);
        expect(THINKING, output, want);
        free(output);
        free(want);
    }
    expect(THINKING, "a </think> b\n\n" END_THINK, "R[a </think> b]stop");
    expect(THINKING, "a\n</think>\nb\n" END_THINK "c", "R[a\n</think>\nb]T[c]stop");
    expect((parse_options){.thinking = true, .cut = true}, "At " END_THINK " so",
           "R[At </think> so]length");
}

static void the_only_think_end_ends_the_reasoning(void **state) {
    expect(THINKING, "A ` tick\n" END_THINK "\n\nOk `x`", "R[A ` tick]T[Ok `x`]stop");
    expect(THINKING, "A ` tick" END_THINK "\n\nOk", "R[A ` tick]T[Ok]stop");
    expect(THINKING, "```\nx\n" END_THINK "\n\n```\ny\n```\n\n" A,
           "R[```\nx]T[```\ny\n```]" A_DONE "calls");
    expect(THINKING, "a\r\n" END_THINK "\r\n\r\nOk", "R[a]T[Ok]stop");
    expect(THINKING, "a\n</thinking>\n\nOk", "R[a]T[Ok]stop");
}

static void think_tags_before_the_answer_are_not_shown(void **state) {
    expect(THINKING, "<think>\na\n" END_THINK "\n" END_THINK END_THINK "\n\nOk", "R[a]T[Ok]stop");
    expect(THINKING, "a\n" END_THINK "\n\n<think>\nb\n" END_THINK "\n\nOk", "R[a\nb]T[Ok]stop");
    EXPECT_EACH("T[Ok]stop", "<think>\n\n" END_THINK "\n\nOk", "\n<think></think>Ok",
                END_THINK "\n\nOk");
    expect_reply("<think>\nHm.\n" END_THINK "\n\n" A, "R[Hm.]" A_DONE "calls");
    EXPECT_TEXT("<think> is a tag.", "</think> ends it.", "Ok\n</think>\n", " \n Ok");
    expect((parse_options){.continued = "Write"}, "<think>\n", "T[<think>\n]stop");
}

static void stop_strings_end_only_the_text(void **state) {
    expect((parse_options){.thinking = true, .stop = "aab"}, "aab" END_THINK "xaaab more",
           "R[aab]T[xa]string");
    expect((parse_options){.stop = "aab"}, CALL(ARG("text", "aab")) "aa",
           "C[f{\"text\": \"aab\"}]T[aa]calls");
}

static void a_long_call_that_breaks_off_stays_incomplete(void **state) {
    static const char *const KEYS[] = {"text", "either"};
    for (size_t i = 0; i < QW_COUNT(KEYS); i++) {
        char *output = qw_format(OPEN("f") "<parameter=%s>\nx%0300d", KEYS[i], 0);
        char *want = qw_format("c[f{\"%s\": \"x%0300d]length", KEYS[i], 0);
        expect(CUT, output, want);
        expect_reply(output, want);
        free(output);
        free(want);
    }
    char *output = qw_format(CALL(ARG("text", "%0300d") ARG("text", "b")) "\n" A, 0);
    char *want = qw_format("c[f{\"text\": \"%0300d\"]length", 0);
    expect_reply(output, want);
    free(output);
    free(want);
}

/* What a client has seen while the turn still runs, and whether it could end there. */
static void expect_so_far(parse_options o, const char *output, const char *want, bool has_answer) {
    parsing p;
    qw_buf got = {0};
    parsing_begin(&p, o);
    parsing_feed(&p, qw_str_of(output), 1, 0);
    describe_items(&p.reply, &got);
    assert_string_equal(qw_buf_str(&got).data, want);
    if (qw_parser_has_answer(&p.parser) != has_answer) FAIL("has_answer is wrong for %s", output);
    qw_buf_free(&got);
    parsing_free(&p);
}

static void only_ambiguous_text_is_held_back(void **state) {
    expect_so_far(THINKING, "a `" END_THINK "` <b> c", "R[a `</think>` <b> c]", false);
    expect_so_far(THINKING, "a\n" A "\nbut", "R[a\n" A "\nbut]", false);
    expect_so_far(THINKING, "a\n" A, "R[a]", true);
    expect_so_far(THINKING, "a\n" A "\n" END_THINK "\n\n", "R[a]", true);
    expect_so_far(THINKING, "a\n" END_THINK "\n\n \x1c", "R[a]T[ \x1c]", false);
    expect_so_far(THINKING, "a\n" END_THINK "\n\nO", "R[a]T[O]", true);
    expect_so_far(THINKING, "Use ```c\n" END_THINK "O", "R[Use ```c]T[O]", true);
    expect_so_far((parse_options){0}, "Use ``` here\n\n" A, "T[Use ``` here]" A_DONE, true);
    expect_so_far(THINKING, "a " END_THINK " ", "R[a]", false);
    expect_so_far(THINKING, "a " END_THINK " b", "R[a]", true);
    expect_so_far((parse_options){0}, "```\n" A "x", "T[```\n" A "x]", true);
    expect_so_far((parse_options){0}, "a < b\n\n" A, "T[a < b]" A_DONE, true);
    expect_so_far((parse_options){0}, A "\nOk", A_DONE "T[Ok]", true);
    char *output = qw_format(OPEN("f") "<parameter=text>\n%0300d\n<p>a</p>\nb", 0);
    char *want = qw_format("c[f{\"text\": \"%0300d\\n<p>a</p>\\nb]", 0);
    expect_so_far((parse_options){0}, output, want, true);
    free(output);
    free(want);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(calls_and_text_keep_their_order),
        cmocka_unit_test(missing_and_repeated_tags_are_repaired),
        cmocka_unit_test(misspelled_tags_are_repaired),
        cmocka_unit_test(the_next_parameter_ends_an_unclosed_value),
        cmocka_unit_test(tags_within_a_value_are_text),
        cmocka_unit_test(several_calls_are_told_apart),
        cmocka_unit_test(a_repeated_parameter_must_agree),
        cmocka_unit_test(a_json_body_is_a_call),
        cmocka_unit_test(examples_are_not_calls),
        cmocka_unit_test(calls_near_code_are_real),
        cmocka_unit_test(a_broken_call_is_text),
        cmocka_unit_test(a_cut_call_is_left_out),
        cmocka_unit_test(a_forbidden_tool_is_not_called),
        cmocka_unit_test(a_constraint_is_never_bypassed),
        cmocka_unit_test(calls_in_the_reasoning_count_only_if_nothing_follows),
        cmocka_unit_test(a_quoted_think_end_does_not_end_the_reasoning),
        cmocka_unit_test(the_only_think_end_ends_the_reasoning),
        cmocka_unit_test(think_tags_before_the_answer_are_not_shown),
        cmocka_unit_test(stop_strings_end_only_the_text),
        cmocka_unit_test(a_long_call_that_breaks_off_stays_incomplete),
        cmocka_unit_test(only_ambiguous_text_is_held_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
