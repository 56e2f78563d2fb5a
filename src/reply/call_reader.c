#include "reply/call_reader.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "reply/argument.h"

void qw_call_reader_init(qw_call_reader *reader, size_t at, const qw_checked_values *checked) {
    *reader = (qw_call_reader){.at = at,
                               .checked = checked,
                               .given = json_object_new_object(),
                               .written = json_object_new_object()};
    reader->next_checked = checked ? checked->count : 0;
    while (reader->next_checked > 0 && checked->items[reader->next_checked - 1].offset > at)
        reader->next_checked--;
}

void qw_call_reader_free(qw_call_reader *reader) {
    for (size_t i = 0; i < reader->arguments.count; i++) free(reader->arguments.items[i].key);
    free(reader->arguments.items);
    qw_json_free(reader->given);
    qw_json_free(reader->written);
    *reader = (qw_call_reader){0};
}

static const qw_json *schema_of(const qw_item *call) {
    return call->tool ? call->tool->parameters : NULL;
}

static qw_raw_argument *last_argument(const qw_call_reader *r) {
    return &r->arguments.items[r->arguments.count - 1];
}

/* NULL if `index`, which is `given` or `written`, lacks the key. */
static qw_raw_argument *find_argument(const qw_call_reader *r, const qw_json *index,
                                      const char *key) {
    const qw_json *position = qw_json_get(index, key);
    return position ? &r->arguments.items[json_object_get_uint64(position)] : NULL;
}

static void add_to_index(const qw_call_reader *r, qw_json *index, const qw_raw_argument *a) {
    json_object_object_add(index, a->key,
                           json_object_new_uint64((uint64_t)(a - r->arguments.items)));
}

/* --- Writing arguments --- */

static qw_str raw_text(const qw_output *output, const qw_raw_argument *a) {
    return qw_str_slice(output->text, a->begin, a->end);
}

/* Appends the value without the indentation of its tags, if each of its lines has that. A value of
 * one line loses all of its indentation. */
static void append_dedented(qw_buf *out, qw_str text, size_t indent) {
    size_t most = memchr(text.data, '\n', text.size) ? indent : text.size;
    for (qw_str rest = text; rest.size > 0;) {
        const char *line_break = memchr(rest.data, '\n', rest.size);
        size_t size = line_break ? (size_t)(line_break - rest.data) + 1 : rest.size;
        size_t skipped = 0;
        while (skipped < qw_min(size, most) &&
               (rest.data[skipped] == ' ' || rest.data[skipped] == '\t'))
            skipped++;
        qw_str line = qw_str_slice(rest, skipped, size);
        if (skipped < indent && qw_utf8_trim(line).size > 0) {
            qw_buf_truncate(out, 0);
            qw_buf_append(out, text);
            return;
        }
        qw_buf_append(out, line);
        rest = qw_str_from(rest, size);
    }
}

static void begin_writing(qw_call_reader *r, qw_raw_argument *a, qw_item *call) {
    qw_call_add_key(call, qw_str_of(a->key));
    a->json_begin = call->text.size;
    add_to_index(r, r->written, a);
}

/* Writes the next argument up to `end`, if it is sure to be a string. */
static void stream(qw_call_reader *r, const qw_output *output, size_t end, qw_item *call) {
    qw_raw_argument *a = &r->arguments.items[r->next_to_write];
    if (r->streamed == 0) {
        qw_str start = qw_str_slice(output->text, a->begin, end);
        if (start.size == 0 || a->indent > 0 || qw_json_get(r->written, a->key) ||
            !qw_argument_is_surely_string(a->types, start))
            return;
        begin_writing(r, a, call);
        qw_buf_putc(&call->text, '"');
        r->streamed = a->begin;
    }
    qw_str more = qw_str_slice(output->text, r->streamed, end);
    qw_json_escape(&call->text, more);
    if (call->tool && call->tool->freeform) qw_buf_append(&call->input, more);
    r->streamed = end;
    if (!r->is_held && !r->has_conflict) r->early_bytes = call->text.size;
}

/* A repeated parameter is written once, and its values must agree. */
static void write_whole(qw_call_reader *r, qw_raw_argument *a, qw_str text, qw_item *call) {
    qw_buf dedented = {0};
    qw_buf json = {0};
    if (a->indent > 0) {
        append_dedented(&dedented, text, a->indent);
        text = qw_buf_str(&dedented);
    }
    qw_argument_from_text(schema_of(call), a->key, a->types, text, &json);
    const qw_raw_argument *first = find_argument(r, r->written, a->key);
    if (first) {
        qw_str earlier = qw_str_slice(qw_buf_str(&call->text), first->json_begin, first->json_end);
        r->has_conflict |= !qw_str_equal(earlier, qw_buf_str(&json));
    } else {
        begin_writing(r, a, call);
        qw_buf_append(&call->text, qw_buf_str(&json));
        if (call->tool && call->tool->freeform) qw_buf_append(&call->input, text);
    }
    qw_buf_free(&dedented);
    qw_buf_free(&json);
}

/* A tag inside a value was text after all if its parameter is given another value later, or if what
 * follows it is not of that parameter's type. */
static bool is_part_of_previous(const qw_call_reader *r, const qw_output *output,
                                const qw_raw_argument *a, const qw_item *call) {
    if (!a->interrupts) return false;
    qw_str text = raw_text(output, a);
    if (!qw_str_equal(text, raw_text(output, find_argument(r, r->given, a->key)))) return true;
    if (a->types & QW_TYPE_STRING) return false;
    qw_buf json = {0};
    qw_argument_from_text(schema_of(call), a->key, a->types, text, &json);
    bool is_string = qw_str_starts(qw_buf_str(&json), "\"");
    qw_buf_free(&json);
    return is_string;
}

/* Writes all arguments that have been read. */
static void write_arguments(qw_call_reader *r, const qw_output *output, qw_item *call) {
    while (r->next_to_write < r->arguments.count) {
        qw_raw_argument *a = &r->arguments.items[r->next_to_write];
        size_t next = r->next_to_write + 1;
        size_t end = a->end;
        for (; next < r->arguments.count &&
               is_part_of_previous(r, output, &r->arguments.items[next], call);
             next++)
            end = r->arguments.items[next].end;
        r->has_conflict |=
            next < r->arguments.count && r->arguments.items[next].follows_stray_close;
        stream(r, output, end, call);
        if (r->streamed > 0)
            qw_buf_putc(&call->text, '"');
        else
            write_whole(r, a, qw_str_slice(output->text, a->begin, end), call);
        a->json_end = call->text.size;
        r->streamed = 0;
        r->next_to_write = next;
    }
}

/* --- Reading --- */

/* Each read_* function returns true if it made progress, and otherwise sets *state. */

static qw_value_context context_of(const qw_call_reader *r, const qw_item *call) {
    qw_value_context context = {schema_of(call), r->given, QW_STR("")};
    if (r->arguments.count == 0) return context;
    context.key = qw_str_of(last_argument(r)->key);
    context.is_exact = last_argument(r)->is_exact;
    return context;
}

/* The indentation of the first tag after `at`, or 0 if it does not start a line. */
static size_t indent_of_tag(const qw_output *output, size_t at) {
    const char *text = output->text.data;
    size_t tag = at + strspn(text + at, QW_SPACE);
    size_t line = tag;
    while (line > 0 && (text[line - 1] == ' ' || text[line - 1] == '\t')) line--;
    return line > 0 && text[line - 1] == '\n' ? tag - line : 0;
}

static void begin_argument(qw_call_reader *r, const qw_output *output, qw_match tag,
                           const qw_item *call) {
    qw_raw_argument a = {.key = qw_format("%.*s", (int)tag.name.size, tag.name.data),
                         .indent = indent_of_tag(output, r->at)};
    a.types = qw_schema_types(schema_of(call), a.key);
    QW_PUSH(&r->arguments, a);
    add_to_index(r, r->given, last_argument(r));
    while (r->checked && r->next_checked < r->checked->count &&
           r->checked->items[r->next_checked].offset < tag.end)
        r->next_checked++;
    r->at = tag.end;
    r->part = QW_BEFORE_VALUE;
}

/* The constraint's reading can narrow to a string while the value is sampled. */
static void follow_constraint(qw_call_reader *r) {
    if (!r->checked || r->next_checked == r->checked->count) return;
    unsigned types = r->checked->items[r->next_checked].types;
    last_argument(r)->is_exact = types != 0;
    if (types) last_argument(r)->types = types;
}

static void begin_json(qw_call_reader *r, size_t at) {
    r->at = r->json_begin = at;
    r->has_json = true;
    r->part = QW_IN_JSON;
}

static bool read_function(qw_call_reader *r, const qw_output *output, qw_item *call) {
    qw_match function = qw_match_wrapped_function(output, r->at);
    if (function.answer != QW_YES) {
        begin_json(r, qw_match_json_body(output, r->at).end);
        return true;
    }
    qw_call_set_name(call, function.name, output->tools);
    r->at = function.end;
    r->part = QW_BETWEEN_ARGUMENTS;
    return true;
}

/* Whether the call ends at r->at. Without a closing tag it must be plainly whole. */
static qw_answer call_ends(const qw_call_reader *r, const qw_output *output, const qw_item *call) {
    qw_call_end end = qw_match_call_end(output, r->at, true);
    if (end.answer == QW_MAYBE) return QW_MAYBE;
    if (end.answer == QW_NO) {
        /* Text follows. After a cut, a '<' could be the start of anything. */
        bool is_cut = output->state == QW_OUTPUT_CUT_OFF;
        qw_match close = qw_match_pattern(output, r->at, "~</function>~");
        bool has_text = close.answer == QW_YES && close.end < output->text.size &&
                        output->text.data[close.end] != '<';
        return is_cut && !has_text ? QW_NO : close.answer;
    }
    if (end.has_function || end.has_wrapper) return QW_YES;
    bool is_whole = r->arguments.count > 0 && !qw_schema_lacks_required(schema_of(call), r->given);
    return is_whole ? QW_YES : QW_NO;
}

/* After a cut, unread text that may be the start of a tag does not show the call to be broken. */
static qw_call_state state_of_misfit(const qw_call_reader *r, const qw_output *output) {
    bool may_be_tag = qw_match_pattern(output, r->at, "~<").answer == QW_YES ||
                      qw_match_pattern(output, r->at, "~").end == output->text.size;
    return output->state == QW_OUTPUT_CUT_OFF && may_be_tag ? QW_CALL_UNCLOSED : QW_CALL_BROKEN;
}

static bool read_between_arguments(qw_call_reader *r, const qw_output *output, qw_item *call,
                                   qw_call_state *state) {
    qw_value_context context = context_of(r, call);
    qw_match next = qw_match_next_parameter(output, r->at, &context);
    if (next.answer == QW_YES) {
        begin_argument(r, output, next, call);
        return true;
    }
    if (next.answer == QW_NO && r->arguments.count == 0)
        next = qw_match_pattern(output, r->at, "~|{");
    if (next.answer == QW_YES) {
        begin_json(r, next.end);
        return true;
    }
    qw_answer ends = next.answer == QW_NO ? call_ends(r, output, call) : QW_MAYBE;
    if (ends == QW_YES) write_arguments(r, output, call);
    *state = ends == QW_MAYBE ? QW_CALL_GOES_ON
             : ends == QW_YES ? QW_CALL_ENDED
                              : state_of_misfit(r, output);
    return false;
}

static bool read_value_start(qw_call_reader *r, const qw_output *output) {
    if (!qw_value_scanner_start(&r->value, output, r->at)) return false;
    last_argument(r)->begin = r->at = r->value.begin;
    if (!r->value.is_block) last_argument(r)->indent = 0;
    r->part = QW_IN_VALUE;
    return true;
}

static void end_value(qw_call_reader *r, size_t end, size_t resume) {
    last_argument(r)->end = end;
    r->at = resume;
    r->part = QW_BETWEEN_ARGUMENTS;
}

static bool read_value(qw_call_reader *r, const qw_output *output, qw_item *call,
                       qw_call_state *state) {
    follow_constraint(r);
    qw_value_context context = context_of(r, call);
    size_t resume = 0;
    qw_value_state value = qw_value_scan(&r->value, output, &context, &resume);
    r->at = r->value.at;
    if (!r->is_held) stream(r, output, r->value.fallback_end ? r->value.fallback_end : r->at, call);
    if (value == QW_VALUE_GOES_ON) {
        if (output->state != QW_OUTPUT_GROWS) *state = QW_CALL_UNCLOSED;
        return false;
    }
    end_value(r, r->value.at, resume);
    if (value == QW_VALUE_ENDS_AT_PARAMETER) {
        r->is_held = true;
        begin_argument(r, output, qw_match_parameter(output, resume, schema_of(call)), call);
        last_argument(r)->interrupts = true;
        last_argument(r)->follows_stray_close = r->value.has_stray_close;
    }
    if (!r->is_held) write_arguments(r, output, call);
    return true;
}

/* Another object or the call's end must follow an object, perhaps after brackets or a fence. */
static qw_answer json_call_ends(qw_call_reader *r, const qw_output *output, bool needs_tag) {
    size_t at = r->at;
    qw_match spare = QW_MATCH_FIRST(output, at, "~}~]", "~}", "~]", "~```");
    if (spare.answer == QW_MAYBE) return QW_MAYBE;
    if (spare.answer == QW_YES) at = spare.end;
    qw_answer ends = needs_tag ? QW_NO : qw_match_json_body(output, at).answer;
    if (ends == QW_NO) {
        qw_call_end end = qw_match_call_end(output, at, true);
        bool lacks_tag = needs_tag && !end.has_function && !end.has_wrapper;
        ends = end.answer == QW_YES && lacks_tag ? QW_NO : end.answer;
    }
    if (ends == QW_YES) r->at = at;
    return ends;
}

static qw_call_state read_json(qw_call_reader *r, const qw_output *output, qw_item *call) {
    bool is_scanned = r->at > r->json_begin && r->json.depth == 0;
    qw_answer ends = is_scanned ? QW_YES : qw_json_scan(&r->json, output, &r->at);
    if (ends != QW_YES) return ends == QW_MAYBE ? QW_CALL_GOES_ON : QW_CALL_UNCLOSED;
    qw_str text = qw_str_slice(output->text, r->json_begin, r->at);
    ends = json_call_ends(r, output, call->name.size > 0 || r->json.depth > 0);
    if (ends != QW_YES) return ends == QW_MAYBE ? QW_CALL_GOES_ON : state_of_misfit(r, output);
    return qw_json_call_read(&r->json, text, output->tools, call) ? QW_CALL_ENDED : QW_CALL_BROKEN;
}

qw_call_state qw_call_read(qw_call_reader *reader, const qw_output *output, qw_item *call) {
    qw_call_state state = QW_CALL_GOES_ON;
    for (bool more = true; more;) {
        switch (reader->part) {
        case QW_BEFORE_FUNCTION: more = read_function(reader, output, call); break;
        case QW_BETWEEN_ARGUMENTS:
            more = read_between_arguments(reader, output, call, &state);
            break;
        case QW_BEFORE_VALUE: more = read_value_start(reader, output); break;
        case QW_IN_VALUE: more = read_value(reader, output, call, &state); break;
        case QW_IN_JSON: return read_json(reader, output, call);
        }
    }
    return state;
}

bool qw_call_reader_fall_back(qw_call_reader *reader) {
    if (reader->part != QW_IN_VALUE || reader->value.fallback_end == 0) return false;
    end_value(reader, reader->value.fallback_end, reader->value.fallback_resume);
    return true;
}
