/* The bytes of an image that is given as text. */
#include <strings.h>

#include "base/base64.h"
#include "image/image.h"

static bool starts_in_any_case(qw_str text, const char *prefix) {
    return text.size >= strlen(prefix) && strncasecmp(text.data, prefix, strlen(prefix)) == 0;
}

qw_status qw_image_from_text(qw_str text, qw_buf *out, qw_error *err) {
    while (text.size > 0 && text.data[0] && strchr(QW_SPACE, text.data[0]))
        text = qw_str_from(text, 1);
    if (text.size == 0)
        return QW_FAIL(err, QW_INVALID, "has no inline data; send it as base64 or as a data: URL");
    if (!starts_in_any_case(text, "data:")) {
        if (qw_base64_decode(text, out)) return QW_OK;
        return QW_FAIL(err, QW_INVALID,
                       "is neither base64 nor a data: URL; the server fetches no URL and opens no "
                       "file for a client");
    }
    size_t comma = qw_str_find(text, QW_STR(","));
    if (comma != QW_NOWHERE && qw_base64_decode(qw_str_from(text, comma + 1), out)) return QW_OK;
    return QW_FAIL(err, QW_INVALID, "is a data: URL that does not hold valid base64");
}
