/* Masks against taking each token's bytes one by one, and constrained calls through the parser.
 * tests/e2e/grammar/test_structured.py compares the grammar itself with the jsonschema package. */
#include "base/utf8.h"
#include "reply/constraint.h"
#include "reply/loop.h"
#include "support/check.h"

/* Single quotes stand for double ones. */
static const char SCHEMA[] =
    "{'type': 'object', 'required': ['text'], 'properties': {"
    "'text': {'type': 'string'}, 'short': {'type': 'string', 'minLength': 2, 'maxLength': 3},"
    "'either': {'type': ['string', 'integer', 'null'], 'minimum': 5}, 'any': {},"
    "'pick': {'enum': ['1', 2, 'a\\nb', 'the same', true]},"
    "'mixed': {'anyOf': [{'type': 'string', 'maxLength': 1}, {'const': 'the longer one'}]},"
    "'map': {'properties': {'the': {'type': 'null'}}, 'additionalProperties': {'maxLength': 4}},"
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
    CHECK_OK(qw_constraint_create(c, &r->tokenizer, r->index, thinking, &constraint, &err));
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

/* Checks the mask, and draws from it with a liking for the longer tokens. */
static qw_token check_mask(const rig *r, const qw_conversation *c, qw_constraint *constraint,
                           const qw_tokens *reply, uint64_t *seed) {
    const qw_mask *mask = qw_constraint_mask(constraint);
    const uint64_t *bits = mask->fill(mask->context);
    qw_token drawn = QW_NO_TOKEN;
    size_t total = 0;
    for (qw_token token = 0; token < TOKENS; token++) {
        bool allowed = bits[token / 64] >> token % 64 & 1;
        CHECK(allowed == mask->allows(mask->context, token));
        if (token < END_OF_TURN && random_below(seed, token < 256 ? 100 : 10) == 0)
            CHECK(allowed == replays(r, c, reply, token));
        size_t weight = !allowed ? 0 : token < 256 ? 1 : 20;
        total += weight;
        if (weight > 0 && random_below(seed, total) < weight) drawn = token;
    }
    CHECK(drawn != QW_NO_TOKEN);
    return drawn;
}

static void masks_hold_exactly_the_tokens_whose_bytes_fit(void **state) {
    enum { REPLIES = 120, LONGEST = 200 };
    rig *r = *state;
    const qw_conversation conversations[] = {
        {.format = {.wanted = true, .schema = r->schema}},
        {.tools = {r->tools, 2}, .call_policy = QW_CALLS_REQUIRED},
        {.tools = {r->tools, 2}},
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

static void a_dead_end_leaves_only_an_end_that_is_rejected(void **state) {
    qw_json *schema =
        json_tokener_parse("{\"properties\": {\"a\": {\"const\": \"</parameter>\"}}}");
    qw_tool tool = {QW_STR("f"), .parameters = schema, .strict = true};
    qw_constraint *constraint = create(*state, &(qw_conversation){.tools = {&tool, 1}}, false);
    CHECK(qw_constraint_take_text(constraint,
                                  QW_STR("<tool_call>\n<function=f>\n<parameter=a>\n</parameter")));
    const qw_mask *mask = qw_constraint_mask(constraint);
    const uint64_t *bits = mask->fill(mask->context);
    for (qw_token token = 0; token < TOKENS; token++)
        CHECK((bits[token / 64] >> token % 64 & 1) == (token == END_OF_TURN));
    CHECK(!qw_constraint_take(constraint, END_OF_TURN));
    qw_constraint_free(constraint);
    qw_json_free(schema);
}

/* How many tokens pass before the loop is noticed. Every `flaw`th token is new. */
static size_t tokens_until_noticed(size_t opening, size_t period, size_t flaw) {
    enum { LONGEST = 10000 };
    qw_loop_watch watch = {0};
    qw_tokens tokens = {0};
    size_t found = 0;
    for (size_t i = 0; i < LONGEST && !found; i++) {
        QW_PUSH(&tokens, (qw_token)(i < opening || (i + 1) % flaw == 0 ? LONGEST + i : i % period));
        found = qw_loop_watch_step(&watch, &tokens);
    }
    CHECK(found == 0 || found == period);
    free(tokens.items);
    return found ? tokens.count : 0;
}

static void only_exact_and_long_loops_are_noticed(void **state) {
    CHECK(tokens_until_noticed(0, 1, SIZE_MAX) == 2048);
    CHECK(tokens_until_noticed(100, 37, SIZE_MAX) == 2148);
    CHECK(tokens_until_noticed(5, 1024, SIZE_MAX) == 5 + 8 * 1024);
    CHECK(tokens_until_noticed(0, 1025, SIZE_MAX) == 0);
    CHECK(tokens_until_noticed(0, 3, 2048) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(masks_hold_exactly_the_tokens_whose_bytes_fit),
        cmocka_unit_test(calls_reach_the_client_as_they_were_judged),
        cmocka_unit_test(control_tokens_are_not_their_spelling),
        cmocka_unit_test(a_dead_end_leaves_only_an_end_that_is_rejected),
        cmocka_unit_test(only_exact_and_long_loops_are_noticed),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
