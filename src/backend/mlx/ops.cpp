/* The MLX back end's operations on the memory of sequences, and the table of all operations. */
#include <mlx/memory.h>
#include <mlx/transforms.h>

#include "backend/mlx/runner.h"
#include "backend/mlx/tower.h"

extern "C" {
#include "base/log.h"
}

namespace qw::mlx {
namespace {

/* Drops the draft and the lookahead that were made from the sequence as it is now. */
Sequence &for_change(Runner &r, qw_seq *seq) {
    r.drafts.erase(seq);
    if (r.lookahead && r.lookahead->seq == seq) r.lookahead.reset();
    return handle_of(seq).sequence;
}

qw_status open_seq(qw_backend *backend, qw_seq **out, qw_error *err) {
    Runner &r = runner_of(backend);
    *out = nullptr;
    return call_mlx(r, err, [&] {
        auto handle = std::make_unique<Handle>(Handle{{0, 0}, r.blank});
        handle->sequence.log.reset(new qw_token_log{}, [](qw_token_log *log) {
            qw_token_log_close(log);
            delete log;
        });
        Failure failure;
        failure.status = qw_token_log_open(r.shape, handle->sequence.log.get(), &failure.error);
        if (failure.status != QW_OK) throw failure;
        *out = handle.release();
    });
}

void close_seq(qw_backend *backend, qw_seq *seq) {
    Runner &r = runner_of(backend);
    for_change(r, seq);
    r.logit_rows.erase(seq);
    delete &handle_of(seq);
}

qw_status resize(Runner &r, qw_seq *seq, size_t capacity, qw_error *err) {
    Sequence &sequence = for_change(r, seq);
    return call_mlx(r, err, [&] { sequence.resize_kv(r.tensors.plan, capacity); });
}

qw_status reserve(qw_backend *backend, qw_seq *seq, size_t length, qw_error *err) {
    if (length <= seq->capacity) return QW_OK;
    Runner &r = runner_of(backend);
    size_t capacity = qw_round_up(length, KV_GROWTH_ROWS);
    qw_status st = resize(r, seq, capacity, err);
    qw_error ignored; /* An array that stays too large still works. */
    if (st == QW_OK)
        seq->capacity = capacity;
    else
        resize(r, seq, seq->capacity, &ignored);
    return st;
}

void release(qw_backend *backend, qw_seq *seq, size_t length) {
    Runner &r = runner_of(backend);
    size_t capacity = qw_round_up(length, KV_GROWTH_ROWS);
    if (capacity >= seq->capacity) return;
    seq->capacity = capacity;
    qw_error err;
    if (resize(r, seq, capacity, &err) != QW_OK || call_mlx(r, &err, mx::clear_cache) != QW_OK)
        qw_warn("some of the KV cache's memory was not given back: %s", err.message);
}

void set_length(qw_backend *backend, qw_seq *seq, size_t length) {
    Runner &r = runner_of(backend);
    Sequence &sequence = for_change(r, seq);
    assert(length <= seq->capacity);
    seq->length = length;
    if (length == 0) sequence.copy_state(r.blank);
}

qw_status copy_state(qw_backend *backend, qw_seq *to, qw_seq *from, qw_error *err) {
    Runner &r = runner_of(backend);
    return call_mlx(r, err, [&] { for_change(r, to).copy_state(handle_of(from).sequence); });
}

qw_status copy_rows(qw_backend *backend, qw_seq *to, qw_seq *from, size_t count, qw_error *err) {
    Runner &r = runner_of(backend);
    assert(count <= from->length && count <= to->capacity);
    Sequence &target = for_change(r, to);
    return call_mlx(r, err, [&] { target.copy_rows(r.pool, handle_of(from).sequence, count); });
}

/* For the two planes that are one array. */
std::optional<array> &state_of(Sequence &sequence, qw_plane_id plane) {
    return plane == QW_PLANE_NGRAM ? sequence.ngram_history : sequence.output;
}

qw_status save_plane(qw_backend *backend, qw_seq *seq, size_t index, size_t first, size_t count,
                     void *out, qw_error *err) {
    Runner &r = runner_of(backend);
    Sequence &sequence = handle_of(seq).sequence;
    float *floats = static_cast<float *>(out);
    qw_plane_id plane = r.planes[index].id;
    size_t unit_floats = r.planes[index].unit_bytes / sizeof(float);
    return call_mlx(r, err, [&] {
        if (plane == QW_PLANE_KV) export_rows(r.pool, sequence.kv, first, count, out);
        if (plane == QW_PLANE_MTP_KV) export_rows(r.pool, sequence.mtp_kv, first, count, out);
        if (plane == QW_PLANE_INDEX) export_index(sequence.index, first, count, out);
        if (plane == QW_PLANE_MTP_INDEX) export_index(sequence.mtp_index, first, count, out);
        if (plane == QW_PLANE_TOKENS)
            memcpy(out, sequence.log->rows + first, count * sizeof(qw_logged_token));
        for (size_t i = 0; plane == QW_PLANE_DELTA && i < count; i++)
            sequence.export_state(r.pool, *r.shape, first + i, floats + i * unit_floats);
        if ((plane != QW_PLANE_MTP_OUTPUT && plane != QW_PLANE_NGRAM) || count == 0) return;
        array state = mx::contiguous(to_f32(*state_of(sequence, plane)));
        state.eval();
        memcpy(out, state.data<float>(), state.nbytes());
    });
}

qw_status load_plane(qw_backend *backend, qw_seq *seq, size_t index, size_t first, size_t count,
                     const void *bytes, qw_error *err) {
    Runner &r = runner_of(backend);
    Sequence &sequence = for_change(r, seq);
    const float *floats = static_cast<const float *>(bytes);
    qw_plane_id plane = r.planes[index].id;
    size_t unit_floats = r.planes[index].unit_bytes / sizeof(float);
    assert(r.planes[index].kind == QW_PLANE_STATE || first + count <= seq->capacity);
    return call_mlx(r, err, [&] {
        if (plane == QW_PLANE_KV) import_rows(r.pool, sequence.kv, first, count, bytes);
        if (plane == QW_PLANE_MTP_KV) import_rows(r.pool, sequence.mtp_kv, first, count, bytes);
        if (plane == QW_PLANE_INDEX) import_index(sequence.index, first, count, bytes);
        if (plane == QW_PLANE_MTP_INDEX) import_index(sequence.mtp_index, first, count, bytes);
        if (plane == QW_PLANE_TOKENS)
            memcpy(sequence.log->rows + first, bytes, count * sizeof(qw_logged_token));
        for (size_t i = 0; plane == QW_PLANE_DELTA && i < count; i++)
            sequence.import_state(r.pool, *r.shape, first + i, floats + i * unit_floats);
        if ((plane != QW_PLANE_MTP_OUTPUT && plane != QW_PLANE_NGRAM) || count == 0) return;
        std::optional<array> &state = state_of(sequence, plane);
        state = array(floats, state->shape(), r.tensors.type());
    });
}

void close_runner(qw_backend *backend) {
    Runner &r = runner_of(backend);
    qw_error ignored; /* Nothing can be done about a failure here. */
    call_mlx(r, &ignored, [&] {
        std::unique_ptr<Runner> owned(&r);
        mx::synchronize(r.stream);
        owned.reset();
        mx::clear_cache();
    });
}

} // namespace

const qw_backend_ops RUNNER_OPS = {
    .open_seq = open_seq,
    .close_seq = close_seq,
    .reserve = reserve,
    .release = release,
    .set_length = set_length,
    .copy_state = copy_state,
    .copy_rows = copy_rows,
    .run = run_spans,
    .commit = commit_draft,
    .fetch_logits = fetch_logits,
    .guess = run_guesses,
    .save = save_plane,
    .load = load_plane,
    .open_tower = open_tower,
    .close = close_runner,
};

} // namespace qw::mlx

qw_mlx_stats qw_mlx_get_stats(qw_backend *backend) {
    using namespace qw::mlx;
    Runner &r = runner_of(backend);
    qw_error err;
    qw_status st = call_mlx(r, &err, [&] {
        mx::synchronize(r.stream);
        r.stats.idle_seconds = r.queue.idle_seconds();
        r.stats.held_bytes = mx::get_active_memory();
        r.stats.peak_bytes = mx::get_peak_memory();
        mx::reset_peak_memory();
    });
    if (st != QW_OK) qw_warn("MLX's memory figures are out of date: %s", err.message);
    return r.stats;
}
