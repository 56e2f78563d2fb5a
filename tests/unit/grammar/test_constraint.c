/* Masks against taking each token's bytes one by one, and constrained calls through the parser.
 * tests/e2e/grammar/test_structured.py compares the grammar itself with the jsonschema package. */
#include "base/utf8.h"
#include "reply/constraint.h"
#include "support/check.h"

/* Single quotes stand for double ones. */
static const char SCHEMA[] =
    "{'type': 'object', 'required': ['text'], 'properties': {"
    "'text': {'type': 'string'}, 'short': {'type': 'string', 'minLength': 2, 'maxLength': 3},"
    "'either': {'type': ['string', 'integer', 'null'], 'minimum': 5}, 'any': {},"
    "'pick': {'enum': ['1', 2, 'a\\nb', 'the same', true]},"
    "'mixed': {'anyOf': [{'type': 'string', 'maxLength': 1}, {'const': 'the longer one'}]},"
    "'map': {'properties': {'the': {'type': 'null'}}, 'additionalProperties': {'maxLength': 4}},"
    "'code': {'type': 'string', 'pattern': '^(the|é|日本語|\\\\n|😀| )+$', 'maxLength': 7},"
    "'day': {'type': 'string', 'format': 'date'}, 'step': {'multipleOf': 1.5, 'type': 'number'},"
    "'tag': {'type': 'string', 'pattern': '^</parameter[>!]$'},"
    "'set': {'type': 'array', 'uniqueItems': true, 'items': {'anyOf': [{'enum': ['the', 12]},"
    "  {'type': 'string', 'pattern': '^(the)? same$'}]}},"
    "'keys': {'type': 'object', 'additionalProperties': false,"
    "  'patternProperties': {'^(the|text|é)$': {'const': 12}}},"
    "'list': {'type': 'array', 'items': {'type': 'number'}, 'maxItems': 2}}}";

/* Tokens that straddle characters, strings and tags. */
static const char *const PIECES[] = {"the",
                                     " same",
                                     "the longer",
                                     " one",
                                     "é",
                                     "日本語",
                                     "\xe6\x97",
                                     "\xa5\"",
                                     "\",\"",
                                     "\":",
                                     "\":\"",
                                     "\"}",
                                     "a\",",
                                     "{\"",
                                     "\\n",
                                     "\\u00",
                                     "\\ud83d",
                                     "\\ude00",
                                     "\n\n",
                                     ">\n",
                                     "\n<",
                                     "</",
                                     ".</",
                                     "parameter",
                                     "parameter>\n",
                                     "\n</parameter>",
                                     "=text",
                                     "=short>",
                                     "function",
                                     "text",
                                     "short",
                                     "either",
                                     "pick",
                                     "mixed",
                                     "map",
                                     "code",
                                     "day",
                                     "step",
                                     "set",
                                     "keys",
                                     "list",
                                     "any",
                                     "12",
                                     "1.5",
                                     "0,",
                                     "],",
                                     "}\n",
                                     "null",
                                     "None",
                                     "True",
                                     "tool_call",
                                     "<tool_call>\n",
                                     "    "};
static const char *const CONTROLS[] = {"<|im_end|>",  "<|endoftext|>", "</think>",
                                       "<tool_call>", "</tool_call>",  "<|im_start|>"};

enum { TOKENS = 256 + QW_COUNT(PIECES) + QW_COUNT(CONTROLS), END_OF_TURN = 256 + QW_COUNT(PIECES) };

typedef struct {
    qw_tokenizer tokenizer;
    qw_token_index *index;
    qw_json *schema;
    qw_tool tools[2];
} rig;

static char *requoted(const char *text) {
    char *copy = qw_strdup(text);
    for (char *c = strchr(copy, '\''); c; c = strchr(c, '\'')) *c = '"';
    return copy;
}

static int set_up(void **state) {
    rig *r = *state = qw_alloc(1, sizeof *r);
    qw_vocab *vocab = &r->tokenizer.vocab;
    qw_vocab_init(vocab, TOKENS, 0);
    qw_token id = 0;
    for (; id < 256; id++) qw_vocab_add(vocab, id, (qw_str){&(char){(char)id}, 1});
    for (size_t i = 0; i < QW_COUNT(PIECES); i++) qw_vocab_add(vocab, id++, qw_str_of(PIECES[i]));
    for (size_t i = 0; i < QW_COUNT(CONTROLS); i++)
        qw_vocab_add_control(vocab, id++, qw_str_of(CONTROLS[i]));
    r->index = qw_token_index_create(vocab);
    char *text = requoted(SCHEMA);
    qw_error err;
    CHECK_OK(qw_json_parse(qw_str_of(text), SIZE_MAX, &r->schema, &err));
    free(text);
    r->tools[0] = (qw_tool){QW_STR("f"), .parameters = r->schema, .strict = true};
    r->tools[1] = (qw_tool){QW_STR("loose"), .parameters = r->schema};
    return 0;
}

static int tear_down(void **state) {
    rig *r = *state;
    qw_json_free(r->schema);
    qw_token_index_free(r->index);
    qw_vocab_free(&r->tokenizer.vocab);
    free(r);
    return 0;
}

static qw_constraint *create(const rig *r, const qw_conversation *c, bool thinking) {
    qw_constraint *constraint = NULL;
    qw_error err;
    CHECK_OK(qw_constraint_create(c, &r->tokenizer, r->index, (qw_reply_layout){thinking},
                                  &constraint, &err));
    return constraint;
}

static bool is_allowed(qw_constraint *constraint, qw_token token) {
    const qw_mask *mask = qw_constraint_mask(constraint);
    return mask->allows(mask->context, token);
}

/* Whether a new constraint takes these tokens, with no mask asked for. */
static bool replays(const rig *r, const qw_conversation *c, const qw_tokens *reply, qw_token next) {
    qw_constraint *constraint = create(r, c, false);
    for (size_t i = 0; i < reply->count; i++)
        CHECK(qw_constraint_take(constraint, reply->items[i]));
    bool takes = qw_constraint_take(constraint, next);
    qw_constraint_free(constraint);
    return takes;
}

/* Checks the whole mask against single tokens and, unless `c` is NULL, some of those against a new
 * constraint. Then draws from it, favouring the longer tokens. */
static qw_token check_mask(const rig *r, const qw_conversation *c, qw_constraint *constraint,
                           const qw_tokens *reply, uint64_t *seed) {
    const qw_mask *mask = qw_constraint_mask(constraint);
    const uint64_t *bits = mask->fill(mask->context);
    qw_token drawn = QW_NO_TOKEN;
    size_t total = 0;
    for (qw_token token = 0; token < TOKENS; token++) {
        bool allowed = bits[token / 64] >> token % 64 & 1;
        CHECK(allowed == mask->allows(mask->context, token));
        if (c && token < END_OF_TURN && random_below(seed, token < 256 ? 2000 : 200) == 0)
            CHECK(allowed == replays(r, c, reply, token));
        size_t weight = !allowed ? 0 : token < 256 ? 1 : 20;
        total += weight;
        if (weight > 0 && random_below(seed, total) < weight) drawn = token;
    }
    CHECK(drawn != QW_NO_TOKEN);
    return drawn;
}

static void masks_hold_exactly_the_tokens_whose_bytes_fit(void **state) {
    enum { REPLIES = 80, LONGEST = 200 };
    rig *r = *state;
    const qw_conversation conversations[] = {
        {.format = {.wanted = true, .schema = r->schema}},
        {.tools = {r->tools, 2}, .call_policy = QW_CALLS_REQUIRED},
        {.tools = {r->tools, 2}},
        {.format = {.wanted = true, .regex = QW_STR("(the|[é\"<\\n]| same){2,9}")}},
    };
    uint64_t seed = 1;
    size_t ended = 0;
    for (size_t i = 0; i < REPLIES; i++) {
        const qw_conversation *c = &conversations[i % QW_COUNT(conversations)];
        qw_constraint *constraint = create(r, c, false);
        qw_tokens reply = {0};
        while (reply.count < LONGEST) {
            qw_token token = check_mask(r, c, constraint, &reply, &seed);
            CHECK(qw_constraint_take(constraint, token));
            if (token == END_OF_TURN || token == END_OF_TURN + 1) break;
            QW_PUSH(&reply, token);
        }
        qw_buf text = {0};
        qw_tokenizer_decode(&r->tokenizer, reply.items, reply.count, &text);
        ended += reply.count < LONGEST;
        if (reply.count < LONGEST && c != &conversations[2])
            CHECK(qw_utf8_valid_prefix(qw_buf_str(&text)) == text.size);
        qw_buf_free(&text);
        free(reply.items);
        qw_constraint_free(constraint);
    }
    CHECK(ended > REPLIES / 2);
}

/* Writes text and a call under the constraint. Returns the call's arguments, or NULL if masked. */
static char *write_call(rig *r, const char *name, const char *parameters) {
    qw_conversation c = {.tools = {r->tools, 2}};
    qw_constraint *constraint = create(r, &c, false);
    qw_reply reply = {0};
    qw_parser parser;
    qw_parser_config config = {.tools = &c.tools,
                               .value_types = qw_constraint_value_types(constraint)};
    qw_parser_init(&parser, &config, &reply);
    char *text = qw_format("So <b>.\n\n<tool_call>\n<function=%s>\n%s</function>\n</tool_call>",
                           name, parameters);
    bool fits = true;
    for (const char *at = text; *at && fits;) {
        qw_token token = (uint8_t)*at;
        qw_token control = QW_NO_TOKEN;
        if (qw_tokenizer_find_control(&r->tokenizer, qw_str_of(at), &control) == 0) token = control;
        qw_str piece = qw_vocab_piece(&r->tokenizer.vocab, token);
        fits = is_allowed(constraint, token) && qw_constraint_take(constraint, token);
        qw_parser_feed(&parser, piece);
        at += piece.size;
    }
    qw_parser_finish(&parser, true);
    CHECK(!fits || (is_allowed(constraint, END_OF_TURN) && reply.items.count == 2 &&
                    reply.items.items[1].complete));
    char *arguments = fits ? qw_strdup(reply.items.items[1].text.data) : NULL;
    free(text);
    qw_parser_free(&parser);
    qw_reply_free(&reply);
    qw_constraint_free(constraint);
    return arguments;
}

#define P(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define TEXT P("text", "x")

static void calls_reach_the_client_as_they_were_judged(void **state) {
    static const struct {
        const char *name, *parameters, *arguments;
    } CASES[] = {
        {"f", P("text", "12"), "{'text': '12'}"},
        {"f", P("text", ""), "{'text': ''}"},
        {"f", P("text", "\n</param>\t\\\n"), "{'text': '\\n</param>\\t\\\\\\n'}"},
        {"f", "<parameter=text>\nx</parameter>\n", "{'text': 'x'}"},
        {"f", P("short", "é日\n") TEXT, "{'short': 'é日\\n', 'text': 'x'}"},
        {"f", TEXT P("either", "7"), "{'text': 'x', 'either': 7}"},
        {"f", TEXT P("either", "3"), "{'text': 'x', 'either': '3'}"},
        {"f", TEXT P("either", "7 "), "{'text': 'x', 'either': '7 '}"},
        {"f", TEXT P("either", "None"), "{'text': 'x', 'either': null}"},
        {"f", TEXT P("either", "No"), "{'text': 'x', 'either': 'No'}"},
        {"f", TEXT P("pick", "1"), "{'text': 'x', 'pick': '1'}"},
        {"f", TEXT P("pick", "2"), "{'text': 'x', 'pick': 2}"},
        {"f", TEXT P("pick", "True"), "{'text': 'x', 'pick': true}"},
        {"f", TEXT P("pick", "a\nb"), "{'text': 'x', 'pick': 'a\\nb'}"},
        {"f", TEXT P("any", "[1,\n 2]"), "{'text': 'x', 'any': [1, 2]}"},
        {"f", TEXT P("any", "[1] or"), "{'text': 'x', 'any': '[1] or'}"},
        {"f", TEXT P("any", "1}"), "{'text': 'x', 'any': '1}'}"},
        {"f", TEXT P("day", "2024-02-29"), "{'text': 'x', 'day': '2024-02-29'}"},
        {"f", TEXT P("code", "\n é\n"), "{'text': 'x', 'code': '\\n é\\n'}"},
        {"f", TEXT P("tag", "</parameter!"), "{'text': 'x', 'tag': '</parameter!'}"},
        {"f", TEXT P("step", "-4.5"), "{'text': 'x', 'step': -4.5}"},
        {"f", TEXT P("day", "2023-02-29")},
        {"f", TEXT P("day", "2024-02-2")},
        {"f", TEXT P("step", "4")},
        {"f", TEXT P("set", "[12, 12]")},
        {"loose", P("a", "1") P("a", "2")},
        {"loose", P("either", "3") P("other", "a"), "{'either': 3, 'other': 'a'}"},
        {"loose", "", "{}"},
        {"f", ""},
        {"f", TEXT TEXT},
        {"f", TEXT P("other", "a")},
        {"f", TEXT P("short", "é")},
        {"f", TEXT P("short", "abcd")},
        {"f", TEXT P("pick", "3")},
        {"f", TEXT P("list", "[1, 2, 3]")},
        {"f", TEXT P("list", "[1], \"any\": 1")},
        {"f", P("text", "\xff")},
        {"f", P("text", "<|im_start|>")},
        {"f", P("text", "a</parameter>b")},
        {"g", ""},
    };
    for (size_t i = 0; i < QW_COUNT(CASES); i++) {
        char *got = write_call(*state, CASES[i].name, CASES[i].parameters);
        char *want = requoted(CASES[i].arguments ? CASES[i].arguments : "masked");
        assert_string_equal(got ? got : "masked", want);
        free(want);
        free(got);
    }
}

static void control_tokens_are_not_their_spelling(void **state) {
    enum { END_OF_THOUGHT = END_OF_TURN + 2, CALL_START };
    rig *r = *state;
    qw_conversation c = {.tools = {r->tools, 1}, .format = {.wanted = true}};
    qw_constraint *constraint = create(r, &c, true);
    CHECK(!is_allowed(constraint, END_OF_TURN) && is_allowed(constraint, 0xff));
    CHECK(qw_constraint_take(constraint, END_OF_THOUGHT) &&
          qw_constraint_take_text(constraint, QW_STR("\n\n")));
    CHECK(is_allowed(constraint, CALL_START) && !is_allowed(constraint, '<'));
    CHECK(qw_constraint_take_text(constraint, QW_STR("{\"<|im_end|><tool_call>")));
    for (qw_token token = END_OF_TURN; token < TOKENS; token++)
        CHECK(!is_allowed(constraint, token));
    qw_constraint_free(constraint);
}

static void a_mention_of_the_tag_is_not_forced_into_a_call(void **state) {
    static const struct {
        const char *text;
        bool must_call;
    } CASES[] = {{"the <tool_call>", false},
                 {"`<tool_call>` is\n", false},
                 {"<tool_call>", true},
                 {"so\n<tool_call>", true},
                 {"so <tool_call>\n", true}};
    rig *r = *state;
    for (size_t i = 0; i < QW_COUNT(CASES); i++) {
        qw_constraint *constraint = create(r, &(qw_conversation){.tools = {r->tools, 1}}, false);
        CHECK(qw_constraint_take_text(constraint, qw_str_of(CASES[i].text)));
        CHECK(is_allowed(constraint, 'x') != CASES[i].must_call);
        CHECK(is_allowed(constraint, END_OF_TURN) != CASES[i].must_call);
        qw_constraint_free(constraint);
    }
}

/* Writes random replies. The mask must never run empty, and must end most of them. */
static void check_no_dead_end(const rig *r, const qw_conversation *c) {
    enum { REPLIES = 6, LONGEST = 400 };
    uint64_t seed = 3;
    size_t ended = 0;
    for (size_t i = 0; i < REPLIES; i++) {
        qw_constraint *constraint = create(r, c, false);
        qw_tokens reply = {0};
        for (qw_token token = 0;
             token != END_OF_TURN && token != END_OF_TURN + 1 && reply.count < LONGEST;) {
            token = check_mask(r, NULL, constraint, &reply, &seed);
            CHECK(qw_constraint_take(constraint, token));
            QW_PUSH(&reply, token);
        }
        ended += reply.count < LONGEST;
        free(reply.items);
        qw_constraint_free(constraint);
    }
    CHECK(ended > REPLIES / 2);
}

static void schemas_with_few_values_have_no_dead_end(void **state) {
    static const char *const TIGHT[] = {
        "{'type': 'string', 'pattern': '^(aaa|éééé😀)*$', 'minLength': 7, 'maxLength': 8}",
        "{'type': 'string', 'pattern': '^\\\\n?</parameter(>|>>|é)\\\\n?$'}",
        "{'type': 'number', 'multipleOf': 0.35, 'minimum': 10, 'maximum': 11}",
        "{'type': 'array', 'uniqueItems': true, 'minItems': 12, 'items': {'type': 'integer', "
        "'minimum': 0, 'maximum': 11}}",
        "{'type': 'array', 'uniqueItems': true, 'minItems': 7, 'items': {'type': 'string', "
        "'pattern': '^[aé]*$', 'maxLength': 2}}",
        "{'type': 'array', 'uniqueItems': true, 'minItems': 6, 'items': {'type': 'object', "
        "'properties': {'a': {'type': 'boolean'}, 'b': {'enum': [1, 'the']}}, 'required': ['a']}}",
        "{'type': 'array', 'uniqueItems': true, 'items': {'type': 'array', 'uniqueItems': true, "
        "'items': {'type': 'boolean'}}}",
        "{'type': 'object', 'minProperties': 4, 'properties': {'a': {'const': 1}}, "
        "'patternProperties': {'^[ab]b?$': {'const': 1}}, 'additionalProperties': false}",
        "{'type': 'object', 'maxProperties': 2, 'required': ['z'], 'properties': {'a': {'const': "
        "1}, 'b': {'const': 1}, 'z': {'const': 1}}}",
    };
    for (size_t i = 0; i < QW_COUNT(TIGHT); i++) {
        char *quoted = qw_format("{'properties': {'text': %s}, 'required': ['text']}", TIGHT[i]);
        char *text = requoted(quoted);
        qw_json *schema = NULL;
        qw_error err;
        CHECK_OK(qw_json_parse(qw_str_of(text), SIZE_MAX, &schema, &err));
        qw_tool tool = {QW_STR("f"), .parameters = schema, .strict = true};
        qw_json *value = qw_json_get(qw_json_get(schema, "properties"), "text");
        check_no_dead_end(*state, &(qw_conversation){.format = {true, true, value}});
        check_no_dead_end(*state, &(qw_conversation){.tools = {&tool, 1},
                                                     .call_policy = QW_CALLS_REQUIRED,
                                                     .single_call = true});
        qw_json_free(schema);
        free(text);
        free(quoted);
    }
}

static void a_vocabulary_that_lacks_a_byte_leaves_only_an_end_that_is_rejected(void **state) {
    qw_tokenizer tokenizer = {0};
    qw_vocab_init(&tokenizer.vocab, 2, 0);
    qw_vocab_add(&tokenizer.vocab, 0, QW_STR("a"));
    qw_vocab_add_control(&tokenizer.vocab, 1, QW_STR("<|im_end|>"));
    qw_token_index *index = qw_token_index_create(&tokenizer.vocab);
    qw_conversation c = {.format = {.wanted = true, .regex = QW_STR("b")}};
    qw_constraint *constraint = NULL;
    qw_error err;
    CHECK_OK(qw_constraint_create(&c, &tokenizer, index, (qw_reply_layout){0}, &constraint, &err));
    const qw_mask *mask = qw_constraint_mask(constraint);
    CHECK(mask->fill(mask->context)[0] == 2 && !qw_constraint_take(constraint, 1));
    qw_constraint_free(constraint);
    qw_token_index_free(index);
    qw_vocab_free(&tokenizer.vocab);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(masks_hold_exactly_the_tokens_whose_bytes_fit),
        cmocka_unit_test(calls_reach_the_client_as_they_were_judged),
        cmocka_unit_test(control_tokens_are_not_their_spelling),
        cmocka_unit_test(a_mention_of_the_tag_is_not_forced_into_a_call),
        cmocka_unit_test(schemas_with_few_values_have_no_dead_end),
        cmocka_unit_test(a_vocabulary_that_lacks_a_byte_leaves_only_an_end_that_is_rejected),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
