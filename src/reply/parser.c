/* A call is
 *     <tool_call> <function=NAME> { <parameter=KEY> VALUE </parameter> } </function> </tool_call>
 * and values are raw text, so they may hold any of these tags. A tag therefore counts only where
 * the next one of the grammar follows it. */
#include "reply/parser.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/utf8.h"
#include "grammar/schema.h"

enum {
    MAX_GAP = 64, /* Bytes of space between tags. It bounds the look-ahead. */
    /* A call is kept from the stream until its arguments are this long, so that a short one that
     * breaks off never reaches the client as a call. */
    SHOW_BYTES = 256,
    LONGEST_SCALAR = 64,
    MAX_CALL_TRIES = 16,
};

typedef enum { NO, MAYBE, YES } answer;

typedef struct {
    answer answer;
    size_t size; /* Of the match, up to '|' if the pattern has one. */
    qw_str name;
} match;

static size_t span(qw_str text, size_t at, const char *set, bool inside, size_t most) {
    size_t size = 0;
    while (at + size < text.size && size <= most &&
           (text.data[at + size] && strchr(set, text.data[at + size])) == inside)
        size++;
    return size;
}

/* In a pattern '~' is optional space, '*' a name, '$' the end of the model's turn, and what follows
 * '|' is only looked at. */
static match match_one(const qw_parser *p, qw_str text, const char *pattern) {
    match m = {YES, QW_NOWHERE, QW_STR("")};
    size_t at = 0;
    for (; *pattern; pattern++) {
        if (*pattern == '|') {
            m.size = at;
        } else if (*pattern == '~' || *pattern == '*') {
            bool gap = *pattern == '~';
            size_t most = gap ? MAX_GAP : QW_MAX_NAME_BYTES;
            size_t size = span(text, at, gap ? QW_SPACE : "<>\n", gap, most);
            /* A key with NUL would be refused when the client sent the call back. */
            if (size > most || (size > 0 && memchr(text.data + at, 0, size))) return (match){NO};
            if (!gap) m.name = qw_str_slice(text, at, at + size);
            at += size;
        } else if (at == text.size) {
            if (!p->ended) return (match){MAYBE};
            if (*pattern != '$' || !p->ended_by_model) return (match){NO};
        } else if (*pattern == '$' || text.data[at++] != *pattern) {
            return (match){NO};
        }
    }
    m.size = qw_min(m.size, at);
    return m;
}

/* The first pattern that matches, once none before it still could. The list ends with NULL. */
static match match_first(const qw_parser *p, qw_str text, const char *const *patterns) {
    for (; *patterns; patterns++) {
        match m = match_one(p, text, *patterns);
        if (m.answer != NO) return m;
    }
    return (match){NO};
}

#define CALL_START "<tool_call>~<function=*>"
#define PARAMETER_START "~<parameter=*>"

/* Models sometimes leave out a closing tag. */
static const char *const CALL_ENDS[] = {"~</function>~</tool_call>",
                                        "~</function>~$",
                                        "~</function>|~<tool_call>",
                                        "~</tool_call>",
                                        "~$",
                                        NULL};

static match match_value_end(const qw_parser *p, qw_str text) {
    static const char *const ENDS[] = {"\n</parameter>", "</parameter>", NULL};
    match unclosed = match_one(p, text, "\n|</function>~</tool_call>~$");
    if (unclosed.answer != NO) return unclosed;
    match end = match_first(p, text, ENDS);
    if (end.answer != YES) return end;
    qw_str rest = qw_str_from(text, end.size);
    end.answer = match_one(p, rest, PARAMETER_START).answer;
    if (end.answer == NO) end.answer = match_first(p, rest, CALL_ENDS).answer;
    return end;
}

static qw_item *current_call(qw_parser *p) {
    return p->shown ? &p->reply->items.items[p->reply->items.count - 1] : &p->unshown;
}

static void show_call(qw_parser *p) {
    if (p->shown) return;
    QW_PUSH(&p->reply->items, p->unshown);
    p->unshown = (qw_item){0};
    p->shown = true;
    qw_stop_filter_break(&p->text);
}

static void begin_call(qw_parser *p, qw_str name) {
    qw_stop_filter_flush(&p->text, false);
    qw_buf_truncate(&p->source, 0);
    name = qw_utf8_trim(name);
    p->unshown = (qw_item){.kind = QW_ITEM_CALL, .tool = qw_tools_find(p->config.tools, name)};
    p->shown = false;
    snprintf(p->unshown.id, sizeof p->unshown.id, "%016" PRIx64,
             qw_random_next(&p->config.id_seed));
    qw_buf_append(&p->unshown.name, name);
    qw_buf_putc(&p->unshown.text, '{');
    p->state = QW_IN_CALL;
}

/* What looked like a call is none, so it was text. */
static void abandon_call(qw_parser *p) {
    qw_item_free(&p->unshown);
    if (!p->shown) qw_stop_filter_add(&p->text, qw_buf_str(&p->source));
    p->state = QW_IN_TEXT;
}

static void begin_value(qw_parser *p, qw_str name) {
    qw_item *call = current_call(p);
    qw_buf key = {0};
    qw_buf_append(&key, qw_utf8_trim(name));
    if (call->text.size > 1) qw_buf_puts(&call->text, ", ");
    qw_json_quote(&call->text, qw_buf_str(&key));
    qw_buf_puts(&call->text, ": ");
    p->value_types = qw_schema_types(call->tool ? call->tool->parameters : NULL, key.data);
    p->values++;
    p->value_streams = false;
    qw_buf_truncate(&p->value, 0);
    qw_buf_free(&key);
    p->state = QW_IN_VALUE_START;
}

static void update_value_types(qw_parser *p) {
    const qw_value_types *given = p->config.value_types;
    if (given && p->values <= given->count && given->items[p->values - 1])
        p->value_types = given->items[p->values - 1];
}

/* Whether the value so far can only become a string. */
static bool is_surely_text(const qw_parser *p) {
    if (p->value_types == QW_TYPE_STRING) return true;
    if (!(p->value_types & QW_TYPE_STRING) || p->value.size <= LONGEST_SCALAR) return false;
    qw_str head = qw_str_slice(qw_buf_str(&p->value), 0, LONGEST_SCALAR);
    size_t first = span(head, 0, QW_SPACE, true, head.size);
    bool may_be_array =
        (p->value_types & QW_TYPE_ARRAY) && qw_str_starts(qw_str_from(head, first), "[");
    bool may_be_object =
        (p->value_types & QW_TYPE_OBJECT) && qw_str_starts(qw_str_from(head, first), "{");
    return first < head.size && !may_be_array && !may_be_object;
}

static void add_to_value(qw_parser *p, qw_str text) {
    qw_item *call = current_call(p);
    qw_buf_append(&p->value, text);
    if (call->tool && call->tool->freeform) qw_buf_append(&call->input, text);
    if (!p->value_streams && !is_surely_text(p)) return;
    if (!p->value_streams) qw_buf_putc(&call->text, '"');
    p->value_streams = true;
    qw_json_escape(&call->text, qw_buf_str(&p->value));
    qw_buf_truncate(&p->value, 0);
    if (call->text.size >= SHOW_BYTES) show_call(p);
}

static void end_value(qw_parser *p) {
    qw_item *call = current_call(p);
    if (p->value_streams)
        qw_buf_putc(&call->text, '"');
    else
        qw_schema_convert(p->value_types, qw_buf_str(&p->value), &call->text);
    p->state = QW_IN_CALL;
}

/* The bytes up to the next place where one of `starts` might begin a tag. At least one. */
static qw_str plain_run(qw_str text, const char *starts) {
    return qw_str_slice(text, 0, 1 + span(text, 1, starts, false, text.size));
}

/* Each step returns the bytes that it took, or WAIT. */
#define WAIT SIZE_MAX

static size_t step_prose(qw_parser *p, qw_str text) {
    bool reasoning = p->state == QW_IN_REASONING;
    if (text.size == 0) return WAIT;
    match m = p->config.tools ? match_one(p, text, CALL_START) : (match){NO};
    /* Within the reasoning only the end will tell whether this is a call. */
    if (m.answer == MAYBE || (m.answer == YES && reasoning)) return WAIT;
    if (m.answer == YES) {
        begin_call(p, m.name);
        return m.size;
    }
    qw_str run = plain_run(text, "<");
    qw_stop_filter_add(reasoning ? &p->reasoning : &p->text, run);
    return run.size;
}

static size_t step_call(qw_parser *p, qw_str text) {
    match m = match_one(p, text, PARAMETER_START);
    if (m.answer == YES) {
        begin_value(p, m.name);
        return m.size;
    }
    if (m.answer == NO) m = match_first(p, text, CALL_ENDS);
    if (m.answer == MAYBE || (m.answer == NO && p->ended && !p->ended_by_model)) return WAIT;
    if (m.answer == NO) {
        abandon_call(p);
        return 0;
    }
    show_call(p);
    qw_buf_putc(&current_call(p)->text, '}');
    current_call(p)->complete = true;
    p->is_sated = p->config.single_call;
    p->state = QW_IN_TEXT;
    return m.size;
}

static size_t step_value(qw_parser *p, qw_str text) {
    if (text.size == 0) return WAIT;
    if (p->state == QW_IN_VALUE_START) {
        p->state = QW_IN_VALUE;
        return text.data[0] == '\n';
    }
    update_value_types(p);
    match m = match_value_end(p, text);
    if (m.answer == MAYBE) return WAIT;
    if (m.answer == YES) {
        end_value(p);
        return m.size;
    }
    qw_str run = plain_run(text, "<\n");
    add_to_value(p, run);
    return run.size;
}

static void run_steps(qw_parser *p) {
    qw_str rest = qw_buf_str(&p->input);
    while (!qw_parser_stopped(p) && !p->is_sated) {
        size_t taken = p->state <= QW_IN_TEXT   ? step_prose(p, rest)
                       : p->state == QW_IN_CALL ? step_call(p, rest)
                                                : step_value(p, rest);
        if (taken == WAIT) break;
        if (p->state > QW_IN_TEXT && !p->shown)
            qw_buf_append(&p->source, qw_str_slice(rest, 0, taken));
        rest = qw_str_from(rest, taken);
    }
    qw_buf_drop_front(&p->input, p->input.size - (p->is_sated ? 0 : rest.size));
}

void qw_parser_init(qw_parser *p, const qw_parser_config *config, qw_reply *reply) {
    *p = (qw_parser){
        .config = *config,
        .reply = reply,
        .state = config->thinking ? QW_IN_REASONING : QW_IN_TEXT,
        .reasoning = {.reply = reply,
                      .kind = QW_ITEM_REASONING,
                      .skipped = QW_SPACE,
                      .holds_space = true},
        .text = {.reply = reply,
                 .kind = QW_ITEM_TEXT,
                 .stops = config->stops,
                 .holds_space = config->tools != NULL},
    };
}

void qw_parser_free(qw_parser *p) {
    qw_buf_free(&p->reasoning.held);
    qw_buf_free(&p->text.held);
    qw_buf_free(&p->unfinished);
    qw_buf_free(&p->input);
    qw_buf_free(&p->source);
    qw_buf_free(&p->value);
    qw_item_free(&p->unshown);
}

static void decode(qw_parser *p, bool last) {
    qw_buf_drop_front(&p->unfinished,
                      qw_utf8_append_repaired(&p->input, qw_buf_str(&p->unfinished), last));
}

void qw_parser_feed(qw_parser *p, qw_str bytes) {
    qw_buf_append(&p->unfinished, bytes);
    decode(p, false);
    run_steps(p);
}

/* The first `size` bytes of the input are the last of the reasoning. */
static void leave_reasoning(qw_parser *p, size_t size) {
    qw_stop_filter_add(&p->reasoning, qw_str_slice(qw_buf_str(&p->input), 0, size));
    qw_buf_drop_front(&p->input, size);
    p->text.skipped = "\n";
    p->state = QW_IN_TEXT;
}

void qw_parser_end_reasoning(qw_parser *p) {
    decode(p, true);
    leave_reasoning(p, p->input.size);
}

static bool is_only_calls(const qw_parser *p, qw_str text) {
    qw_reply reply = {0};
    qw_parser trial;
    qw_parser_init(&trial, &(qw_parser_config){.tools = p->config.tools}, &reply);
    qw_parser_feed(&trial, text);
    qw_parser_finish(&trial, true);
    bool only_calls = reply.items.count > 0 && qw_reply_complete_calls(&reply) == reply.items.count;
    qw_parser_free(&trial);
    qw_reply_free(&reply);
    return only_calls;
}

/* Calls that end the turn count even if the model never closed its reasoning. */
static size_t find_final_calls(const qw_parser *p) {
    qw_str input = qw_buf_str(&p->input);
    for (size_t at = 0, tries = 0; tries < MAX_CALL_TRIES && p->config.tools; tries++, at++) {
        size_t next = qw_str_find(qw_str_from(input, at), QW_STR("<tool_call>"));
        if (next == QW_NOWHERE) break;
        at += next;
        if (is_only_calls(p, qw_str_from(input, at))) return at;
    }
    return input.size;
}

void qw_parser_finish(qw_parser *p, bool by_model) {
    /* The limit struck while the opening tags of a call were being held back. */
    if (!by_model && p->state == QW_IN_TEXT && qw_str_starts(qw_buf_str(&p->input), "<tool_call>"))
        p->state = QW_IN_CALL;
    p->ended = true;
    p->ended_by_model = by_model;
    decode(p, true);
    if (p->state == QW_IN_REASONING)
        leave_reasoning(p, by_model ? find_final_calls(p) : p->input.size);
    run_steps(p);
    bool in_call = p->state > QW_IN_TEXT;
    bool left_open = in_call && (p->shown || !by_model);
    if (in_call && !left_open) abandon_call(p);
    qw_stop_filter_flush(&p->text, !left_open);
    qw_reply *reply = p->reply;
    reply->finish = qw_parser_stopped(p)                 ? QW_FINISH_STOP_STRING
                    : !by_model || left_open             ? QW_FINISH_LENGTH
                    : qw_reply_complete_calls(reply) > 0 ? QW_FINISH_TOOL_CALLS
                                                         : QW_FINISH_STOP;
}
