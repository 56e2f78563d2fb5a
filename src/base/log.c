#include "base/log.h"

#include <stdio.h>
#include <time.h>

void qw_escape_controls(qw_buf *out, qw_str text, const char *kept) {
    const unsigned char *bytes = (const unsigned char *)text.data;
    for (size_t i = 0; i < text.size; i++) {
        bool c1_control = bytes[i] == 0xc2 && i + 1 < text.size && (bytes[i + 1] & 0xe0) == 0x80;
        bool c0_control = bytes[i] < 0x20 || bytes[i] == 0x7f;
        if (c1_control)
            qw_buf_printf(out, "\\u%04x", bytes[++i]);
        else if (!c0_control || (bytes[i] && strchr(kept, bytes[i])))
            qw_buf_putc(out, text.data[i]);
        else
            qw_buf_printf(out, bytes[i] == '\n' ? "\\n" : "\\u%04x", bytes[i]);
    }
}

static void write_line(const char *prefix, qw_str text) {
    qw_buf line = {0};
    qw_buf_puts(&line, prefix);
    qw_escape_controls(&line, text, "");
    qw_buf_putc(&line, '\n');
    fwrite(line.data, 1, line.size, stderr);
    qw_buf_free(&line);
}

static void write_stamped(const char *level, const char *format, va_list args) {
    time_t now = time(NULL);
    struct tm local;
    char stamp[32];
    strftime(stamp, sizeof stamp, "%H:%M:%S ", localtime_r(&now, &local));
    qw_buf text = {0};
    qw_buf_puts(&text, level);
    qw_buf_vprintf(&text, format, args);
    write_line(stamp, qw_buf_str(&text));
    qw_buf_free(&text);
}

void qw_log(const char *format, ...) {
    va_list args;
    va_start(args, format);
    write_stamped("", format, args);
    va_end(args);
}

void qw_warn(const char *format, ...) {
    va_list args;
    va_start(args, format);
    write_stamped("warning: ", format, args);
    va_end(args);
}

void qw_log_fatal(const char *message) {
    write_line("qwarm: ", qw_str_of(message));
}
