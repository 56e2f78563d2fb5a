/* The MLX back end's side of the seam. */
#include <mlx/memory.h>
#include <mlx/transforms.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "backend/mlx/runner.h"

extern "C" {
#include "base/clock.h"
#include "base/log.h"
}

namespace qw::mlx {
namespace {

constexpr size_t TOPK_DEPTH = 256;
static_assert(TOPK_DEPTH <= QW_MAX_TOPK);

Runner &runner_of(qw_backend *backend) {
    return *static_cast<Runner *>(backend);
}

/* For a call that changes the sequence. */
Runner &changing(qw_backend *backend) {
    Runner &r = runner_of(backend);
    r.next_step.reset();
    r.draft.reset();
    return r;
}

/* For a call that cannot report a failure: carrying on could save or restore wrong bytes. */
template <class Fn> void must(Runner &r, Fn fn) {
    qw_error err;
    if (guarded(r, &err, fn) == QW_OK) return;
    qw_warn("qwarm must be restarted: %s", err.message);
    abort();
}

/* A pass that fails leaves arrays that can never be evaluated, so the sequence starts again. */
template <class Fn> qw_status run_pass(Runner &r, qw_error *err, Fn fn) {
    qw_status st = guarded(r, err, fn);
    if (st == QW_OK) return st;
    changing(&r).sequence = {};
    r.length = r.capacity = 0;
    must(r, [&] {
        r.sequence.resize_kv(r.pool, r.tensors.plan, 0, 0);
        r.sequence.reset_states(r.tensors.plan, r.tensors.type());
    });
    return st;
}

array feed_tokens(Runner &r, const qw_token *tokens, size_t count, size_t wanted,
                  std::vector<DeltaInputs> *record) {
    assert(r.tensors.complete() && r.length + count <= r.capacity);
    return r.graph->feed(r.sequence, array(tokens, {int(count)}), int(r.length), int(wanted),
                         record);
}

void fetch_logits(Runner &r, const array &hidden, float *out) {
    for (size_t first = 0, end = size_t(hidden.shape(0)); first < end; first += LOGIT_ROWS) {
        int stop = int(qw_min(first + LOGIT_ROWS, end));
        array rows = r.graph->logits(mx::slice(hidden, {int(first), 0}, {stop, hidden.shape(1)}));
        rows.eval();
        memcpy(out, rows.data<float>(), rows.nbytes());
        out += rows.size();
    }
}

/* Also waits until the device has let go of KV, which it must before that is updated in place. */
void finish_pass(Runner &r) {
    mx::eval(r.sequence.arrays());
    mx::synchronize(r.stream);
}

qw_status forward(qw_backend *backend, const qw_token *tokens, size_t count, qw_logits want,
                  float *logits, qw_error *err) {
    Runner &r = changing(backend);
    return run_pass(r, err, [&] {
        for (size_t done = 0, batch = 0; done < count; done += batch) {
            batch = qw_min(r.best_batch, count - done);
            array hidden =
                feed_tokens(r, tokens + done, batch, want == QW_LOGITS_ALL ? batch : 1, nullptr);
            if (want == QW_LOGITS_ALL) fetch_logits(r, hidden, logits + done * r.shape->vocab);
            if (want == QW_LOGITS_LAST && done + batch == count) fetch_logits(r, hidden, logits);
            finish_pass(r);
            r.length += batch;
        }
    });
}

double build_step(Runner &r) {
    double start = qw_now();
    array token = allocate({1}, mx::int32);
    Sequence after = r.sequence;
    array logits = r.graph->logits(r.graph->feed(after, token, int(r.length), 1));
    r.next_step = Step{token, std::move(after), logits, mx::logsumexp(logits, -1)};
    double seconds = qw_now() - start;
    r.stats.graph_seconds += seconds;
    return seconds;
}

/* The row is read where it lies. Whatever beats the last of the best is certainly among them. */
void fill_topk(const float *row, size_t size, qw_topk *out) {
    auto higher = [](qw_scored a, qw_scored b) { return a.value > b.value; };
    qw_scored *heap = out->best;
    qw_scored *end = heap + TOPK_DEPTH;
    std::fill(heap, end, qw_scored{QW_NO_TOKEN, -INFINITY});
    for (size_t i = 0; i < size; i++) {
        if (!(row[i] > heap->value)) continue;
        std::pop_heap(heap, end, higher);
        end[-1] = {qw_token(i), row[i]};
        std::push_heap(heap, end, higher);
    }
    auto is_last = [last = heap->value](qw_scored s) { return s.value == last; };
    out->count = size_t(std::remove_if(heap, end, is_last) - heap);
}

qw_status step(qw_backend *backend, qw_token token, qw_topk *out, qw_error *err) {
    Runner &r = runner_of(backend);
    assert(r.tensors.complete() && r.length < r.capacity);
    r.draft.reset();
    return run_pass(r, err, [&] {
        if (!r.next_step) r.stats.stall_seconds += build_step(r);
        Step now = std::move(*r.next_step);
        r.next_step.reset();
        *now.token.data<qw_token>() = token;
        r.sequence = std::move(now.after); /* Now only the graph holds the old KV. */
        Arrays outputs = r.sequence.arrays();
        outputs.insert(outputs.begin(), {now.normalizer, now.logits});
        mx::async_eval(outputs);
        if (++r.length < r.capacity) build_step(r);
        mx::eval(std::move(outputs));
        r.step_row = now.logits;
        fill_topk(now.logits.data<float>(), r.shape->vocab, out);
        out->normalizer = *now.normalizer.data<float>();
    });
}

void step_logits(qw_backend *backend, float *logits) {
    const array &row = *runner_of(backend).step_row;
    memcpy(logits, row.data<float>(), row.nbytes());
}

/* The draft's rows of KV lie beyond `length`, where nothing reads them. */
qw_status verify(qw_backend *backend, const qw_token *tokens, size_t count, float *logits,
                 qw_error *err) {
    Runner &r = changing(backend);
    assert(count > 0 && count <= QW_MAX_DRAFT);
    return run_pass(r, err, [&] {
        Draft draft = {count, r.sequence.states, {}, {}};
        std::optional<array> output = r.sequence.output;
        draft.residual = feed_tokens(r, tokens, count, count, &draft.inputs);
        fetch_logits(r, *draft.residual, logits);
        finish_pass(r);
        r.sequence.output = output;
        std::swap(draft.after, r.sequence.states);
        r.draft = std::move(draft);
    });
}

qw_status commit(qw_backend *backend, size_t count, qw_error *err) {
    Runner &r = runner_of(backend);
    assert(r.draft && count <= r.draft->count);
    return run_pass(r, err, [&] {
        std::vector<DeltaState> &states = r.sequence.states;
        for (size_t i = 0; count > 0 && i < states.size(); i++)
            states[i] = count == r.draft->count
                            ? r.draft->after[i]
                            : Graph::replay(states[i], r.draft->inputs[i], int(count));
        if (r.mtp && count > 0)
            r.sequence.output = r.graph->output_after(*r.draft->residual, int(count));
        r.draft.reset();
        mx::eval(r.sequence.arrays());
        r.length += count;
    });
}

void set_window(qw_backend *backend, qw_window window) {
    qw_window old = runner_of(backend).graph->attention_window;
    if (window.opening != old.opening || window.recent != old.recent)
        changing(backend).graph->attention_window = window;
}

/* After a failure, every array has at least the lesser of the two capacities. */
qw_status resize(Runner &r, size_t capacity, qw_error *err) {
    r.capacity = qw_min(r.capacity, capacity);
    QW_TRY(
        guarded(r, err, [&] { r.sequence.resize_kv(r.pool, r.tensors.plan, capacity, r.length); }));
    r.capacity = capacity;
    return QW_OK;
}

qw_status reserve(qw_backend *backend, size_t length, qw_error *err) {
    if (length <= backend->capacity) return QW_OK;
    return resize(changing(backend), qw_round_up(length, KV_STEP), err);
}

void release(qw_backend *backend, size_t length) {
    Runner &r = changing(backend);
    size_t capacity = qw_round_up(length, KV_STEP);
    qw_error err;
    if (capacity < r.capacity && resize(r, capacity, &err) != QW_OK)
        qw_warn("some of KV's memory was not given back: %s", err.message);
    must(r, mx::clear_cache);
}

void export_kv(qw_backend *backend, size_t first, size_t count, void *rows) {
    Runner &r = runner_of(backend);
    export_rows(r.pool, r.sequence.kv, first, count, rows);
}

void import_kv(qw_backend *backend, size_t count, const void *rows) {
    Runner &r = changing(backend);
    assert(r.length + count <= r.capacity);
    import_rows(r.pool, r.sequence.kv, r.length, count, rows);
    r.length += count;
}

void cut_kv(qw_backend *backend, size_t length) {
    changing(backend).length = length;
}

void export_state(qw_backend *backend, size_t layer, void *state) {
    Runner &r = runner_of(backend);
    must(r, [&] { r.sequence.export_state(r.pool, *r.shape, layer, static_cast<float *>(state)); });
}

void import_state(qw_backend *backend, size_t layer, const void *state) {
    Runner &r = changing(backend);
    const float *floats = static_cast<const float *>(state);
    must(r, [&] { r.sequence.import_state(r.pool, *r.shape, layer, floats); });
}

void reset_state(qw_backend *backend) {
    Runner &r = changing(backend);
    must(r, [&] { r.sequence.reset_states(r.tensors.plan, r.tensors.type()); });
}

qw_status guess(qw_backend *backend, qw_token token, size_t first_row, size_t count, qw_token *out,
                float *logits, qw_error *err) {
    Runner &r = changing(backend);
    assert(r.length + count <= r.capacity && first_row <= r.length);
    return run_pass(r, err, [&] {
        Arrays made = r.graph->guess(r.sequence, token, int(r.length), int(first_row), int(count));
        mx::eval(made);
        finish_pass(r);
        memcpy(out, made[0].data<qw_token>(), made[0].nbytes());
        if (logits) memcpy(logits, made[1].data<float>(), made[1].nbytes());
    });
}

void export_mtp_rows(qw_backend *backend, size_t first, size_t count, void *rows) {
    Runner &r = runner_of(backend);
    export_rows(r.pool, r.sequence.mtp_kv, first, count, rows);
}

void import_mtp_rows(qw_backend *backend, size_t first, size_t count, const void *rows) {
    Runner &r = changing(backend);
    import_rows(r.pool, r.sequence.mtp_kv, first, count, rows);
}

void export_output(qw_backend *backend, float *output) {
    Runner &r = runner_of(backend);
    must(r, [&] {
        array floats = mx::astype(*r.sequence.output, mx::float32);
        floats.eval();
        memcpy(output, floats.data<float>(), floats.nbytes());
    });
}

void import_output(qw_backend *backend, const float *output) {
    Runner &r = changing(backend);
    must(r, [&] {
        r.sequence.output = array(output, {1, int(r.shape->hidden)}, r.tensors.type());
    });
}

void close_runner(qw_backend *backend) {
    Runner &r = runner_of(backend);
    qw_error ignored; /* There is nothing left to protect. */
    guarded(r, &ignored, [&] {
        std::unique_ptr<Runner> owned(&r);
        mx::synchronize(r.stream);
        owned.reset();
        mx::clear_cache();
    });
}

} // namespace

const qw_mtp_ops RUNNER_MTP = {guess, export_mtp_rows, import_mtp_rows, export_output,
                               import_output};

const qw_backend_ops RUNNER_OPS = {
    .reserve = reserve,
    .forward = forward,
    .step = step,
    .step_logits = step_logits,
    .verify = verify,
    .commit = commit,
    .set_window = set_window,
    .export_kv = export_kv,
    .import_kv = import_kv,
    .cut = cut_kv,
    .release = release,
    .export_state = export_state,
    .import_state = import_state,
    .reset_state = reset_state,
    .close = close_runner,
};

} // namespace qw::mlx

qw_mlx_stats qw_mlx_get_stats(qw_backend *backend) {
    using namespace qw::mlx;
    Runner &r = runner_of(backend);
    must(r, [&] {
        mx::synchronize(r.stream);
        r.stats.held_bytes = mx::get_active_memory();
        r.stats.peak_bytes = mx::get_peak_memory();
        mx::reset_peak_memory();
    });
    return r.stats;
}
