#include "reply/value_scanner.h"

#include "grammar/schema.h"

enum { MAX_REPEATED_CLOSES = 4 };

/* A '<' within a value, with the line break and indentation before it. */
typedef struct {
    qw_value_scanner *scanner;
    const qw_output *output;
    const qw_value_context *context;
    size_t at; /* Of the '<'. */
    bool starts_line;
} tag;

/* What a tag turns out to be. Each judge_* function returns QW_NO for a tag of another kind. */
typedef struct {
    qw_answer answer;
    qw_value_state state; /* QW_VALUE_GOES_ON if it is text. */
    size_t next;          /* Where reading goes on. */
} verdict;

static verdict text_up_to(size_t next) {
    return (verdict){QW_YES, QW_VALUE_GOES_ON, next};
}

bool qw_value_scanner_start(qw_value_scanner *scanner, const qw_output *output, size_t at) {
    qw_match line_end = qw_match_pattern(output, at, " \n");
    if (line_end.answer == QW_MAYBE) return false;
    bool is_block = line_end.answer == QW_YES;
    size_t begin = is_block ? line_end.end : at;
    *scanner = (qw_value_scanner){begin, begin, .is_block = is_block,
                                  .is_crlf = is_block && output->text.data[begin - 2] == '\r'};
    return true;
}

static bool is_still_due(const qw_value_context *context, qw_str name) {
    char key[QW_MAX_NAME_BYTES + 1] = {0};
    memcpy(key, name.data, name.size);
    return !qw_json_get(context->given, key) && qw_schema_declares(context->parameters, key);
}

qw_match qw_match_next_parameter(const qw_output *output, size_t at,
                                 const qw_value_context *context) {
    qw_match match = qw_match_parameter(output, at, context->parameters);
    if (match.answer != QW_NO) return match;
    match = qw_match_pattern(output, at, "~<*>");
    return match.answer == QW_YES && !is_still_due(context, match.name) ? (qw_match){QW_NO} : match;
}

static void set_fallback(const tag *t, size_t resume) {
    if (t->scanner->fallback_end > 0) return;
    t->scanner->fallback_end = t->scanner->at;
    t->scanner->fallback_resume = resume;
}

/* Whether the format goes on after a closing tag that ends at `at`. With `wary`, the tag may well
 * be text, and only what cannot be part of a quoted call counts. */
static qw_answer call_goes_on(const tag *t, size_t at, bool wary) {
    qw_match next = qw_match_next_parameter(t->output, at, t->context);
    if (next.answer == QW_YES) return !wary || is_still_due(t->context, next.name) ? QW_YES : QW_NO;
    /* An unreadable parameter tag must break the call, and not become part of this value. */
    if (next.answer == QW_NO && !wary) next = qw_match_pattern(t->output, at, "~<parameter");
    if (next.answer != QW_NO) return next.answer;
    qw_call_end end = qw_match_call_end(t->output, at, !wary);
    if (end.answer != QW_YES) return end.answer;
    bool has_call_tag = end.has_function || end.has_wrapper;
    return (wary && end.has_parameter) || (end.has_other && !has_call_tag) ? QW_NO : QW_YES;
}

/* Moves *at past repeats of </parameter>. */
static qw_answer skip_repeated_closes(const qw_output *output, size_t *at) {
    qw_answer repeated = QW_NO;
    for (size_t i = 0; i < MAX_REPEATED_CLOSES; i++) {
        qw_match again = qw_match_pattern(output, *at, "~</parameter>");
        if (again.answer != QW_YES) return again.answer == QW_MAYBE ? QW_MAYBE : repeated;
        repeated = QW_YES;
        *at = again.end;
    }
    return repeated;
}

static verdict judge_close(const tag *t) {
    qw_value_scanner *s = t->scanner;
    qw_match close = qw_match_pattern(t->output, t->at, "</parameter>");
    if (close.answer != QW_YES) return (verdict){close.answer};
    size_t after = close.end;
    qw_answer repeated = skip_repeated_closes(t->output, &after);
    if (repeated == QW_MAYBE) return (verdict){QW_MAYBE};
    /* The text after the tag has arrived, since the match for a repeat was decided. */
    bool ends_line = qw_match_pattern(t->output, close.end, " \n").answer == QW_YES;
    bool within_line = s->is_block && !t->starts_line;
    bool wary = s->open_tags > 0 || (within_line && !ends_line);
    bool is_last_of_text = repeated == QW_YES && (s->open_tags > 0 || within_line);
    qw_answer ends = is_last_of_text ? QW_NO : call_goes_on(t, after, wary);
    if (ends != QW_NO) return (verdict){ends, QW_VALUE_CLOSED, after};

    qw_answer call_tag =
        QW_MATCH_FIRST(t->output, close.end, "~</function>", "~</tool_call>").answer;
    if (call_tag == QW_MAYBE) return (verdict){QW_MAYBE};
    if (call_tag == QW_YES && (ends_line || !s->is_block)) set_fallback(t, close.end);
    if (s->open_tags > 0)
        s->open_tags--;
    else
        s->has_stray_close |= !within_line;
    return text_up_to(close.end);
}

/* </parameter without its bracket, </param>, </parameter=KEY> or </KEY>. */
static verdict judge_misspelled_close(const tag *t) {
    qw_value_scanner *s = t->scanner;
    qw_match close = QW_MATCH_FIRST(t->output, t->at, "</parameter| \n", "</param>",
                                    "</parameter=*>", "</parameters>");
    if (close.answer == QW_NO && !s->has_key_tag) {
        close = qw_match_pattern(t->output, t->at, "</*>");
        if (close.answer == QW_YES && !qw_str_equal(close.name, t->context->key))
            close.answer = QW_NO;
    }
    if (close.answer != QW_YES) return (verdict){close.answer};
    qw_answer turn_ends = qw_match_pattern(t->output, close.end, "~$").answer;
    if (turn_ends != QW_NO) return (verdict){turn_ends == QW_MAYBE ? QW_MAYBE : QW_NO};
    /* <KEY> may follow in any XML, so only a proper parameter tag counts. */
    qw_answer element = qw_match_pattern(t->output, close.end, "~<parameter").answer;
    if (element == QW_NO) element = qw_match_pattern(t->output, close.end, "~</").answer;
    if (element != QW_YES) return (verdict){element};
    return (verdict){call_goes_on(t, close.end, true), QW_VALUE_CLOSED, close.end};
}

static verdict judge_open(const tag *t) {
    qw_value_scanner *s = t->scanner;
    qw_match open = qw_match_parameter(t->output, t->at, t->context->parameters);
    if (open.answer != QW_YES) return (verdict){open.answer};
    if (!s->inner_call && (t->starts_line || !s->is_block) && is_still_due(t->context, open.name))
        return (verdict){QW_YES, QW_VALUE_ENDS_AT_PARAMETER, t->at};
    s->open_tags++;
    return text_up_to(open.end);
}

static verdict judge_call_end(const tag *t) {
    qw_match first = QW_MATCH_FIRST(t->output, t->at, "</function>", "</tool_call>");
    if (first.answer != QW_YES) return (verdict){first.answer};
    qw_call_end end = qw_match_call_end(t->output, t->at, false);
    if (end.answer == QW_MAYBE) return (verdict){QW_MAYBE};
    bool is_plain = !end.has_parameter && !t->scanner->has_stray_close &&
                    (end.has_wrapper || (t->starts_line && !end.has_other));
    if (is_plain && end.answer == QW_YES)
        return (verdict){QW_YES, QW_VALUE_ENDS_AT_CALL_END, t->at};
    if (is_plain && t->starts_line && end.has_function && end.has_wrapper) set_fallback(t, t->at);
    return text_up_to(first.end);
}

static verdict judge_inner_call_start(const tag *t) {
    qw_match function = qw_match_function(t->output, t->at);
    if (function.answer != QW_YES) return (verdict){function.answer};
    qw_answer body = QW_MATCH_FIRST(t->output, function.end, "~<parameter", "~</function>").answer;
    if (body != QW_YES) return (verdict){body};
    bool is_declared = qw_tools_find(t->output->tools, function.name) != NULL;
    t->scanner->inner_call = is_declared ? QW_INNER_CALL : QW_POSSIBLE_INNER_CALL;
    return text_up_to(function.end);
}

/* The closing tags of a quoted call are text, whatever follows them. The exception is a call that
 * may only have been quoted in part, where the first closing tag also ends the turn. */
static verdict judge_within_inner_call(const tag *t) {
    qw_value_scanner *s = t->scanner;
    if (!s->inner_call) return (verdict){QW_NO};
    qw_match close = qw_match_pattern(t->output, t->at, "</parameter>");
    if (close.answer == QW_MAYBE) return (verdict){QW_MAYBE};
    if (close.answer == QW_YES && s->open_tags == 0) {
        s->inner_call = QW_NO_INNER_CALL;
        return (verdict){QW_NO};
    }
    if (close.answer == QW_YES) {
        qw_answer ends = QW_NO;
        if (s->inner_call == QW_POSSIBLE_INNER_CALL)
            ends = qw_match_pattern(t->output, close.end, "~</function>~</tool_call>~$").answer;
        if (ends != QW_NO) return (verdict){ends, QW_VALUE_CLOSED, close.end};
        s->inner_call = QW_INNER_CALL;
        s->open_tags--;
        return text_up_to(close.end);
    }
    close =
        QW_MATCH_FIRST(t->output, t->at, "</function>~</tool_call>", "</function>", "</tool_call>");
    if (close.answer != QW_YES) return (verdict){close.answer};
    s->inner_call = QW_NO_INNER_CALL;
    s->open_tags = 0;
    return text_up_to(close.end);
}

static verdict judge_key_tag(const tag *t) {
    if (t->scanner->has_key_tag) return (verdict){QW_NO};
    qw_str key = t->context->key;
    qw_str rest = qw_str_from(t->output->text, t->at + 1);
    if (memcmp(rest.data, key.data, qw_min(rest.size, key.size)) != 0) return (verdict){QW_NO};
    if (rest.size < key.size && t->output->state == QW_OUTPUT_GROWS) return (verdict){QW_MAYBE};
    t->scanner->has_key_tag = true;
    return (verdict){QW_NO};
}

static verdict judge(const tag *t) {
    static verdict (*const JUDGES[])(const tag *) = {
        judge_within_inner_call, judge_close,   judge_call_end, judge_misspelled_close, judge_open,
        judge_inner_call_start,  judge_key_tag,
    };
    for (size_t i = 0; i < QW_COUNT(JUDGES); i++) {
        verdict v = JUDGES[i](t);
        if (v.answer != QW_NO) return v;
    }
    return text_up_to(t->at + 1);
}

static verdict judge_exactly(const qw_value_scanner *s, const qw_output *output) {
    qw_match close = QW_MATCH_FIRST(output, s->at, "\n</parameter>", "</parameter>");
    if (close.answer == QW_NO) return text_up_to(s->at + 1);
    return (verdict){close.answer, QW_VALUE_CLOSED, close.end};
}

/* Judges the text at scanner->at, if a tag starts there or on the line that begins there. */
static verdict judge_next(qw_value_scanner *s, const qw_output *output,
                          const qw_value_context *context) {
    bool is_first = s->at == s->begin && s->is_block;
    char c = output->text.data[s->at];
    if (!is_first && c != '<' && c != '\n' && c != '\r') return text_up_to(s->at + 1);
    if (context->is_exact) return judge_exactly(s, output);
    qw_match line = qw_match_pattern(output, s->at, s->is_crlf && c == '\r' ? "\r\n |<" : "\n |<");
    if (line.answer == QW_NO && is_first) line = qw_match_pattern(output, s->at, " |<");
    if (line.answer == QW_MAYBE) return (verdict){QW_MAYBE};
    if (line.answer == QW_YES) return judge(&(tag){s, output, context, line.end, true});
    return c == '<' ? judge(&(tag){s, output, context, s->at, false}) : text_up_to(s->at + 1);
}

qw_value_state qw_value_scan(qw_value_scanner *scanner, const qw_output *output,
                             const qw_value_context *context, size_t *resume) {
    while (scanner->at < output->text.size) {
        verdict v = judge_next(scanner, output, context);
        if (v.answer == QW_MAYBE) break;
        if (v.state != QW_VALUE_GOES_ON) {
            *resume = v.next;
            return v.state;
        }
        scanner->at = v.next;
    }
    return QW_VALUE_GOES_ON;
}
