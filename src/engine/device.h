/* device.h: the back end as the engine's thread uses it: its sequence handles are counted against
 * the memory budget and reused, and a QW_DEVICE_LOST is remembered. */
#pragma once
#include "engine/engine.h"

typedef struct {
    qw_backend *backend; /* NULL while the model is unloaded. */
    qw_budget budget;
    size_t row_bytes, total_bytes;
    /* Part of total_bytes that only a snapshot on its way to the disk may take, so that a sequence
     * can always be saved to make room. */
    size_t saving_bytes;
    size_t used_bytes; /* Without the spares. A page that handles share counts once. */
    QW_ARRAY(qw_seq *) spares;
    bool is_lost;
    qw_error lost_error;
} qw_device;

/* `saves` says whether the budget's fixed part allows for snapshots. */
void qw_device_attach(qw_device *device, qw_backend *backend, const qw_budget *budget, bool saves);
/* Every handle must have been given back. */
void qw_device_detach(qw_device *device);

/* Takes memory out of the budget until the next attach. What is in use may then exceed it. */
void qw_device_set_aside(qw_device *device, size_t bytes);

/* Returns the status of a call of the back end, after noting a lost device. */
qw_status qw_device_check(qw_device *device, qw_status status, const qw_error *err);

static inline bool qw_is_out_of_memory(qw_status status) {
    return status == QW_NO_MEMORY || status == QW_OVERFLOW;
}

/* A handle without rows, whose state is undefined. */
QW_MUST_USE qw_status qw_device_take(qw_device *device, bool for_saving, qw_seq **out,
                                     qw_error *err);
void qw_device_give_back(qw_device *device, qw_seq *handle);
/* Closes the handles that were given back. Returns whether there were any. */
bool qw_device_close_spares(qw_device *device);

QW_MUST_USE qw_status qw_device_reserve(qw_device *device, qw_seq *handle, size_t length,
                                        qw_error *err);
/* As backend.h's share_rows and shared_rows, but on any back end. */
QW_MUST_USE qw_status qw_device_share(qw_device *device, qw_seq *to, qw_seq *from, size_t count,
                                      qw_error *err);
size_t qw_device_shared_rows(const qw_device *device, qw_seq *handle, qw_seq *other);
/* How many of these rows qw_device_share would share. */
size_t qw_device_shareable_rows(const qw_device *device, size_t count);

/* Frees the room beyond `length` rows, or beyond those in use. Returns whether there was any. */
bool qw_device_shrink(qw_device *device, qw_seq *handle, size_t length);

/* What a handle with this many rows takes. */
size_t qw_device_bytes(const qw_device *device, size_t rows);
