#include "engine/device.h"

#include <stdlib.h>

#include "base/units.h"

size_t qw_device_bytes(const qw_device *device, size_t rows) {
    const qw_backend *b = device->backend;
    return b->seq_bytes + qw_round_up(rows, qw_max(b->page_rows, 1)) * device->row_bytes;
}

static size_t total_bytes_of(const qw_device *device) {
    const qw_budget *budget = &device->budget;
    size_t for_rows = budget->limit_bytes - qw_min(budget->fixed_bytes, budget->limit_bytes);
    /* The longest conversation must fit although its rows are rounded up to pages. */
    return qw_max(for_rows + device->backend->seq_bytes, qw_device_bytes(device, budget->context)) +
           QW_BUDGETED_SNAPSHOTS * device->saving_bytes;
}

void qw_device_attach(qw_device *device, qw_backend *backend, const qw_budget *budget, bool saves) {
    *device = (qw_device){
        .backend = backend,
        .budget = *budget,
        .row_bytes = qw_max(budget->token_bytes, qw_plane_bytes(backend, QW_PLANE_ROWS)),
        .saving_bytes = saves ? backend->seq_bytes : 0,
    };
    device->total_bytes = total_bytes_of(device);
}

void qw_device_detach(qw_device *device) {
    assert(device->used_bytes == 0);
    qw_device_close_spares(device);
    free(device->spares.items);
    *device = (qw_device){.is_lost = device->is_lost, .lost_error = device->lost_error};
}

void qw_device_set_aside(qw_device *device, size_t bytes) {
    qw_budget *budget = &device->budget;
    budget->fixed_bytes += bytes;
    size_t for_rows = budget->limit_bytes - qw_min(budget->fixed_bytes, budget->limit_bytes);
    size_t fitting = qw_max(for_rows / device->row_bytes, 1);
    budget->memory_bound |= fitting < budget->context;
    budget->context = qw_min(budget->context, fitting);
    device->total_bytes = total_bytes_of(device);
}

qw_status qw_device_check(qw_device *device, qw_status status, const qw_error *err) {
    if (status == QW_DEVICE_LOST && !device->is_lost) {
        device->is_lost = true;
        device->lost_error = *err;
    }
    return status;
}

static void close_spare(qw_device *device) {
    device->backend->ops->close_seq(device->backend, device->spares.items[--device->spares.count]);
}

bool qw_device_close_spares(qw_device *device) {
    bool had_any = device->spares.count > 0;
    while (device->spares.count > 0) close_spare(device);
    return had_any;
}

static qw_status check_budget(const qw_device *device, size_t bytes, bool for_saving,
                              qw_error *err) {
    size_t limit = device->total_bytes - (for_saving ? 0 : device->saving_bytes);
    if (device->used_bytes + bytes <= limit) return QW_OK;
    return QW_FAIL(err, QW_NO_MEMORY, "the conversation needs %s more memory than the limit allows",
                   qw_format_bytes(device->used_bytes + bytes - limit).text);
}

qw_status qw_device_take(qw_device *device, bool for_saving, qw_seq **out, qw_error *err) {
    qw_backend *b = device->backend;
    QW_TRY(check_budget(device, b->seq_bytes, for_saving, err));
    if (device->spares.count > 0)
        *out = device->spares.items[--device->spares.count];
    else
        QW_TRY(qw_device_check(device, b->ops->open_seq(b, out, err), err));
    device->used_bytes += b->seq_bytes;
    return QW_OK;
}

qw_status qw_device_share(qw_device *device, qw_seq *to, qw_seq *from, size_t count,
                          qw_error *err) {
    qw_backend *b = device->backend;
    if (qw_device_shareable_rows(device, count) == 0) return QW_OK;
    return qw_device_check(device, b->ops->share_rows(b, to, from, count, err), err);
}

size_t qw_device_shared_rows(const qw_device *device, qw_seq *handle, qw_seq *other) {
    qw_backend *b = device->backend;
    return b->ops->shared_rows ? b->ops->shared_rows(b, handle, other) : 0;
}

size_t qw_device_shareable_rows(const qw_device *device, size_t count) {
    const qw_backend *b = device->backend;
    return b->ops->share_rows ? count - count % b->page_rows : 0;
}

bool qw_device_shrink(qw_device *device, qw_seq *handle, size_t length) {
    size_t before = handle->capacity;
    length = qw_max(length, qw_max(handle->length, qw_device_shared_rows(device, handle, NULL)));
    if (qw_device_bytes(device, length) >= qw_device_bytes(device, before)) return false;
    device->backend->ops->release(device->backend, handle, length);
    device->used_bytes -= (before - handle->capacity) * device->row_bytes;
    return handle->capacity < before;
}

void qw_device_give_back(qw_device *device, qw_seq *handle) {
    qw_backend *b = device->backend;
    size_t own_rows = handle->capacity - qw_device_shared_rows(device, handle, NULL);
    device->used_bytes -= b->seq_bytes + own_rows * device->row_bytes;
    if (handle->length == 0 && handle->capacity == 0)
        QW_PUSH(&device->spares, handle);
    else
        b->ops->close_seq(b, handle);
}

qw_status qw_device_reserve(qw_device *device, qw_seq *handle, size_t length, qw_error *err) {
    qw_backend *b = device->backend;
    size_t before = handle->capacity;
    if (length <= before) return QW_OK;
    QW_TRY(qw_budget_admit(&device->budget, length, length, err));
    size_t growth = qw_device_bytes(device, length) - b->seq_bytes - before * device->row_bytes;
    QW_TRY(check_budget(device, growth, false, err));
    while (device->used_bytes + growth + device->spares.count * b->seq_bytes > device->total_bytes)
        close_spare(device);
    qw_status st;
    do {
        st = qw_budget_admit(&device->budget, length, before, err);
        if (st == QW_OK) st = qw_device_check(device, b->ops->reserve(b, handle, length, err), err);
    } while (qw_is_out_of_memory(st) && qw_device_close_spares(device));
    device->used_bytes += (handle->capacity - before) * device->row_bytes;
    return st;
}
