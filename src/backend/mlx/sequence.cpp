#include "backend/mlx/sequence.h"

#include <mlx/transforms.h>

namespace qw::mlx {
namespace {

constexpr size_t HEAD_FLOATS = size_t(QW_DELTA_DIM) * QW_DELTA_DIM;

qw_half *kv_row(array &kv, size_t head, size_t row) {
    assert(kv.flags().row_contiguous);
    return kv.data<qw_half>() + (head * size_t(kv.shape(2)) + row) * size_t(kv.shape(3));
}

/* Calls copy(in the array, index in the exported rows, bytes) for each head of each row. */
template <class Copy>
void for_kv(qw_pool *pool, Arrays &kv, size_t first, size_t count, Copy copy) {
    run_tasks(pool, kv.size(), [&](size_t i) {
        size_t heads = size_t(kv[i].shape(1));
        size_t dim = size_t(kv[i].shape(3));
        for (size_t head = 0; head < heads; head++) {
            qw_half *held = kv_row(kv[i], head, first);
            for (size_t row = 0; row < count; row++)
                copy(held + row * dim, ((row * kv.size() + i) * heads + head) * dim,
                     dim * sizeof *held);
        }
    });
}

/* Calls copy(in the array, index in the exported rows) for each layer of each row. */
template <class Copy> void for_index(Arrays &index, size_t first, size_t count, Copy copy) {
    size_t layers = index.size() / 2;
    for (size_t layer = 0; layer < layers; layer++) {
        qw_half *raw = kv_row(index[2 * layer], 0, 0);
        qw_half *keys = kv_row(index[2 * layer + 1], 0, 0);
        for (size_t row = first; row < first + count; row++)
            copy((row + 1) % QW_INDEX_BLOCK ? raw + row * QW_INDEX_DIM
                                            : keys + row / QW_INDEX_BLOCK * QW_INDEX_DIM,
                 ((row - first) * layers + layer) * QW_INDEX_DIM);
    }
}

/* A value head's index in MLX's order. */
size_t place_of(const qw_shape &s, size_t head) {
    if (!s.cycles_key_heads) return head;
    return head % s.key_heads * (s.value_heads / s.key_heads) + head / s.key_heads;
}

void transpose_head(const float *from, float *to) {
    /* Rows are taken in bands, so that each cache line is filled in few visits. */
    constexpr size_t BAND = 8;
    for (size_t band = 0; band < QW_DELTA_DIM; band += BAND)
        for (size_t j = 0; j < QW_DELTA_DIM; j++)
            for (size_t i = band; i < band + BAND; i++)
                to[j * QW_DELTA_DIM + i] = from[i * QW_DELTA_DIM + j];
}

array zeroed(mx::Shape shape, mx::Dtype type) {
    array out = allocate(std::move(shape), type);
    memset(out.data<uint8_t>(), 0, out.nbytes());
    return out;
}

void copy_first_rows(qw_pool *pool, array &to, array &from, size_t count) {
    static constexpr size_t TASK_ROWS = 4096;
    size_t dim = size_t(to.shape(3));
    for (size_t head = 0; head < size_t(to.shape(1)); head++) {
        qw_half *out = kv_row(to, head, 0);
        const qw_half *in = kv_row(from, head, 0);
        run_tasks(pool, qw_div_up(count, TASK_ROWS), [=](size_t task) {
            size_t row = task * TASK_ROWS;
            memcpy(out + row * dim, in + row * dim,
                   qw_min(TASK_ROWS, count - row) * dim * sizeof *in);
        });
    }
}

/* The device makes the copy, as it has more bandwidth than the host. One spare row keeps an update
 * from covering the whole array: MLX would then return the update, which need not be contiguous. */
void resize_rows(const qw_shape &s, Arrays &kv, size_t layers, size_t capacity, bool of_index) {
    for (size_t i = 0; i < 2 * layers; i++) {
        mx::Shape shape = {1, int(s.kv_heads), int(capacity + 1), int(s.head_dim)};
        if (of_index)
            shape = {1, 1, int(capacity / (i % 2 ? QW_INDEX_BLOCK : 1) + 1), QW_INDEX_DIM};
        if (i == kv.size()) kv.push_back(zeroed(shape, mx::float16));
        if (kv[i].shape() == shape) continue;
        int kept = std::min(kv[i].shape(2), shape[2]) - 1;
        /* The CPU device crashes if an operation finds no memory, and `allocate` throws. */
        bool on_cpu = mx::default_device() == mx::Device::cpu;
        array next = on_cpu ? allocate(shape, mx::float16) : mx::zeros(shape, mx::float16);
        if (kept > 0)
            next = mx::slice_update(next, cut(kv[i], 2, 0, kept), mx::Shape{0, 0, 0, 0},
                                    {1, shape[1], kept, shape[3]});
        next.eval();
        kv[i] = next;
    }
}

} // namespace

Arrays Sequence::arrays() const {
    Arrays all = kv;
    for (const Arrays *more : {&mtp_kv, &index, &mtp_index})
        all.insert(all.end(), more->begin(), more->end());
    if (ngram_history) all.push_back(*ngram_history);
    if (output) all.push_back(*output);
    for (const DeltaState &state : states) {
        all.push_back(state.heads);
        all.insert(all.end(), state.history.begin(), state.history.end());
    }
    return all;
}

void Sequence::resize_kv(const qw_weights &plan, size_t capacity) {
    size_t layers = qw_shape_attention_layers(&plan.shape);
    resize_rows(plan.shape, kv, layers, capacity, false);
    resize_rows(plan.shape, mtp_kv, plan.has_mtp, capacity, false);
    if (!plan.shape.index_budget) return;
    resize_rows(plan.shape, index, layers, capacity, true);
    resize_rows(plan.shape, mtp_index, plan.has_mtp, capacity, true);
}

void Sequence::copy_rows(qw_pool *pool, Sequence &from, size_t count) {
    for (size_t i = 0; i < kv.size(); i++) copy_first_rows(pool, kv[i], from.kv[i], count);
    for (size_t i = 0; i < mtp_kv.size(); i++)
        copy_first_rows(pool, mtp_kv[i], from.mtp_kv[i], count);
    for (Arrays Sequence::*keys : {&Sequence::index, &Sequence::mtp_index})
        for (size_t i = 0; i < (this->*keys).size(); i++)
            copy_first_rows(pool, (this->*keys)[i], (from.*keys)[i],
                            i % 2 ? count / QW_INDEX_BLOCK : count);
    qw_token_log_copy(log.get(), from.log.get(), count);
}

void Sequence::copy_state(const Sequence &from) {
    states = from.states;
    output = from.output;
    ngram_history = from.ngram_history;
}

void export_rows(qw_pool *pool, Arrays &kv, size_t first, size_t count, void *rows) {
    for_kv(pool, kv, first, count, [=](const qw_half *held, size_t at, size_t bytes) {
        memcpy(static_cast<qw_half *>(rows) + at, held, bytes);
    });
}

void import_rows(qw_pool *pool, Arrays &kv, size_t first, size_t count, const void *rows) {
    for_kv(pool, kv, first, count, [=](qw_half *held, size_t at, size_t bytes) {
        memcpy(held, static_cast<const qw_half *>(rows) + at, bytes);
    });
}

void export_index(Arrays &index, size_t first, size_t count, void *rows) {
    for_index(index, first, count, [=](const qw_half *held, size_t at) {
        memcpy(static_cast<qw_half *>(rows) + at, held, QW_INDEX_DIM * sizeof *held);
    });
}

void import_index(Arrays &index, size_t first, size_t count, const void *rows) {
    for_index(index, first, count, [=](qw_half *held, size_t at) {
        memcpy(held, static_cast<const qw_half *>(rows) + at, QW_INDEX_DIM * sizeof *held);
    });
}

void Sequence::reset_states(const qw_weights &plan, mx::Dtype type) {
    const qw_shape &s = plan.shape;
    int width = int(qw_shape_residual_width(&s));
    if (plan.has_mtp) output = zeroed({1, width}, type);
    if (s.ngram.width) ngram_history = zeroed({QW_NGRAM_HISTORY, width}, type);
    states.clear();
    if (qw_shape_delta_layers(&s) == 0) return;
    /* Nothing writes to a state that has another owner, so all layers can start from one. */
    array heads = zeroed({1, int(s.value_heads), QW_DELTA_DIM, QW_DELTA_DIM}, mx::float32);
    array input = zeroed({1, int(qw_shape_conv_channels(&s))}, type);
    states.assign(qw_shape_delta_layers(&s), {heads, Arrays(QW_CONV_HISTORY, input)});
}

void Sequence::export_state(qw_pool *pool, const qw_shape &s, size_t layer, float *out) const {
    const DeltaState &state = states[layer];
    array heads = mx::contiguous(state.heads);
    array history = to_f32(mx::concatenate(state.history, 0));
    mx::eval(heads, history);
    const float *held = heads.data<float>();
    run_tasks(pool, s.value_heads, [&](size_t head) {
        transpose_head(held + place_of(s, head) * HEAD_FLOATS, out + head * HEAD_FLOATS);
    });
    memcpy(out + s.value_heads * HEAD_FLOATS, history.data<float>(), history.nbytes());
}

void Sequence::import_state(qw_pool *pool, const qw_shape &s, size_t layer, const float *in) {
    DeltaState &state = states[layer];
    state.heads = allocate(state.heads.shape(), mx::float32);
    float *held = state.heads.data<float>();
    run_tasks(pool, s.value_heads, [&](size_t head) {
        transpose_head(in + head * HEAD_FLOATS, held + place_of(s, head) * HEAD_FLOATS);
    });
    in += s.value_heads * HEAD_FLOATS;
    for (array &input : state.history) {
        input = array(in, input.shape(), input.dtype());
        in += input.size();
    }
}

} // namespace qw::mlx
