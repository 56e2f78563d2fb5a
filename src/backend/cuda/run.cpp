/* Turns spans and guesses into passes, and collects their logits. */
#include <math.h>
#include <string.h>

#include <algorithm>

#include "backend/cuda/gpu.h"

namespace qw {
namespace {

/* For a span's tokens from `offset` on. */
Cursor with_span(Cursor cursor, const qw_span &span, size_t offset) {
    cursor.position = int(span.position + (span.image.embeddings ? 0 : offset));
    if (span.topk_ids) cursor.topk_ids = int(qw_min(span.topk_ids, size_t(cursor.topk_ids)));
    if (!span.window.recent) return cursor;
    cursor.opening = int(qw_min(span.window.opening, NO_WINDOW));
    cursor.recent = int(qw_min(span.window.recent, NO_WINDOW));
    return cursor;
}

/* Logs a span's tokens, which start at `first` in their pass, and notes what Qwen4 needs of each.
 */
void feed_tokens(Gpu &gpu, qw_seq *seq, const Cursor &cursor, size_t first, const qw_token *tokens,
                 qw_image_span image = {}) {
    const qw_token_log &log = sequence_of(seq).log;
    if (!log.rows) return;
    qw_token_log_write(&log, gpu.base.shape, size_t(cursor.index), tokens, size_t(cursor.tokens),
                       size_t(cursor.position), image);
    for (size_t t = 0; t < size_t(cursor.tokens); t++) {
        size_t row = size_t(cursor.index) + t;
        gpu.feed.placements[first + t] = {log.rows[row], log.rows[row - row % QW_INDEX_BLOCK]};
        if (gpu.weights->table)
            gpu.feed.ngrams.rows[first + t] = qw_token_log_ngrams(&log, gpu.weights, row);
    }
}

cudaError_t fetch_rows(Gpu &gpu, const float *rows, size_t first, size_t count, float *logits) {
    size_t vocab = gpu.base.shape->vocab;
    for (size_t row = first; row < first + count; row++, logits += vocab) {
        cudaError_t error =
            cudaMemcpyAsync(gpu.host_logits, rows + row * size_t(gpu.columns.logits),
                            vocab * sizeof *logits, cudaMemcpyDeviceToHost, gpu.stream);
        if (error || (error = cudaStreamSynchronize(gpu.stream))) return error;
        memcpy(logits, gpu.host_logits, vocab * sizeof *logits);
    }
    return cudaSuccess;
}

/* --- Decode --- */

void post_span(Gpu &gpu, int index, qw_seq *seq, const Cursor &cursor, const qw_token *tokens) {
    feed_tokens(gpu, seq, cursor, size_t(cursor.first_token), tokens);
    Cursors &cursors = gpu.mailbox->cursors;
    assert(cursor.tokens <= DRAFT_TOKENS && cursor.first_token + cursor.tokens <= DECODE_TOKENS);
    cursors.by_span[index] = cursor;
    std::fill_n(cursors.by_token + cursor.first_token, cursor.tokens, cursor);
    std::copy_n(tokens, cursor.tokens, gpu.mailbox->tokens + cursor.first_token);
}

cudaError_t run_posted(Gpu &gpu, int spans, int tokens, bool guesses) {
    AttentionPlan plan = plan_attention(gpu.device, Phase::DECODE, *gpu.base.shape,
                                        gpu.mailbox->cursors.by_span, spans);
    /* One slot at a time, so that filling the cache puts no long gap in a reply. */
    cudaError_t error = grow_expert_cache(gpu, 1);
    if (gpu.experts.slots) gpu.experts.slots->clock++;
    DecodeShape shape = {tokens, plan, guesses};
    if (!error) error = gpu.offload.worker ? run_with_cpu(gpu, shape) : launch_decode(gpu, shape);
    return error ? error : cudaStreamSynchronize(gpu.stream);
}

/* Whatever beats every part's last value is certainly among the best. */
void merge_topk(const TopkPart (&parts)[TOPK_PARTS], qw_topk &out) {
    static_assert(TOPK_PARTS * (TOPK_DEPTH - 1) <= QW_MAX_TOPK);
    float top = -INFINITY;
    float floor = -INFINITY;
    for (const TopkPart &p : parts) {
        top = std::max(top, p.top);
        floor = std::max(floor, p.values[TOPK_DEPTH - 1]);
    }
    float total = 0;
    out.count = 0;
    for (const TopkPart &p : parts) {
        total += p.total * expf(p.top - top);
        for (int i = 0; i < TOPK_DEPTH - 1 && p.values[i] > floor; i++)
            out.best[out.count++] = {p.ids[i], p.values[i]};
    }
    out.normalizer = top + logf(total);
}

qw_status collect(Gpu &gpu, const qw_span &span, qw_error *err) {
    size_t rows = span.want == QW_LOGITS_ALL ? span.count : span.want == QW_LOGITS_LAST;
    auto first = size_t(sequence_of(span.seq).logits_row);
    for (size_t i = 0; span.topk && i < rows; i++)
        merge_topk(gpu.mailbox->parts[first + i], span.topk[i]);
    if (span.logits) CUDA_TRY(fetch_rows(gpu, gpu.buffers.decode_logits, first, rows, span.logits));
    return span.count == 1 ? commit(&gpu.base, span.seq, 1, err) : QW_OK;
}

qw_status run_decode(Gpu &gpu, const qw_span *spans, size_t count, qw_error *err) {
    int posted = 0;
    int tokens = 0;
    for (const qw_span *span = spans; span < spans + count; span++) {
        if (span->phase != QW_DECODE) continue;
        Cursor cursor = begin_decode(gpu, *span, tokens);
        post_span(gpu, posted++, span->seq, with_span(cursor, *span, 0), span->tokens);
        tokens += cursor.tokens;
    }
    if (!posted) return QW_OK;
    QW_TRY(gpu.feed.ngrams.read(Phase::DECODE, size_t(tokens), err));
    CUDA_TRY(run_posted(gpu, posted, tokens, false));
    for (const qw_span *span = spans; span < spans + count; span++)
        if (span->phase == QW_DECODE) QW_TRY(collect(gpu, *span, err));
    return QW_OK;
}

/* 0 if no logit is a number. */
qw_token best_of(const TopkPart (&parts)[TOPK_PARTS]) {
    qw_scored best = {0, -INFINITY};
    for (const TopkPart &p : parts)
        if (p.values[0] > best.value) best = {p.ids[0], p.values[0]};
    return best.token;
}

/* The guess after `done` earlier ones. */
void post_guess(Gpu &gpu, int index, const qw_guess &g, size_t done) {
    assert(g.seq->length + g.count <= g.seq->capacity && g.first_row <= g.seq->length);
    Cursor cursor = next_cursor(gpu, sequence_of(g.seq), index, 1);
    cursor.index += int(done);
    cursor.position = int(g.position + done);
    cursor.recent = cursor.index + 1 - int(g.first_row);
    cursor.guessed = int(done);
    post_span(gpu, index, g.seq, cursor, done ? &g.out[done - 1] : &g.token);
}

/* --- Prefill --- */

/* The part of a span that is in a pass. */
struct Piece {
    const qw_span *span;
    size_t offset;
};

qw_status score(Gpu &gpu, size_t first, size_t end, float *logits, qw_error *err) {
    for (; first < end; first += LOGIT_ROWS, logits += LOGIT_ROWS * gpu.base.shape->vocab) {
        size_t count = qw_min(LOGIT_ROWS, end - first);
        enqueue_head(gpu, first, count);
        CUDA_TRY(fetch_rows(gpu, gpu.buffers.prefill_logits, 0, count, logits));
    }
    return QW_OK;
}

/* How many of the piece's tokens, counted from its end, have their logits wanted. */
size_t scored_tokens(const Piece &piece, size_t tokens) {
    const qw_span &span = *piece.span;
    if (!span.logits || span.want == QW_LOGITS_NONE) return 0;
    return span.want == QW_LOGITS_ALL ? tokens : piece.offset + tokens == span.count;
}

/* Reads the table's rows for the next pass, while the GPU runs this one. */
void read_next_ngrams(Gpu &gpu, const PrefillPass &pass, const Piece *pieces) {
    const qw_table *table = gpu.weights->table;
    size_t count = 0;
    for (size_t i = 0; table && i < pass.count; i++) {
        const qw_span &span = *pieces[i].span;
        if (span.image.embeddings) continue;
        size_t done = pieces[i].offset + size_t(pass.spans[i].tokens);
        auto row = size_t(pass.spans[i].index + pass.spans[i].tokens);
        size_t ahead = qw_min(span.count + span.upcoming - done, size_t(pass.tokens) - count);
        for (size_t t = 0; t < ahead; t++)
            gpu.feed.ngrams.rows[count++] = qw_token_log_ngrams_ahead(
                &sequence_of(span.seq).log, gpu.weights, row, span.tokens + done, t);
    }
    gpu.feed.ngrams.read_ahead(count);
}

qw_status run_pass(Gpu &gpu, const PrefillPass &pass, const Piece *pieces, qw_error *err) {
    const Buffers &b = gpu.buffers;
    bool needs_every_output = gpu.base.has_mtp;
    bool scores_end[PREFILL_SPANS];
    CUDA_TRY(grow_expert_cache(gpu, SIZE_MAX));
    QW_TRY(gpu.feed.ngrams.read(Phase::PREFILL, size_t(pass.tokens), err));
    for (size_t i = 0, at = 0; i < pass.count; at += size_t(pass.spans[i++].tokens)) {
        auto tokens = size_t(pass.spans[i].tokens);
        if (pass.images[i].embeddings)
            CUDA_TRY(cudaMemsetAsync(b.tokens + at, 0, tokens * sizeof(qw_token), gpu.stream));
        else
            CUDA_TRY(cudaMemcpyAsync(b.tokens + at, pieces[i].span->tokens + pieces[i].offset,
                                     tokens * sizeof(qw_token), cudaMemcpyHostToDevice,
                                     gpu.stream));
        size_t scored = scored_tokens(pieces[i], tokens);
        scores_end[i] = scored > 0;
        needs_every_output |= scored > 1;
    }
    PrefillViews views = upload_views(gpu, pass, needs_every_output ? nullptr : scores_end);
    enqueue_prefill(gpu, views);
    read_next_ngrams(gpu, pass, pieces);
    for (size_t i = 0, end = 0; i < pass.count; i++) {
        const qw_span &span = *pieces[i].span;
        size_t scored = scored_tokens(pieces[i], size_t(pass.spans[i].tokens));
        size_t earlier = span.want == QW_LOGITS_ALL ? pieces[i].offset : 0;
        end += needs_every_output ? size_t(pass.spans[i].tokens) : scored;
        if (scored)
            QW_TRY(
                score(gpu, end - scored, end, span.logits + earlier * gpu.base.shape->vocab, err));
    }
    if (gpu.base.has_mtp) enqueue_mtp_rows(gpu, views);
    CUDA_TRY(cudaGetLastError());
    CUDA_TRY(cudaStreamSynchronize(gpu.stream));
    return QW_OK;
}

/* Spans share passes, and one that does not fit goes on in the next. */
qw_status run_prefill(Gpu &gpu, const qw_span *spans, size_t count, qw_error *err) {
    PrefillPass pass = {};
    Piece pieces[PREFILL_SPANS];
    for (const qw_span *span = spans; span < spans + count; span++)
        for (size_t done = 0; span->phase == QW_PREFILL && done < span->count;) {
            size_t room = gpu.base.best_prefill - size_t(pass.tokens);
            size_t tokens = qw_min(room, span->count - done);
            pieces[pass.count] = {span, done};
            pass.images[pass.count] = qw_image_span_from(span->image, done, gpu.base.shape->hidden);
            pass.spans[pass.count++] =
                with_span(begin_prefill(gpu, sequence_of(span->seq), int(tokens)), *span, done);
            feed_tokens(gpu, span->seq, pass.spans[pass.count - 1], size_t(pass.tokens),
                        span->image.embeddings ? nullptr : span->tokens + done,
                        pass.images[pass.count - 1]);
            pass.tokens += int(tokens);
            done += tokens;
            if (span->snapshot && done == span->count)
                pass.snapshots[pass.count - 1] =
                    begin_snapshot(sequence_of(span->snapshot), sequence_of(span->seq));
            if (tokens < room && pass.count < PREFILL_SPANS) continue;
            QW_TRY(run_pass(gpu, pass, pieces, err));
            pass = {};
        }
    return pass.count ? run_pass(gpu, pass, pieces, err) : QW_OK;
}

} // namespace

qw_status run(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err) {
    QW_TRY(run_decode(gpu_of(backend), spans, count, err));
    return run_prefill(gpu_of(backend), spans, count, err);
}

qw_status fetch_logits(qw_backend *backend, qw_seq *seq, size_t row, float *logits, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    auto first = size_t(sequence_of(seq).logits_row);
    CUDA_TRY(fetch_rows(gpu, gpu.buffers.decode_logits, first + row, 1, logits));
    return QW_OK;
}

/* A guess finds the output of the one before in its row of the residual. The longest go first, so
 * that every sequence keeps its row until it is done. */
qw_status guess(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err) {
    Gpu &gpu = gpu_of(backend);
    assert(count <= DECODE_TOKENS);
    qw_guess sorted[DECODE_TOKENS];
    std::partial_sort_copy(guesses, guesses + count, sorted, sorted + count,
                           [](const qw_guess &a, const qw_guess &b) { return a.count > b.count; });
    for (size_t done = 0;; done++) {
        while (count > 0 && sorted[count - 1].count <= done) count--;
        if (count == 0) return QW_OK;
        for (size_t i = 0; i < count; i++) post_guess(gpu, int(i), sorted[i], done);
        CUDA_TRY(run_posted(gpu, int(count), int(count), true));
        for (size_t i = 0; i < count; i++) {
            sorted[i].out[done] = best_of(gpu.mailbox->parts[i]);
            if (sorted[i].logits)
                CUDA_TRY(fetch_rows(gpu, gpu.buffers.decode_logits, i, 1,
                                    sorted[i].logits + done * backend->shape->vocab));
        }
    }
}

} // namespace qw
