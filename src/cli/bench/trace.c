#include "cli/bench/trace.h"

#include <errno.h>
#include <stdlib.h>

#include "api/call.h"
#include "base/log.h"
#include "base/utf8.h"

#define ENTRY_START "{\"path\":"
#define MAX_VALUES (2 * QW_MAX_BODY_VALUES)

qw_status qw_trace_reader_open(qw_trace_reader *reader, const char *path, qw_error *err) {
    *reader = (qw_trace_reader){
        .path = path, .issued_ids = json_object_new_object(), .item_ids = json_object_new_array()};
    reader->file = fopen(path, "r");
    if (reader->file) return QW_OK;
    return QW_FAIL(err, QW_NOT_FOUND, "cannot read %s: %s", path, strerror(errno));
}

void qw_trace_reader_close(qw_trace_reader *reader) {
    if (reader->file) fclose(reader->file);
    free(reader->text);
    qw_json_free(reader->issued_ids);
    qw_json_free(reader->item_ids);
}

void qw_trace_reader_rename_call(qw_trace_reader *reader, const char *recorded,
                                 const char *issued) {
    if (*recorded)
        json_object_object_add(reader->issued_ids, recorded, json_object_new_string(issued));
}

void qw_trace_reader_rename_reply(qw_trace_reader *reader, const qw_json *body,
                                  const char *reply_id) {
    char *id = qw_format("msg_%s_0", reply_id);
    json_object_array_put_idx(reader->item_ids, qw_json_length(qw_json_get(body, "input")),
                              json_object_new_string(id));
    free(id);
}

/* A wrong guess does no harm, since an id counts only after the history that it was issued for. */
static void replace_item_ids(const qw_trace_reader *reader, const qw_json *input) {
    for (size_t i = 1; i < qw_json_length(input); i++) {
        const qw_json *issued = qw_json_at(reader->item_ids, i);
        qw_json *item = qw_json_at(input, i);
        if (issued && qw_json_get(item, "id"))
            json_object_object_add(item, "id", qw_json_string(qw_json_text(issued)));
    }
}

/* --record stores an id without its protocol's prefix, such as "call_". */
static const qw_json *issued_id(const qw_trace_reader *reader, const char *id) {
    const qw_json *issued = qw_json_get(reader->issued_ids, id);
    const char *underscore = strchr(id, '_');
    return issued || !underscore ? issued : qw_json_get(reader->issued_ids, underscore + 1);
}

static void replace_call_ids(const qw_trace_reader *reader, qw_json *value) {
    static const char *const KEYS[] = {"id", "call_id", "tool_call_id", "tool_use_id"};
    for (size_t i = 0; i < QW_COUNT(KEYS); i++) {
        const qw_json *issued = issued_id(reader, qw_json_get_text(value, KEYS[i]).data);
        if (issued) json_object_object_add(value, KEYS[i], qw_json_string(qw_json_text(issued)));
    }
    for (size_t i = 0; i < qw_json_length(value); i++)
        replace_call_ids(reader, qw_json_at(value, i));
    for (qw_json_member m = qw_json_first(value); m.key; m = qw_json_next(m))
        replace_call_ids(reader, m.value);
}

/* For a line that is not valid JSON. After a power cut, the unwritten part of a file reads as NUL.
 */
static bool is_torn(qw_str line) {
    return line.data[0] == '\0' ||
           strncmp(line.data, ENTRY_START, qw_min(line.size, strlen(ENTRY_START))) == 0;
}

/* An entry that was appended straight after a torn one shares its line. */
static qw_json *entry_after_torn(qw_str line) {
    static const char *const STARTS[] = {ENTRY_START "\"/v1/", ENTRY_START " \"/v1/"};
    for (size_t i = 0; i < QW_COUNT(STARTS); i++) {
        size_t start = qw_str_find_last(line, qw_str_of(STARTS[i]));
        qw_json *entry = NULL;
        qw_error ignored;
        if (start == 0 || start == QW_NOWHERE ||
            qw_json_parse(qw_str_from(line, start), MAX_VALUES, &entry, &ignored) != QW_OK)
            continue;
        if (qw_json_get(entry, "body")) return entry;
        qw_json_free(entry);
    }
    return NULL;
}

static qw_status parse_line(const qw_trace_reader *reader, qw_str line, qw_json **out,
                            qw_error *err) {
    qw_status st = qw_json_parse(line, MAX_VALUES, out, err);
    if (st == QW_OK && !qw_json_is_object(*out)) {
        qw_json_free(*out);
        *out = NULL;
        return QW_FAIL(err, QW_INVALID, "expected an object with a 'path' and a 'body'");
    }
    if (st == QW_OK || !is_torn(line)) return st;
    qw_warn("%s, line %zu: skipping an incomplete request (%s)", reader->path, reader->line,
            err->message);
    *out = entry_after_torn(line);
    return QW_OK;
}

qw_status qw_trace_reader_next(qw_trace_reader *reader, qw_json **out, qw_error *err) {
    *out = NULL;
    for (ssize_t size = 0;
         !*out && (size = getline(&reader->text, &reader->capacity, reader->file)) >= 0;) {
        reader->line++;
        qw_str line = qw_utf8_trim(qw_utf8_skip_bom((qw_str){reader->text, (size_t)size}));
        if (line.size > 0) QW_TRY(parse_line(reader, line, out, err));
    }
    if (!*out && ferror(reader->file))
        return QW_FAIL(err, QW_IO, "cannot read it: %s", strerror(errno));
    replace_call_ids(reader, qw_json_get(*out, "body"));
    replace_item_ids(reader, qw_json_get(qw_json_get(*out, "body"), "input"));
    return QW_OK;
}
