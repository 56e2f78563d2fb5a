/* old_calls.h: the calls that qw_checkpoint_write and reply records replace. */
#pragma once

typedef struct {
    uint32_t tag, unit_bytes;
    size_t size;
    void *data;
} qw_extra;

typedef struct {
    const qw_checkpoint *parent;
    const qw_key *key;
    size_t end_token;
    qw_save_kind kind;
    bool continued;
    qw_payload rows, state;
    qw_extra extras[2];
} qw_draft;

QW_MUST_USE qw_status qw_store_prepare(qw_store *store, qw_draft *draft, qw_error *err);
qw_checkpoint qw_store_put(qw_store *store, qw_draft *draft);
void qw_store_pin(qw_store *store, const qw_digest *ids, size_t count);
void qw_store_put_note(qw_store *store, qw_digest key, qw_str bytes);
QW_MUST_USE bool qw_store_get_note(qw_store *store, qw_digest key, qw_buf *out);
