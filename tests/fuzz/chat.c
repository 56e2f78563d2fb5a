/* Requests, the model's output, and schemas. */
#include <stdlib.h>

#include "api/generation_request.h"
#include "api/routes.h"
#include "base/utf8.h"
#include "fuzz.h"
#include "reply/constraint.h"
#include "runtime/runtime.h"

typedef struct {
    qw_runtime_config options;
    qw_runtime runtime;
    qw_service service;
} server;

/* It lives as long as the process. */
static server *the_server(void) {
    static server s;
    if (s.runtime.chat) return &s;
    s.options = qw_runtime_config_default();
    s.options.backend = QW_BACKEND_CPU;
    s.options.threads = 1;
    s.options.context = 1024;
    s.options.cache_disabled = s.options.allow_forced_output = true;
    qw_error err;
    if (qw_runtime_open(&s.runtime, "random:tiny:1", &s.options, (qw_observer){0}, (qw_progress){0},
                        &err) != QW_OK)
        abort();
    return &s;
}

static void check_json(qw_str text) {
    qw_json *json = NULL;
    qw_error err;
    assert(qw_utf8_valid_prefix(text) == text.size);
    qw_status st = qw_json_parse(text, SIZE_MAX, &json, &err);
    assert(st == QW_OK || strstr(err.message, "nest"));
    qw_json_free(json);
}

static void check_stream(qw_str text) {
    for (size_t end = 0; (end = qw_str_find(text, QW_STR("\n"))) != QW_NOWHERE;
         text = qw_str_from(text, end + 1))
        if (qw_str_starts(text, "data: {"))
            check_json(qw_str_slice(text, strlen("data: "), end));
        else if (qw_str_starts(text, "{"))
            check_json(qw_str_slice(text, 0, end));
    assert(text.size == 0);
}

/* The first byte chooses the route, and the rest is the body. */
void fuzz_request(qw_str input) {
    static const char *const PATHS[] = {"/v1/chat/completions",
                                        "/v1/messages",
                                        "/v1/responses",
                                        "/v1/completions",
                                        "/v1/messages/count_tokens",
                                        "/tokenize",
                                        "/detokenize",
                                        "/apply-template",
                                        "/api/chat",
                                        "/api/generate",
                                        "/infill",
                                        "/completion"};
    enum { POLLS = 12 };
    qw_http_call call = {.service = &the_server()->service, .runtime = &the_server()->runtime};
    qw_error err;
    const char *other = NULL;
    if (input.size == 0 ||
        qw_json_parse(qw_str_from(input, 1), QW_MAX_BODY_VALUES, &call.body, &err) != QW_OK)
        return;
    const qw_route *route = qw_route_find("POST", PATHS[(uint8_t)input.data[0] % QW_COUNT(PATHS)],
                                          &call.argument, &other);
    if (qw_json_is_object(call.body) && route->handler(&call, &err) == QW_OK && !call.generation)
        check_json(qw_buf_str(&call.out));
    qw_generation_request *x = call.generation;
    for (size_t i = 0; x && !x->done; i++) {
        if (i >= POLLS) qw_engine_cancel(call.runtime->engine, x->id);
        qw_generation_request_poll(x, 0.01);
    }
    if (x) (x->stream ? check_stream : check_json)(qw_buf_str(&x->out));
    qw_generation_request_free(x);
    qw_json_free(call.body);
    qw_buf_free(&call.out);
}

/* The output's length picks the settings, and each "</think>" is the control token. */
static qw_reply parse(const qw_tools *tools, qw_str output, size_t piece_size) {
    qw_reply reply = {0};
    qw_parser parser;
    qw_parser_config config = {
        output.size % 2, tools, {&QW_STR("STOP"), 1}, .has_think_tags = true};
    qw_parser_init(&parser, &config, &reply);
    for (qw_str rest = output; rest.size > 0 && !qw_parser_stopped(&parser);) {
        size_t size =
            qw_min(qw_min(piece_size, rest.size), qw_str_find(rest, QW_STR(QW_THINK_END)));
        if (size > 0)
            qw_parser_feed(&parser, qw_str_slice(rest, 0, size));
        else
            qw_parser_feed_think_end(&parser, false);
        rest = qw_str_from(rest, size > 0 ? size : strlen(QW_THINK_END));
    }
    qw_parser_finish(&parser, output.size % 3 > 0);
    qw_parser_free(&parser);
    return reply;
}

/* The reply must not depend on how the output was cut, and a whole call's arguments are JSON. */
void fuzz_reply(qw_str input) {
    qw_conversation c = {0};
    qw_json *schema = json_tokener_parse("{\"properties\":{\"path\":{\"type\":\"string\"},"
                                         "\"limit\":{\"type\":\"integer\"},\"whole\":{\"type\":"
                                         "\"boolean\"},\"list\":{\"type\":\"array\"},\"any\":{"
                                         "\"type\":[\"object\",\"number\",\"null\",\"string\"]}}}");
    qw_conversation_add_tool(&c, QW_STR("read"), NULL, qw_conversation_keep_json(&c, schema));
    qw_reply whole = parse(&c.tools, input, qw_max(input.size, 1));
    qw_reply cut = parse(&c.tools, input, 1 + input.size % 5);
    assert(whole.finish == cut.finish && whole.items.count == cut.items.count);
    for (size_t i = 0; i < whole.items.count; i++) {
        const qw_item *item = &whole.items.items[i];
        assert(qw_str_equal(qw_buf_str(&item->text), qw_buf_str(&cut.items.items[i].text)));
        if (item->kind == QW_ITEM_CALL && item->complete) check_json(qw_buf_str(&item->text));
    }
    qw_reply_free(&whole);
    qw_reply_free(&cut);
    qw_conversation_free(&c);
}

/* Whatever the mask allows must be taken, and a reply that may end is JSON. */
static void walk(const qw_conversation *c, uint64_t seed) {
    qw_chat *chat = the_server()->runtime.chat;
    const qw_vocab *vocab = &qw_chat_tokenizer(chat)->vocab;
    qw_constraint *constraint = NULL;
    qw_buf text = {0};
    qw_error err;
    if (qw_constraint_create(c, qw_chat_tokenizer(chat), qw_chat_token_index(chat),
                             (qw_reply_layout){0}, &constraint, &err) != QW_OK)
        return;
    for (size_t step = 0; step < 48; step++) {
        const qw_mask *mask = qw_constraint_mask(constraint);
        const uint64_t *bits = mask->fill(mask->context);
        size_t token = qw_random_next(&seed) % vocab->size;
        for (size_t tried = 0; !(bits[token / 64] >> token % 64 & 1);
             token = (token + 1) % vocab->size)
            if (++tried == vocab->size) abort();
        assert(mask->allows(mask->context, (qw_token)token));
        bool taken = qw_constraint_take(constraint, (qw_token)token);
        bool ends = (qw_token)token == qw_chat_controls(chat)->end_of_turn ||
                    (qw_token)token == qw_chat_controls(chat)->end_of_text;
        assert(taken || ends);
        if (ends && taken && c->format.wanted) check_json(qw_buf_str(&text));
        if (ends) break;
        qw_buf_append(&text, qw_vocab_piece(vocab, (qw_token)token));
    }
    qw_buf_free(&text);
    qw_constraint_free(constraint);
}

/* As a format, and as the parameters of a required call. */
void fuzz_schema(qw_str input) {
    qw_json *schema = NULL;
    qw_error err;
    if (qw_json_parse(input, QW_MAX_BODY_VALUES, &schema, &err) != QW_OK) return;
    uint64_t seed = qw_checksum(input.data, input.size, 0).words[0];
    walk(&(qw_conversation){.format = {true, seed % 2, schema, .field = "schema"}}, seed);
    qw_conversation c = {.call_policy = QW_CALLS_REQUIRED};
    qw_conversation_add_tool(&c, QW_STR("read"), NULL, qw_conversation_keep_json(&c, schema));
    walk(&c, seed);
    qw_conversation_free(&c);
}
