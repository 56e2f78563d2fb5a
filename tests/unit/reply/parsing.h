/* parsing.h: runs the parser on a test's output, and describes the reply in one line:
 *     R[reasoning] T[text] C[name{arguments}] c[a call that broke off] and the finish reason. */
#pragma once
#include "base/utf8.h"
#include "reply/parser.h"
#include "support/check.h"

#define OPEN(name) "<tool_call>\n<function=" name ">\n"
#define CLOSE "</function>\n</tool_call>"
#define CALL_OF(name, body) OPEN(name) body CLOSE
#define CALL(body) CALL_OF("f", body)
#define ARG(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"
#define END_THINK "\x01" /* Stands for the control token. */

static const char SCHEMA[] =
    "{\"properties\": {\"text\": {\"type\": \"string\"}, \"count\": {\"type\": \"integer\"},"
    "\"path\": {\"type\": \"string\"}, \"ratio\": {\"type\": \"number\"},"
    "\"list\": {\"type\": \"array\"}, \"map\": {\"type\": \"object\"},"
    "\"rows\": {\"items\": {\"properties\": {\"n\": {\"type\": \"integer\"}}}},"
    "\"either\": {\"type\": [\"string\", \"integer\", \"array\"]},"
    "\"linked\": {\"$ref\": \"#/$defs/flag\"},"
    "\"loop\": {\"$ref\": \"#/properties/loop\"}, \"level\": {\"enum\": [\"1\", \"2\"]}},"
    "\"$defs\": {\"flag\": {\"oneOf\": [{\"type\": \"boolean\"}, {\"type\": \"null\"}]}}}";
static const char SCHEMA_WITH_REQUIRED[] =
    "{\"properties\": {\"path\": {\"type\": \"string\"}, \"count\": {\"type\": \"integer\"}},"
    "\"required\": [\"path\", \"count\"]}";

typedef struct {
    bool thinking, cut, single_call;
    bool forbids_g, strict;
    bool binding; /* How END_THINK is fed. */
    const char *stop, *continued;
    const qw_value_types *value_types;
} parse_options;

/* The tools are f, with SCHEMA, and g, with SCHEMA_WITH_REQUIRED. */
typedef struct {
    qw_tool tool_items[2];
    qw_tools tools;
    qw_str stop;
    bool binding;
    qw_reply reply;
    qw_parser parser;
} parsing;

static inline void parsing_begin(parsing *p, parse_options o) {
    *p = (parsing){{{QW_STR("f"), .parameters = json_tokener_parse(SCHEMA), .strict = o.strict},
                    {QW_STR("g"), .parameters = json_tokener_parse(SCHEMA_WITH_REQUIRED),
                     .forbidden = o.forbids_g}},
                   {p->tool_items, 2, 2},
                   qw_str_of(o.stop ? o.stop : ""),
                   o.binding};
    qw_parser_config config = {o.thinking,
                               &p->tools,
                               {&p->stop, o.stop != NULL},
                               .single_call = o.single_call,
                               .value_types = o.value_types,
                               .has_think_tags = true,
                               .continued = qw_str_of(o.continued ? o.continued : "")};
    qw_parser_init(&p->parser, &config, &p->reply);
}

static inline void parsing_free(parsing *p) {
    qw_parser_free(&p->parser);
    qw_reply_free(&p->reply);
    for (size_t i = 0; i < p->tools.count; i++)
        qw_json_free((qw_json *)p->tool_items[i].parameters);
}

/* Feeds pieces of 1 to `most` bytes. */
static inline void parsing_feed(parsing *p, qw_str output, size_t most, uint64_t seed) {
    while (output.size > 0) {
        size_t size = qw_min(most - random_below(&seed, most), output.size);
        size = qw_min(size, qw_str_find(qw_str_slice(output, 0, size), QW_STR(END_THINK)));
        if (size > 0)
            qw_parser_feed(&p->parser, qw_str_slice(output, 0, size));
        else
            qw_parser_feed_think_end(&p->parser, p->binding);
        output = qw_str_from(output, qw_max(size, 1));
    }
}

/* Also checks that all is UTF-8, and that a complete call is JSON. */
static inline void describe_items(const qw_reply *reply, qw_buf *out) {
    qw_buf_puts(out, "");
    for (size_t i = 0; i < reply->items.count; i++) {
        const qw_item *item = &reply->items.items[i];
        qw_str text = qw_buf_str(&item->text);
        qw_buf_printf(out, "%c[%s%s]", item->complete ? 'C' : "RTc"[item->kind],
                      qw_buf_str(&item->name).data, text.data);
        CHECK(qw_utf8_valid_prefix(text) == text.size);
        qw_json *arguments = NULL;
        qw_error err;
        if (item->complete) CHECK_OK(qw_json_parse(text, 1000000, &arguments, &err));
        qw_json_free(arguments);
    }
}

/* The caller frees the description. */
static inline qw_buf parse(qw_str output, parse_options o, size_t most, uint64_t seed) {
    parsing p;
    parsing_begin(&p, o);
    parsing_feed(&p, output, most, seed);
    qw_parser_finish(&p.parser, !o.cut);
    qw_buf out = {0};
    describe_items(&p.reply, &out);
    qw_buf_puts(&out, (const char *[]){"stop", "string", "calls", "length"}[p.reply.finish]);
    parsing_free(&p);
    return out;
}

static inline void expect(parse_options o, const char *output, const char *want) {
    static const size_t PIECES[] = {1, 5, 1000000};
    for (size_t i = 0; i < QW_COUNT(PIECES); i++) {
        qw_buf got = parse(qw_str_of(output), o, PIECES[i], 1);
        if (strcmp(got.data, want) != 0) FAIL("%s\ngives\n%s\nand not\n%s", output, got.data, want);
        qw_buf_free(&got);
    }
}

/* With thinking off, and a turn that the model ends. */
static inline void expect_reply(const char *output, const char *want) {
    expect((parse_options){0}, output, want);
}

static inline void expect_only_text(const char *output) {
    char *want = qw_format("T[%s]stop", output);
    expect_reply(output, want);
    free(want);
}
