#include "chat/digests.h"

#include <stdlib.h>

#include "base/python_json.h"
#include "base/utf8.h"

qw_digest qw_digest_pair(qw_digest first, qw_digest second) {
    qw_digest both[] = {first, second};
    return qw_sha256(both, sizeof both);
}

qw_digest qw_digest_text(qw_digest before, qw_str text) {
    return qw_digest_pair(before, qw_sha256(text.data, text.size));
}

static int by_bytes(const void *a, const void *b) {
    return memcmp(a, b, sizeof(qw_digest));
}

qw_digest qw_digest_set(qw_digest *digests, size_t count) {
    qsort(digests, count, sizeof *digests, by_bytes);
    return qw_sha256(digests, count * sizeof *digests);
}

static int by_key(const void *a, const void *b) {
    return strcmp(((const qw_json_member *)a)->key, ((const qw_json_member *)b)->key);
}

/* Like JSON, with the keys of every object sorted. */
static void put_sorted(qw_buf *out, const qw_json *value) {
    if (qw_json_is_array(value)) {
        qw_buf_putc(out, '[');
        for (size_t i = 0; i < qw_json_length(value); i++) put_sorted(out, qw_json_at(value, i));
    } else if (qw_json_is_object(value)) {
        QW_ARRAY(qw_json_member) members = {0};
        QW_RESERVE(&members, 0);
        for (qw_json_member m = qw_json_first(value); m.key; m = qw_json_next(m))
            QW_PUSH(&members, m);
        qsort(members.items, members.count, sizeof *members.items, by_key);
        qw_buf_putc(out, '{');
        for (size_t i = 0; i < members.count; i++) {
            qw_json_quote(out, qw_str_of(members.items[i].key));
            put_sorted(out, members.items[i].value);
        }
        free(members.items);
    } else {
        qw_python_dumps(out, value);
    }
    qw_buf_putc(out, ';');
}

static qw_digest digest_json(qw_digest before, const qw_json *value) {
    qw_buf text = {0};
    put_sorted(&text, value);
    qw_digest digest = qw_digest_text(before, qw_buf_str(&text));
    qw_buf_free(&text);
    return digest;
}

qw_digest qw_digest_message(const qw_message *m) {
    qw_digest digest = qw_digest_text((qw_digest){{m->role, m->is_error}}, qw_utf8_trim(m->text));
    for (const qw_image_part *image = m->images; image; image = image->next)
        digest = qw_digest_pair(digest, image->content);
    for (size_t i = 0; i < m->calls.count; i++) {
        const qw_call *call = &m->calls.items[i];
        digest = digest_json(qw_digest_text(digest, call->name), call->arguments);
    }
    return digest;
}

qw_digest qw_digest_tool(const qw_tool *tool) {
    qw_json *definition = NULL;
    qw_error ignored;
    if (qw_json_parse(tool->definition, SIZE_MAX, &definition, &ignored) != QW_OK)
        return qw_sha256(tool->definition.data, tool->definition.size);
    qw_digest digest = digest_json((qw_digest){0}, definition);
    qw_json_free(definition);
    return digest;
}
