#include "reply/reply_matcher.h"

#include <stdlib.h>

#include "base/log.h"
#include "grammar/schema.h"
#include "grammar/schema_compile.h"

enum {
    START,
    TEXT,
    JSON,
    STRING, /* An answer that is held to a regular expression or to choices. */
    CALL_START,
    NAME,
    MEMBER, /* After the '<' of a parameter's tag or of </function>. */
    KEY,
    VALUE,
    CALL_END,
    AFTER_CALL,
};

#define VALUE_END "\n" QW_PARAMETER_END

/* --- Setting up --- */

typedef struct {
    qw_reply_matcher *matcher;
    const qw_conversation *conversation;
    qw_reply_layout layout;
    bool marks_calls;
    qw_enforcement not_strict; /* For the schemas that are not strict. */
    bool used_not_strict;
} setup;

static bool is_named(const qw_conversation *c) {
    return c->call_policy == QW_CALLS_REQUIRED && c->required_tool.size > 0;
}

static qw_enforcement enforcement_for(setup *s, bool strict) {
    s->used_not_strict |= !strict;
    return strict ? QW_ENFORCE_STRICT : s->not_strict;
}

/* `what` is "value" or "call", and `more_causes` ends the list of possible causes. */
static qw_status check_not_empty(const qw_grammar *g, qw_rule_id rule, const char *what,
                                 const char *more_causes, qw_error *err) {
    if (g->rules.items[rule].height != QW_EMPTY) return QW_OK;
    qw_buf property = {0};
    qw_blame_property(g, rule, &property);
    qw_error_set(err,
                 "no %s fits the schema%s%s%s: it contradicts itself, needs more than %d levels of "
                 "nesting, or leaves no value that qwarm can show to satisfy its 'not', 'oneOf' or "
                 "'uniqueItems'%s",
                 what, property.size ? " at the property '" : "", qw_buf_str(&property).data,
                 property.size ? "'" : "", QW_MAX_NESTING, more_causes);
    qw_buf_free(&property);
    return QW_INVALID;
}

static qw_status check_tool(const qw_grammar *g, const qw_tool *tool, qw_rule_id rule,
                            qw_error *err) {
    if (!qw_name_fits_tag(tool->name))
        return QW_FAIL(
            err, QW_INVALID,
            "a name has at most %d bytes, and no '<', '>', line break or space around it",
            QW_MAX_NAME_BYTES);
    bool is_object = qw_schema_types_at(tool->parameters, NULL, 0) & QW_TYPE_OBJECT;
    if (!is_object && g->rules.items[rule].height == QW_EMPTY)
        return QW_FAIL(err, QW_INVALID, "no call fits the schema, since its type is not 'object'");
    return check_not_empty(
        g, rule, "call", "; or it requires a parameter whose name or value a tag cannot hold", err);
}

static qw_status add_tool(setup *s, const qw_tool *tool, qw_error *err) {
    qw_reply_matcher *m = s->matcher;
    bool is_checked = tool->strict || s->conversation->call_policy == QW_CALLS_REQUIRED;
    if (!is_checked && m->unchecked_arguments == QW_RULE_ANY)
        QW_TRY(qw_compile_free_arguments(&m->grammar, &m->unchecked_arguments, err));
    qw_rule_id rule = m->unchecked_arguments;
    if (is_checked)
        QW_TRY(qw_compile_arguments(&m->grammar, tool->parameters, enforcement_for(s, tool->strict),
                                    &rule, err));
    qw_status st = check_tool(&m->grammar, tool, rule, err);
    if (st == QW_OK)
        QW_PUSH(&m->names, (qw_entry){qw_str_of(qw_format("%s>", tool->name.data)), .rule = rule});
    /* A tool that cannot be called even by its basic keywords is left out, unless it is strict or
     * the one that is named. */
    bool may_be_left_out = !tool->strict && !is_named(s->conversation) &&
                           (s->not_strict == QW_ENFORCE_BASIC || !qw_name_fits_tag(tool->name));
    return may_be_left_out ? QW_OK : st;
}

static qw_status add_tools(setup *s, qw_error *err) {
    const qw_conversation *c = s->conversation;
    for (const qw_tool *tool = c->tools.items; tool < c->tools.items + c->tools.count; tool++) {
        if (tool->name.size == 0 || tool->forbidden || qw_tools_find(&c->tools, tool->name) != tool)
            continue;
        if (is_named(c) && !qw_str_equal(tool->name, c->required_tool)) continue;
        qw_status st = add_tool(s, tool, err);
        if (st == QW_OK) continue;
        qw_error_prefix(err, "the tool '%.*s'", (int)qw_min(tool->name.size, 100), tool->name.data);
        return st;
    }
    if (s->matcher->names.count > 0) qw_entries_sort(&s->matcher->names);
    return QW_OK;
}

static qw_status add_format(setup *s, const qw_output_format *format, qw_error *err) {
    qw_reply_matcher *m = s->matcher;
    qw_grammar *g = &m->grammar;
    if (m->answer == QW_ANSWER_STRING) {
        /* Line breaks right after the reasoning are not part of the answer. */
        QW_TRY(qw_compile_text(g, format->regex, format->choices, m->layout.after_reasoning,
                               &m->answer_rule, err));
        return g->rules.items[m->answer_rule].height != QW_EMPTY
                   ? QW_OK
                   : QW_FAIL(err, QW_INVALID, "no answer matches it");
    }
    if (format->schema)
        QW_TRY(qw_compile_schema(g, format->schema, enforcement_for(s, format->strict),
                                 &m->answer_rule, err));
    return check_not_empty(g, m->answer_rule, "value", "", err);
}

static qw_answer_kind answer_kind_of(const qw_conversation *c) {
    if (c->call_policy == QW_CALLS_REQUIRED) return QW_ANSWER_NONE;
    if (!c->format.wanted) return QW_ANSWER_FREE;
    return c->format.regex.data || c->format.choices ? QW_ANSWER_STRING : QW_ANSWER_JSON;
}

static qw_status set_up(setup *s, qw_error *err) {
    qw_reply_matcher *m = s->matcher;
    const qw_conversation *c = s->conversation;
    *m = (qw_reply_matcher){.answer = answer_kind_of(c),
                            .answer_rule = QW_RULE_OBJECT,
                            .layout = s->layout,
                            .marks_calls = s->marks_calls,
                            .single_call = c->single_call || is_named(c)};
    qw_grammar_init(&m->grammar);
    qw_status st = m->answer >= QW_ANSWER_JSON ? add_format(s, &c->format, err) : QW_OK;
    if (st != QW_OK) {
        qw_error_prefix(err, "'%s'", c->format.field);
        return st;
    }
    if (c->call_policy != QW_CALLS_NONE && c->tools.count > 0) QW_TRY(add_tools(s, err));
    if (m->answer == QW_ANSWER_NONE && m->names.count == 0)
        return QW_FAIL(err, QW_INVALID,
                       "'tool_choice' requires a call, and no call fits any of the allowed tools");
    qw_json_matcher_init(&m->json, &m->grammar);
    return QW_OK;
}

/* If the schemas that are not strict cannot be compiled in full, they are tried again with only
 * their basic keywords. */
qw_status qw_reply_matcher_init(qw_reply_matcher *m, const qw_conversation *c,
                                qw_reply_layout layout, bool marks_calls, qw_error *err) {
    setup s = {m, c, layout, marks_calls, QW_ENFORCE_POSSIBLE};
    qw_status st = set_up(&s, err);
    if (st == QW_OK || !s.used_not_strict) return st;
    qw_error first = *err;
    qw_reply_matcher_free(m);
    s.not_strict = QW_ENFORCE_BASIC;
    QW_TRY(set_up(&s, err));
    qw_warn("the schemas that are not strict are held only to their basic keywords: %s",
            first.message);
    return QW_OK;
}

void qw_reply_matcher_free(qw_reply_matcher *m) {
    for (size_t i = 0; i < m->names.count; i++) free((void *)m->names.items[i].spelling.data);
    free(m->names.items);
    qw_json_matcher_free(&m->json);
    qw_grammar_free(&m->grammar);
}

qw_reply_cursor qw_reply_start(qw_reply_matcher *m) {
    if (m->answer == QW_ANSWER_FREE) return (qw_reply_cursor){.phase = TEXT};
    bool has_gap = m->layout.after_reasoning && !m->layout.is_compact;
    qw_reply_cursor c = {.phase = START, .tag = has_gap ? "\n\n" : NULL};
    if (m->answer != QW_ANSWER_NONE) c.json = qw_cursor_start(&m->json, m->answer_rule, true, 0);
    if (m->answer == QW_ANSWER_STRING) qw_cursor_take(&m->json, &c.json, '"');
    return c;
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

static bool end_string(qw_json_matcher *json, qw_cursor *c, size_t depth) {
    return qw_cursor_take(json, c, '"') && qw_cursor_end_value(json, c, depth);
}

/* A value such as 7 that fits both as a string and as other JSON is the latter, as in the parser.
 */
static void try_closing(qw_reply_matcher *m, qw_reply_cursor *c) {
    c->closed = c->typed;
    c->closed_typed = !(c->word && *c->word) && qw_cursor_end_value(&m->json, &c->closed, 1);
    if (c->closed_typed) return;
    c->closed = c->json;
    end_string(&m->json, &c->closed, 1);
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
                               .calls = c->calls,
                               .phase = MEMBER,
                               .has_parameters = true,
                               .is_unchecked = c->is_unchecked,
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
    if (byte != '>') return qw_cursor_take_content(&m->json, &c->json, byte);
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
    c->names = qw_entries_narrow(m->names.items, c->names, c->offset++, byte);
    if (c->names.count == 0 || byte != '>') return c->names.count > 0;
    qw_rule_id rule = m->names.items[c->names.first].rule;
    *c = (qw_reply_cursor){qw_cursor_start(&m->json, rule, false, c->calls), .calls = c->calls + 1,
                           .is_unchecked = rule == m->unchecked_arguments};
    return qw_cursor_take(&m->json, &c->json, '{') && expect(c, "\n<", MEMBER);
}

/* After <tool_call>. */
static bool begin_call(const qw_reply_matcher *m, qw_reply_cursor *c) {
    c->names = (qw_range){0, (uint32_t)m->names.count};
    return m->names.count > 0 && expect(c, "\n<function=", NAME);
}

/* In free text, the opening tag starts a call if it begins or ends a line, whether it is a control
 * token or spelled out. Anywhere else the text only mentions it. */
static bool take_in_text(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte) {
    if (c->offset == strlen(QW_CALL_START) && byte == '\n')
        return begin_call(m, c) && qw_reply_take(m, c, byte, false);
    if (c->offset < strlen(QW_CALL_START) && byte == (uint8_t)QW_CALL_START[c->offset]) {
        c->offset++;
        return c->offset < strlen(QW_CALL_START) || c->is_mid_line || begin_call(m, c);
    }
    c->is_mid_line = byte != '\n';
    c->offset = byte == '<';
    return true;
}

static bool take_call_tag(const qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte,
                          bool marked) {
    const char *tag = c->phase == CALL_END ? QW_CALL_END : QW_CALL_START;
    if (marked != m->marks_calls || byte != (uint8_t)tag[c->offset++]) return false;
    if (tag[c->offset]) return true;
    if (c->phase != CALL_END) return begin_call(m, c);
    return expect(c, NULL, m->answer == QW_ANSWER_FREE && !m->single_call ? TEXT : AFTER_CALL);
}

static bool take_first(qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte, bool marked) {
    if (byte == '<' && m->names.count > 0 && marked == m->marks_calls)
        return expect(c, NULL, CALL_START) && take_call_tag(m, c, byte, marked);
    if (marked) return false;
    c->phase = m->answer == QW_ANSWER_STRING ? STRING : JSON;
    return qw_reply_take(m, c, byte, false);
}

static bool take_after_call(const qw_reply_matcher *m, qw_reply_cursor *c, uint8_t byte,
                            bool marked) {
    if (m->single_call) return false;
    expect(c, NULL, CALL_START);
    return m->layout.is_compact ? take_call_tag(m, c, byte, marked) : byte == '\n';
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
    case STRING: return qw_cursor_take_content(&m->json, &c->json, byte);
    case NAME: return take_in_name(m, c, byte);
    case MEMBER: return take_member(m, c, byte);
    case KEY: return take_in_key(m, c, byte);
    case VALUE: return take_in_value(m, c, byte);
    case AFTER_CALL: return take_after_call(m, c, byte, marked);
    default: return take_call_tag(m, c, byte, marked);
    }
}

/* --- Questions --- */

bool qw_reply_may_end(qw_reply_matcher *m, const qw_reply_cursor *c) {
    qw_cursor json = c->json;
    if (c->phase == JSON) return qw_cursor_end_value(&m->json, &json, 0);
    if (m->answer == QW_ANSWER_STRING && (c->phase == STRING || (c->phase == START && !c->tag)))
        return end_string(&m->json, &json, 0);
    return c->phase == TEXT || c->phase == AFTER_CALL;
}

bool qw_reply_expects_control(const qw_reply_cursor *c, qw_str spelling) {
    if (c->phase == TEXT) return true;
    if (c->tag) return false;
    if (c->phase == CALL_END) return qw_str_is(spelling, QW_CALL_END);
    return (c->phase == START || c->phase == CALL_START || c->phase == AFTER_CALL) &&
           qw_str_is(spelling, QW_CALL_START);
}

bool qw_reply_open_strings(const qw_reply_matcher *m, const qw_reply_cursor *c,
                           qw_open_strings *out) {
    if (c->phase == TEXT) {
        QW_PUSH(out, (qw_open_string){{.most = QW_UNBOUNDED}});
        return true;
    }
    bool has_strings = c->phase == START || c->phase == JSON || c->phase == STRING ||
                       c->phase == KEY || c->phase == VALUE;
    if (c->tag || !has_strings) return false;
    bool as_string = qw_cursor_open_strings(&m->json, &c->json, out);
    return qw_cursor_open_strings(&m->json, &c->typed, out) && as_string;
}

bool qw_reply_follows_open_strings(const qw_reply_cursor *c) {
    return c->offset == 0 && qw_cursor_follows_open_strings(&c->json) &&
           qw_cursor_follows_open_strings(&c->typed);
}

bool qw_reply_in_doubt(const qw_reply_cursor *c) {
    return qw_uniqueness_in_doubt(&c->json.uniqueness) ||
           qw_uniqueness_in_doubt(&c->typed.uniqueness);
}

bool qw_reply_is_answer(const qw_reply_cursor *c) {
    return c->phase == JSON || c->phase == STRING;
}

bool qw_reply_is_in_value(const qw_reply_cursor *c) {
    return c->phase == VALUE;
}

unsigned qw_reply_value_types(const qw_reply_cursor *c) {
    if (c->is_unchecked) return 0;
    bool typed = c->closed_typed || qw_cursor_is_alive(&c->typed);
    return typed ? QW_TYPE_ANY & ~(unsigned)QW_TYPE_STRING : QW_TYPE_STRING;
}

void qw_reply_commit(qw_reply_matcher *m, qw_reply_cursor *c) {
    qw_cursor *const cursors[] = {&c->json, &c->typed, &c->closed};
    qw_json_matcher_commit(&m->json, cursors, QW_COUNT(cursors));
}
