#include "grammar/cursor_query.h"

/* Between two characters of a string or a key: whether the frame may take this byte next. It spares
 * the search from escaping a character that needs no escape. */
static bool frame_suggests(const qw_json_matcher *m, const qw_cursor *c, qw_frame frame,
                           uint8_t byte) {
    if (frame.strings == QW_LITERALS)
        return qw_entries_narrow(m->grammar->entries.items, frame.entries, c->offset, byte).count >
               0;
    qw_string_set set = qw_frame_strings(m, &frame);
    qw_char_range range = {byte, byte};
    if (byte >= 0x80) range = (qw_char_range){0x80, QW_LAST_CODE_POINT};
    if (byte == '\\' &&
        (qw_string_may_take(&set, frame.state, c->length, (qw_char_range){0, 0x1f}) ||
         qw_string_may_take(&set, frame.state, c->length, (qw_char_range){'"', '"'})))
        return true;
    return byte == '"' || qw_string_may_take(&set, frame.state, c->length, range);
}

size_t qw_cursor_candidates(const qw_json_matcher *m, const qw_cursor *c, uint8_t *out) {
    if (!qw_cursor_is_in_text(c) || c->lexer.state >= QW_LEX_ESCAPE) {
        /* A space ends a scalar without beginning the next item. */
        const char *bytes = qw_cursor_is_in_text(c)         ? "\"\\bfnrtu0123456789acde"
                            : c->phase == QW_IN_JSON_SCALAR ? " 0123456789.+-aelrsu"
                            : c->phase == QW_AT_COLON       ? ":"
                            : c->phase == QW_AFTER_VALUE    ? "]},"
                                                            : "]}\"{[tfn0123456789-";
        size_t count = 0;
        for (; bytes[count]; count++) out[count] = (uint8_t)bytes[count];
        return count;
    }
    size_t count = 0;
    for (unsigned byte = ' '; byte <= UINT8_MAX; byte++) {
        bool is_continuation = byte >> 6 == 2;
        if (is_continuation != (c->lexer.state == QW_LEX_UTF8)) continue;
        bool is_suggested = is_continuation;
        for (size_t i = 0; i < c->frames.count && !is_suggested; i++)
            is_suggested =
                frame_suggests(m, c, m->frames.items[c->frames.first + i], (uint8_t)byte);
        if (is_suggested) out[count++] = (uint8_t)byte;
    }
    return count;
}

bool qw_cursor_open_strings(const qw_json_matcher *m, const qw_cursor *c, qw_open_strings *out) {
    if (!qw_cursor_is_in_text(c)) return true;
    if (c->lexer.state != QW_LEX_BETWEEN) return false;
    for (size_t i = 0; i < c->frames.count; i++) {
        const qw_frame *frame = &m->frames.items[c->frames.first + i];
        if (frame->strings != QW_LITERALS)
            QW_PUSH(out, (qw_open_string){qw_frame_strings(m, frame), frame->state, c->length});
    }
    return true;
}

bool qw_cursor_follows_open_strings(const qw_cursor *c) {
    return c->phase == QW_DEAD ||
           (qw_cursor_is_in_text(c) && !c->is_listed && !qw_uniqueness_in_doubt(&c->uniqueness));
}
