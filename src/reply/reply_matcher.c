#include "reply/reply_matcher.h"

#include <stdlib.h>

#include "grammar/schema.h"
#include "grammar/schema_compile.h"
#include "reply/parser.h"

enum {
    START,
    TEXT,
    JSON,
    CALL_START,
    NAME,
    MEMBER, /* After the '<' of a parameter's tag or of </function>. */
    KEY,
    VALUE,
    CALL_END,
    AFTER_CALL,
};

/* Characters in the name of a parameter that no schema spells out. */
enum { LOOSE_KEY_LENGTH = QW_MAX_NAME_BYTES / 4 };

#define VALUE_END "\n</parameter>"

/* --- Setting up --- */

static bool is_named(const qw_conversation *c) {
    return c->call_policy == QW_CALLS_REQUIRED && c->required_tool.size > 0;
}

static bool is_empty(const qw_reply_matcher *m, qw_rule_id rule) {
    return m->grammar.rules.items[rule].height == QW_NEVER;
}

static qw_status check_tool(const qw_reply_matcher *m, qw_str name, qw_rule_id rule,
                            qw_error *err) {
    if (!qw_name_fits_tag(name))
        return QW_FAIL(
            err, QW_INVALID,
            "a name has at most %d bytes, and no '<', '>', line break or space around it",
            QW_MAX_NAME_BYTES);
    if (!is_empty(m, rule)) return QW_OK;
    return QW_FAIL(
        err, QW_INVALID,
        "no call fits the schema: it contradicts itself, is not of an object, needs more than %d "
        "levels of nesting, or requires a parameter whose name a tag cannot hold",
        QW_MAX_NESTING);
}

/* A tool that cannot be called is left out, unless it is strict or the one that is named. */
static qw_status add_tool(qw_reply_matcher *m, const qw_conversation *c, const qw_tool *tool,
                          qw_error *err) {
    qw_rule_id rule = QW_RULE_OBJECT;
    if (tool->strict || c->call_policy == QW_CALLS_REQUIRED)
        QW_TRY(qw_compile_schema(&m->grammar, QW_FROM_ARGUMENTS, tool->parameters, tool->strict,
                                 &rule, err));
    qw_status st = check_tool(m, tool->name, rule, err);
    if (st != QW_OK) return tool->strict || is_named(c) ? st : QW_OK;
    QW_PUSH(&m->names, (qw_word){qw_str_of(qw_format("%s>", tool->name.data)), .rule = rule});
    return QW_OK;
}

static qw_status add_tools(qw_reply_matcher *m, const qw_conversation *c, qw_error *err) {
    for (const qw_tool *tool = c->tools.items; tool < c->tools.items + c->tools.count; tool++) {
        if (tool->name.size == 0 || qw_tools_find(&c->tools, tool->name) != tool) continue;
        if (is_named(c) && !qw_str_equal(tool->name, c->required_tool)) continue;
        qw_status st = add_tool(m, c, tool, err);
        if (st == QW_OK) continue;
        qw_error_prefix(err, "the tool '%.*s'", (int)qw_min(tool->name.size, 100), tool->name.data);
        return st;
    }
    if (m->names.count > 0) qw_words_sort(&m->names);
    return QW_OK;
}

static qw_status add_format(qw_reply_matcher *m, const qw_output_format *format, qw_error *err) {
    m->format = QW_RULE_OBJECT;
    if (format->schema)
        QW_TRY(qw_compile_schema(&m->grammar, QW_FROM_SCHEMA, format->schema, format->strict,
                                 &m->format, err));
    if (!is_empty(m, m->format)) return QW_OK;
    return QW_FAIL(
        err, QW_INVALID,
        "no value fits the schema: it contradicts itself, or needs more than %d levels of nesting",
        QW_MAX_NESTING);
}

qw_status qw_reply_matcher_init(qw_reply_matcher *m, const qw_conversation *c, bool marks_calls,
                                qw_error *err) {
    bool required = c->call_policy == QW_CALLS_REQUIRED;
    *m = (qw_reply_matcher){.has_format = c->format.wanted && !required,
                            .has_text = !c->format.wanted && !required,
                            .single_call = c->single_call || is_named(c),
                            .marks_calls = marks_calls};
    qw_grammar_init(&m->grammar);
    qw_status st = m->has_format ? add_format(m, &c->format, err) : QW_OK;
    if (st != QW_OK) {
        qw_error_prefix(err, "'%s'", c->format.field);
        return st;
    }
    if (c->call_policy != QW_CALLS_NONE && c->tools.count > 0) QW_TRY(add_tools(m, c, err));
    if (required && m->names.count == 0)
        return QW_FAIL(err, QW_INVALID,
                       "'tool_choice' requires a call, and no call fits any of the tools");
    qw_json_matcher_init(&m->json, &m->grammar);
    return QW_OK;
}

void qw_reply_matcher_free(qw_reply_matcher *m) {
    for (size_t i = 0; i < m->names.count; i++) free((void *)m->names.items[i].spelling.data);
    free(m->names.items);
    qw_json_matcher_free(&m->json);
    qw_grammar_free(&m->grammar);
}

qw_reply_cursor qw_reply_start(qw_reply_matcher *m, bool after_reasoning) {
    if (m->has_text) return (qw_reply_cursor){.phase = TEXT};
    return (qw_reply_cursor){.phase = START, .tag = after_reasoning ? "\n\n" : NULL};
}

/* --- A parameter's value --- */

/* Qwen3.5's template shows the model Python's spellings, so it writes them too. */
static bool begin_value(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte) {
    static const struct {
        const char *python, *json;
    } WORDS[] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    c->has_value = true;
    for (size_t i = 0; i < QW_COUNT(WORDS); i++) {
        if (byte != (uint8_t)WORDS[i].python[0]) continue;
        c->word = WORDS[i].python + 1;
        return qw_cursor_take_text(&m->json, &c->typed, WORDS[i].json);
    }
    return byte > ' ' && byte != '"' && qw_cursor_take(&m->json, &c->typed, byte);
}

static bool take_typed(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte) {
    if (!qw_cursor_is_alive(&c->typed)) return false;
    if (!c->has_value) return begin_value(m, c, byte);
    if (c->word) return *c->word && byte == (uint8_t)*c->word++;
    /* The value ends where its parameter does: it may not go on into the call's own object. */
    if (c->typed.depth == 1 && (byte <= ' ' || byte == ',' || byte == '}')) return false;
    return qw_cursor_take(&m->json, &c->typed, byte);
}

/* Text that is also other JSON that fits is taken for that, as the parser always does. */
static void try_closing(qw_reply_matcher *m, qw_reply_cursor *c) {
    c->closed = c->typed;
    c->closed_typed = !(c->word && *c->word) && qw_cursor_end_value(&m->json, &c->closed, 1);
    if (c->closed_typed) return;
    c->closed = c->json;
    if (qw_cursor_take(&m->json, &c->closed, '"')) qw_cursor_end_value(&m->json, &c->closed, 1);
}

/* The first end tag ends the value. The line break before it may be left out. */
static bool take_in_value(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte) {
    if (c->offset > 0 && byte == (uint8_t)VALUE_END[c->offset]) {
        c->offset++;
    } else if (byte == '\n' || byte == '<') {
        c->offset = byte == '\n' ? 1 : 2;
        try_closing(m, c);
    } else if (c->offset > 0) {
        c->offset = 0;
        c->closed = (qw_cursor){0};
        c->closed_typed = false;
    }
    if (c->offset == strlen(VALUE_END)) {
        *c = (qw_reply_cursor){c->closed,
                               .tag = "\n<",
                               .phase = MEMBER,
                               .has_parameters = true,
                               .is_loose = c->is_loose,
                               .closed_typed = c->closed_typed};
        return qw_cursor_is_alive(&c->json);
    }
    bool typed = take_typed(m, c, byte);
    if (!typed && qw_cursor_is_alive(&c->typed)) c->typed = (qw_cursor){0};
    return qw_cursor_take_content(&m->json, &c->json, byte) || typed ||
           qw_cursor_is_alive(&c->closed);
}

/* --- Calls --- */

static bool expect(qw_reply_cursor *c, const char *tag, uint8_t phase) {
    c->tag = tag;
    c->phase = phase;
    c->offset = 0;
    return true;
}

static bool take_in_key(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte) {
    if (byte != '>') {
        if (byte == '<' || byte == '\n' || byte == 0) return false;
        return qw_cursor_take_content(&m->json, &c->json, byte) &&
               (!c->is_loose || c->json.length <= LOOSE_KEY_LENGTH);
    }
    if (!qw_cursor_take_text(&m->json, &c->json, "\":")) return false;
    c->typed = c->json;
    c->closed_typed = false;
    qw_cursor_take(&m->json, &c->json, '"');
    return expect(c, "\n", VALUE);
}

static bool take_member(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte) {
    if (byte == '/')
        return qw_cursor_take(&m->json, &c->json, '}') && expect(c, "function>\n", CALL_END);
    return byte == 'p' &&
           qw_cursor_take_text(&m->json, &c->json, c->has_parameters ? ",\"" : "\"") &&
           expect(c, "arameter=", KEY);
}

static bool take_in_name(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte) {
    c->names = qw_words_narrow(m->names.items, c->names, c->offset++, byte);
    if (c->names.count == 0 || byte != '>') return c->names.count > 0;
    qw_rule_id rule = m->names.items[c->names.first].rule;
    *c = (qw_reply_cursor){qw_cursor_start(&m->json, rule, false),
                           .is_loose = rule == QW_RULE_OBJECT};
    return qw_cursor_take(&m->json, &c->json, '{') && expect(c, "\n<", MEMBER);
}

/* After <tool_call>. */
static bool begin_call(const qw_reply_matcher *m, qw_reply_cursor *c) {
    c->names = (qw_range){0, (uint32_t)m->names.count};
    return m->names.count > 0 && expect(c, "\n<function=", NAME);
}

/* The parser takes the tag for a call however it is written, so here it always starts one. */
static bool take_in_text(const qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte) {
    c->offset = byte == (uint8_t)QW_CALL_START[c->offset] ? (uint16_t)(c->offset + 1) : byte == '<';
    return c->offset < strlen(QW_CALL_START) || begin_call(m, c);
}

static bool take_call_tag(const qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte,
                          bool marked) {
    const char *tag = c->phase == CALL_END ? QW_CALL_END : QW_CALL_START;
    if (marked != m->marks_calls || byte != (uint8_t)tag[c->offset++]) return false;
    if (tag[c->offset]) return true;
    if (c->phase != CALL_END) return begin_call(m, c);
    return expect(c, NULL, m->has_text && !m->single_call ? TEXT : AFTER_CALL);
}

static bool take_first(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte, bool marked) {
    if (byte == '<')
        return m->names.count > 0 && expect(c, NULL, CALL_START) &&
               take_call_tag(m, c, byte, marked);
    if (!m->has_format) return false;
    c->phase = JSON;
    c->json = qw_cursor_start(&m->json, m->format, true);
    return qw_cursor_take(&m->json, &c->json, byte);
}

bool qw_reply_take(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte, bool marked) {
    if (c->tag) {
        if (byte != (uint8_t)*c->tag++) return false;
        if (!*c->tag) c->tag = NULL;
        return true;
    }
    switch (c->phase) {
    case START: return take_first(m, c, byte, marked);
    case TEXT: return take_in_text(m, c, byte);
    case JSON: return qw_cursor_take(&m->json, &c->json, byte);
    case NAME: return take_in_name(m, c, byte);
    case MEMBER: return take_member(m, c, byte);
    case KEY: return take_in_key(m, c, byte);
    case VALUE: return take_in_value(m, c, byte);
    case AFTER_CALL: return byte == '\n' && !m->single_call && expect(c, NULL, CALL_START);
    default: return take_call_tag(m, c, byte, marked);
    }
}

/* --- Questions --- */

bool qw_reply_may_end(qw_reply_matcher *m, const qw_reply_cursor *c) {
    qw_cursor json = c->json;
    if (c->phase == JSON) return qw_cursor_end_value(&m->json, &json, 0);
    return c->phase == TEXT || c->phase == AFTER_CALL;
}

bool qw_reply_expects_control(const qw_reply_cursor *c, qw_str spelling) {
    if (c->phase == TEXT) return true;
    if (c->tag) return false;
    if (c->phase == CALL_END) return qw_str_is(spelling, QW_CALL_END);
    return (c->phase == START || c->phase == CALL_START) && qw_str_is(spelling, QW_CALL_START);
}

uint32_t qw_reply_room(const qw_reply_cursor *c) {
    if (c->phase == TEXT) return QW_UNBOUNDED;
    if (c->tag) return 0;
    if (c->phase == KEY)
        return qw_cursor_room(&c->json) > 0 ? LOOSE_KEY_LENGTH - c->json.length : 0;
    if (c->phase != JSON && c->phase != VALUE) return 0;
    return (uint32_t)qw_max(qw_cursor_room(&c->json), qw_cursor_room(&c->typed));
}

void qw_reply_drop_room(qw_reply_cursor *c) {
    qw_cursor_drop_room(&c->json);
    qw_cursor_drop_room(&c->typed);
}

bool qw_reply_is_json(const qw_reply_cursor *c) {
    return c->phase == JSON;
}

bool qw_reply_is_in_value(const qw_reply_cursor *c) {
    return c->phase == VALUE;
}

unsigned qw_reply_value_types(const qw_reply_cursor *c) {
    if (c->is_loose) return 0;
    bool typed = c->closed_typed || qw_cursor_is_alive(&c->typed);
    return typed ? QW_TYPE_ANY & ~(unsigned)QW_TYPE_STRING : QW_TYPE_STRING;
}

void qw_reply_compact(qw_reply_matcher *m, qw_reply_cursor *c) {
    qw_cursor *const cursors[] = {&c->json, &c->typed, &c->closed};
    qw_json_matcher_compact(&m->json, cursors, QW_COUNT(cursors));
}
