#include "cli/attachments.h"

#include <openssl/evp.h>

#include "base/file.h"
#include "base/json.h"

static const char *media_type(qw_str bytes) {
    if (qw_str_starts(bytes, "\x89PNG\r\n")) return "png";
    if (qw_str_starts(bytes, "\xff\xd8\xff")) return "jpeg";
    if (qw_str_starts(bytes, "GIF87a") || qw_str_starts(bytes, "GIF89a")) return "gif";
    bool is_riff = bytes.size >= 12 && qw_str_starts(bytes, "RIFF");
    return is_riff && qw_str_starts(qw_str_from(bytes, 8), "WEBP") ? "webp" : NULL;
}

bool qw_is_image(qw_str bytes) {
    return media_type(bytes) != NULL;
}

void qw_attach_image(qw_buf *parts, qw_str bytes) {
    qw_buf url = {0};
    qw_buf_printf(&url, "data:image/%s;base64,", media_type(bytes));
    char *digits = qw_buf_extend(&url, (bytes.size + 2) / 3 * 4);
    EVP_EncodeBlock((unsigned char *)digits, (const unsigned char *)bytes.data, (int)bytes.size);
    qw_json_begin_object(parts, NULL);
    qw_json_put_string(parts, "type", "image_url");
    qw_json_begin_object(parts, "image_url");
    qw_json_put_text(parts, "url", qw_buf_str(&url));
    qw_json_end_object(parts);
    qw_json_end_object(parts);
    qw_buf_free(&url);
}

qw_status qw_attach_image_file(qw_buf *parts, const char *path, qw_error *err) {
    qw_buf bytes = {0};
    qw_status st = qw_file_read(path, QW_MAX_INPUT_BYTES, &bytes, err);
    if (st == QW_OK && !qw_is_image(qw_buf_str(&bytes)))
        st = QW_FAIL(err, QW_INVALID, "%s is no PNG, JPEG, GIF or WebP image", path);
    if (st == QW_OK) qw_attach_image(parts, qw_buf_str(&bytes));
    qw_buf_free(&bytes);
    return st;
}

void qw_messages_add_with_parts(qw_buf *messages, qw_str parts, qw_str text) {
    qw_json_begin_object(messages, NULL);
    qw_json_put_string(messages, "role", "user");
    qw_json_begin_array(messages, "content");
    qw_json_put_raw(messages, NULL, parts);
    qw_json_begin_object(messages, NULL);
    qw_json_put_string(messages, "type", "text");
    qw_json_put_text(messages, "text", text);
    qw_json_end_object(messages);
    qw_json_end_array(messages);
    qw_json_end_object(messages);
}
