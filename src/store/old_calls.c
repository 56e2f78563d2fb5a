#include <stdlib.h>

#include "store/store.h"

qw_status qw_store_prepare(qw_store *store, qw_draft *draft, qw_error *err) {
    QW_TRY(qw_pages_alloc(draft->rows.size, &draft->rows.bytes, err));
    QW_TRY(qw_pages_alloc(draft->state.size, &draft->state.bytes, err));
    draft->rows.checksum_job = qw_async_checksum_begin(false);
    draft->state.checksum_job = qw_async_checksum_begin(false);
    return QW_OK;
}

qw_checkpoint qw_store_put(qw_store *store, qw_draft *d) {
    qw_checkpoint_write w = {
        qw_store_known_epoch(store), d->parent, d->key, d->end_token, d->kind, d->continued};
    qw_payload *own[] = {&d->rows, &d->state};
    for (int i = 0; i < 2; i++) {
        qw_extra x = d->extras[i];
        w.payloads[i] = (qw_payloads){
            {{own[i]->tag, own[i]->unit_bytes, own[i]->size}, {x.tag, x.unit_bytes, x.size}},
            (size_t) !!own[i]->tag + !!x.tag};
    }
    qw_error err;
    qw_checkpoint out = {.end_token = d->end_token};
    bool begun = qw_store_begin_write(store, &w, &err) == QW_OK;
    for (int i = 0; i < 2; i++) {
        qw_payload *to = w.payloads[i].items;
        if (begun && to[0].tag) memcpy(to[0].bytes.data, own[i]->bytes.data, to[0].size);
        if (begun && to[1].tag) memcpy(to[1].bytes.data, d->extras[i].data, to[1].size);
        qw_async_checksum_end(own[i]->checksum_job);
        qw_pages_free(&own[i]->bytes);
        free(d->extras[i].data);
    }
    if (begun && !qw_store_commit_write(store, &w, &out)) out.end_token = d->end_token;
    return out;
}

void qw_store_pin(qw_store *store, const qw_digest *ids, size_t count) {
    qw_store_set_pins(store, store, ids, count);
}

void qw_store_put_note(qw_store *store, qw_digest key, qw_str bytes) {
    qw_store_put_record(store, qw_store_known_epoch(store), key, bytes);
}

bool qw_store_get_note(qw_store *store, qw_digest key, qw_buf *out) {
    return qw_store_get_record(store, key, out);
}
