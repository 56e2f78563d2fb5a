#include "cli/paste.h"

#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#define PASTE_END "\033[201~"
#define LABEL_START "[paste #"
/* The longest pause within a paste. A marked one only needs it if its end is lost. */
enum { PAUSE_MS = 15, MARKED_PAUSE_MS = 2000 };

static bool has_input_within(int milliseconds) {
    return poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, milliseconds) > 0;
}

bool qw_paste_is_arriving(void) {
    return has_input_within(PAUSE_MS);
}

static bool is_line_break(char c) {
    return c == '\r' || c == '\n';
}

/* The editor has the terminal exchange CR and LF, so either order of the two is one line break. */
void qw_paste_read(bool is_marked, char last, qw_buf *out) {
    char c = 0;
    while (has_input_within(is_marked ? MARKED_PAUSE_MS : PAUSE_MS) &&
           read(STDIN_FILENO, &c, 1) == 1) {
        bool ends_pair = is_line_break(c) && is_line_break(last) && c != last;
        if (ends_pair) c = '\0';
        last = c;
        if (is_line_break(c)) c = '\n';
        if (c) qw_buf_putc(out, c);
        if (!qw_str_ends(qw_buf_str(out), PASTE_END)) continue;
        qw_buf_truncate(out, out->size - strlen(PASTE_END));
        return;
    }
}

static char *label_of(const qw_strings *blocks, size_t index) {
    size_t lines = 0;
    for (const char *c = blocks->items[index]; *c; c++) lines += *c == '\n' || !c[1];
    return qw_format(LABEL_START "%zu, %zu line%s]", index + 1, lines, lines == 1 ? "" : "s");
}

char *qw_paste_keep(qw_strings *blocks, qw_str block) {
    QW_PUSH(blocks, qw_strdup(block.data));
    return label_of(blocks, blocks->count - 1);
}

void qw_paste_expand(const qw_strings *blocks, qw_str line, qw_buf *out) {
    for (size_t at = 0; (at = qw_str_find(line, QW_STR(LABEL_START))) != QW_NOWHERE;) {
        qw_buf_append(out, qw_str_slice(line, 0, at));
        line = qw_str_from(line, at);
        size_t index = strtoul(line.data + strlen(LABEL_START), NULL, 10) - 1;
        char *label = index < blocks->count ? label_of(blocks, index) : NULL;
        bool is_label = label && qw_str_starts(line, label);
        qw_buf_puts(out, is_label ? blocks->items[index] : LABEL_START);
        line = qw_str_from(line, strlen(is_label ? label : LABEL_START));
        free(label);
    }
    qw_buf_append(out, line);
}
