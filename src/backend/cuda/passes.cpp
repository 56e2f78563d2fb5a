/* Running tokens through the model: batches, steps, drafts and guesses. */
#include <math.h>
#include <string.h>

#include <initializer_list>

#include "backend/cuda/gpu.h"

namespace qw {
namespace {

/* Beyond any position, and a position can still be added to it. */
constexpr size_t FAR = size_t{1} << 30;

Cursor cursor_of(const Gpu &gpu) {
    return {int(gpu.base.length), gpu.unsettled, gpu.slot, int(qw_min(gpu.window.opening, FAR)),
            int(qw_min(gpu.window.recent, FAR))};
}

AttentionPlan plan_for(const Gpu &gpu, Path path, const Cursor &cursor, size_t tokens) {
    return plan_attention(gpu.device, path, *gpu.base.shape, cursor, int(tokens));
}

void advance(Gpu &gpu, size_t tokens) {
    gpu.base.length += tokens;
    gpu.slot = int((size_t(gpu.slot) + tokens) % RING_SLOTS);
}

cudaError_t fetch_rows(Gpu &gpu, size_t first, size_t count, float *logits) {
    size_t vocab = gpu.base.shape->vocab;
    cudaError_t error = cudaSuccess;
    for (size_t row = first; row < first + count && !error; row++, logits += vocab)
        error = gpu.transfer.download(logits, gpu.buffers.logits + row * size_t(gpu.columns.logits),
                                      vocab * sizeof *logits);
    return error;
}

qw_status score(Gpu &gpu, size_t first, size_t end, float *logits, qw_error *err) {
    for (; first < end; first += LOGIT_ROWS, logits += LOGIT_ROWS * gpu.base.shape->vocab) {
        size_t count = qw_min(LOGIT_ROWS, end - first);
        enqueue_head(gpu, first, count);
        CUDA_TRY(fetch_rows(gpu, 0, count, logits));
    }
    return QW_OK;
}

/* Unless the graph exists already. */
template <class Enqueue> cudaError_t capture(Gpu &gpu, cudaGraphExec_t &out, Enqueue enqueue) {
    if (out) return cudaSuccess;
    cudaGraph_t graph = nullptr;
    cudaError_t error = cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal);
    if (error) return error;
    enqueue();
    cudaError_t launching = cudaGetLastError();
    error = cudaStreamEndCapture(gpu.stream, &graph);
    if (launching) error = launching;
    if (!error) error = cudaGraphInstantiate(&out, graph, 0);
    if (graph) cudaGraphDestroy(graph);
    return error;
}

cudaGraphExec_t &graph_of(Gpu &gpu, size_t tokens, const AttentionPlan &plan) {
    return gpu.graphs.steps[(tokens - 1) * 4 + plan.windowed * 2U + plan.apart];
}

cudaError_t capture_step(Gpu &gpu, size_t tokens, const AttentionPlan &plan) {
    return capture(gpu, graph_of(gpu, tokens, plan), [&] { enqueue_step(gpu, tokens, plan); });
}

/* All at once: the engine times drafts, and would give up on them after several slow ones. */
cudaError_t capture_drafts(Gpu &gpu, AttentionPlan plan) {
    for (size_t tokens = 2; tokens <= STEP_TOKENS; tokens++)
        for (bool apart : {false, true}) {
            plan.apart = apart;
            if (cudaError_t error = capture_step(gpu, tokens, plan)) return error;
        }
    return cudaSuccess;
}

cudaError_t run(Gpu &gpu, cudaGraphExec_t graph) {
    cudaError_t error = cudaGraphLaunch(graph, gpu.stream);
    return error ? error : cudaStreamSynchronize(gpu.stream);
}

/* 0 if no logit is a number. */
qw_token best_of(const TopkPart *parts) {
    qw_scored best = {0, -INFINITY};
    for (const TopkPart *p = parts; p < parts + TOPK_PARTS; p++)
        if (p->values[0] > best.value) best = {p->ids[0], p->values[0]};
    return best.token;
}

} // namespace

void settle(Gpu &gpu) {
    if (!gpu.unsettled) return;
    launch_settling(
        {&gpu.device, gpu.stream, Path::BATCH, false}, gpu.buffers.state, gpu.buffers.pending,
        int(qw_shape_delta_layers(gpu.base.shape) * gpu.base.shape->value_heads), gpu.unsettled);
    must(cudaGetLastError());
    gpu.unsettled = 0;
}

qw_status forward(qw_backend *backend, const qw_token *tokens, size_t count, qw_logits want,
                  float *logits, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    assert(backend->length + count <= backend->capacity);
    settle(gpu);
    for (size_t done = 0, batch = 0; done < count; done += batch) {
        batch = qw_min(backend->best_batch, count - done);
        bool score_last = want == QW_LOGITS_LAST && done + batch == count;
        Cursor cursor = cursor_of(gpu);
        CUDA_TRY(gpu.transfer.upload(gpu.buffers.cursor, &cursor, sizeof cursor));
        CUDA_TRY(gpu.transfer.upload(gpu.buffers.tokens, tokens + done, batch * sizeof *tokens));
        enqueue_batch(gpu, batch, plan_for(gpu, Path::BATCH, cursor, batch),
                      score_last || want == QW_LOGITS_ALL || backend->mtp);
        advance(gpu, batch);
        if (score_last) QW_TRY(score(gpu, batch - 1, batch, logits, err));
        if (want == QW_LOGITS_ALL)
            QW_TRY(score(gpu, 0, batch, logits + done * backend->shape->vocab, err));
        if (backend->mtp) enqueue_mtp_rows(gpu, batch);
        CUDA_TRY(cudaGetLastError());
    }
    CUDA_TRY(cudaStreamSynchronize(gpu.stream));
    return QW_OK;
}

/* All that it writes lies beyond the sequence: in KV, in the rings, and as pending updates. */
qw_status verify(qw_backend *backend, const qw_token *tokens, size_t count, float *logits,
                 qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    assert(count > 0 && count <= STEP_TOKENS && backend->length + count <= backend->capacity);
    gpu.mailbox->cursor = cursor_of(gpu);
    memcpy(gpu.mailbox->tokens, tokens, count * sizeof *tokens);
    AttentionPlan plan = plan_for(gpu, Path::STEP, gpu.mailbox->cursor, count);
    CUDA_TRY(count == 1 ? capture_step(gpu, 1, plan) : capture_drafts(gpu, plan));
    CUDA_TRY(run(gpu, graph_of(gpu, count, plan)));
    gpu.unsettled = 0;
    if (logits) CUDA_TRY(fetch_rows(gpu, 0, count, logits));
    return QW_OK;
}

qw_status commit(qw_backend *backend, size_t count, qw_error *) {
    Gpu &gpu = gpu_of(backend);
    assert(count <= STEP_TOKENS && !gpu.unsettled);
    advance(gpu, count);
    gpu.unsettled = int(count);
    return QW_OK;
}

/* Whatever beats every part's last value is certainly among the best. */
void topk(qw_backend *backend, size_t index, qw_topk *out) {
    static_assert(TOPK_PARTS * (TOPK_DEPTH - 1) <= QW_MAX_TOPK);
    Gpu &gpu = gpu_of(backend);
    gpu.listed_row = index;
    float top = -INFINITY;
    float floor = -INFINITY;
    for (const TopkPart &p : gpu.mailbox->parts[index]) {
        top = fmaxf(top, p.values[0]);
        floor = fmaxf(floor, p.values[TOPK_DEPTH - 1]);
    }
    float total = 0;
    out->count = 0;
    for (const TopkPart &p : gpu.mailbox->parts[index]) {
        total += p.total * expf(p.values[0] - top);
        for (int i = 0; i < TOPK_DEPTH - 1 && p.values[i] > floor; i++)
            out->best[out->count++] = {p.ids[i], p.values[i]};
    }
    out->normalizer = top + logf(total);
}

qw_status step(qw_backend *backend, qw_token token, qw_topk *out, qw_error *err) {
    QW_TRY(verify(backend, &token, 1, nullptr, err));
    topk(backend, 0, out);
    return commit(backend, 1, err);
}

void step_logits(qw_backend *backend, float *logits) {
    Gpu &gpu = gpu_of(backend);
    must(fetch_rows(gpu, gpu.listed_row, 1, logits));
}

qw_status guess(qw_backend *backend, qw_token token, size_t first_row, size_t count, qw_token *out,
                float *logits, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    assert(backend->length + count <= backend->capacity && first_row <= backend->length);
    for (size_t i = 0; i < count; i++) {
        size_t position = backend->length + i;
        gpu.mailbox->cursor = {.position = int(position),
                               .slot = gpu.slot,
                               .recent = int(position + 1 - first_row),
                               .guessed = int(i)};
        gpu.mailbox->tokens[0] = token;
        AttentionPlan plan = plan_for(gpu, Path::STEP, gpu.mailbox->cursor, 1);
        CUDA_TRY(capture(gpu, gpu.graphs.guess, [&] { enqueue_guess(gpu, plan); }));
        CUDA_TRY(run(gpu, gpu.graphs.guess));
        token = out[i] = best_of(gpu.mailbox->parts[0]);
        if (logits) CUDA_TRY(fetch_rows(gpu, 0, 1, logits + i * backend->shape->vocab));
    }
    return QW_OK;
}

} // namespace qw
