/* The MLX back end's operations that compute. A call's decode spans share one pass. Each prefill
 * span has passes of its own, so its rounding does not depend on the other spans. */
#include <mlx/transforms.h>

#include <algorithm>

#include "backend/mlx/runner.h"
#include "backend/mlx/topk.h"

namespace qw::mlx {
namespace {

using Spans = std::vector<qw_span>;

/* A pass that fails leaves arrays that can never be evaluated, so its sequences are emptied. */
template <class Fn>
qw_status run_or_empty(Runner &r, const std::vector<qw_seq *> &seqs, qw_error *err, Fn fn) {
    assert(r.tensors.complete());
    qw_status st = call_mlx(r, err, fn);
    if (st == QW_OK) return st;
    r.lookahead.reset();
    r.queue = {};
    for (qw_seq *seq : seqs) {
        r.drafts.erase(seq);
        std::shared_ptr<qw_token_log> log = handle_of(seq).sequence.log;
        handle_of(seq) = {{0, 0}, r.blank};
        handle_of(seq).sequence.log = std::move(log);
    }
    return st;
}

Arrays with_sequences(Arrays outputs, const Batch &batch) {
    for (const Segment &segment : batch)
        for (array &x : segment.sequence->arrays()) outputs.push_back(std::move(x));
    return outputs;
}

/* MLX updates KV in place only when no command buffer refers to it any more, and releases one
 * shortly after its results are ready. Decoding does not wait for that: many layers lie between two
 * uses of one layer's KV. */
void wait_and_release(Runner &r, Arrays outputs) {
    mx::eval(std::move(outputs));
    mx::synchronize(r.stream);
}

/* [token][head * width], for tokens that are logged. */
array fetch_ngrams(Runner &r, const qw_token_log &log, size_t row, size_t count) {
    const qw_table *table = r.tensors.plan.table;
    size_t width = QW_NGRAM_HEADS * table->width;
    std::vector<qw_ngram_rows> rows;
    for (size_t t = 0; t < count; t++)
        rows.push_back(qw_token_log_ngrams(&log, &r.tensors.plan, row + t));
    array values = allocate({int(count), int(width)}, mx::float32);
    qw_table_prefetch(table, r.pool, rows.data(), count);
    Failure failure;
    failure.status = qw_table_gather(table, r.pool, rows.data(), count, values.data<float>(), width,
                                     &failure.error);
    if (failure.status != QW_OK) throw failure;
    return mx::astype(values, r.tensors.type());
}

/* Also logs the span's tokens. */
Segment segment_of(Runner &r, const qw_span &span) {
    size_t row = span.seq->length;
    assert(row + span.count <= span.seq->capacity);
    Sequence &sequence = handle_of(span.seq).sequence;
    Segment segment = {&sequence, int(span.count), int(row), int(span.position), span.window};
    qw_token_log_write(sequence.log.get(), r.shape, row, span.tokens, span.count, span.position,
                       span.image);
    if (span.image.embeddings)
        segment.rotation = r.graph->image_rotation(span.image, span.count, span.position);
    if (r.tensors.plan.table) segment.ngrams = fetch_ngrams(r, *sequence.log, row, span.count);
    return segment;
}

void copy_logits(Runner &r, const array &hidden, float *out) {
    for (size_t first = 0, end = size_t(hidden.shape(0)); first < end; first += LOGIT_ROWS) {
        int stop = int(qw_min(first + LOGIT_ROWS, end));
        array rows = r.graph->logits(cut(hidden, 0, int(first), stop));
        rows.eval();
        memcpy(out, rows.data<float>(), rows.nbytes());
        out += rows.size();
    }
}

array embeddings_of(const Runner &r, qw_image_span image, int count) {
    return mx::astype(array(image.embeddings, {count, int(r.shape->hidden)}), r.tensors.type());
}

void prefill(Runner &r, const qw_span &span) {
    assert(!span.snapshot);
    qw_logits want = span.logits ? span.want : QW_LOGITS_NONE;
    qw_span part = span;
    for (size_t done = 0; done < span.count; done += part.count) {
        part.count = qw_min(r.best_prefill, span.count - done);
        part.image = qw_image_span_from(span.image, done, r.shape->hidden);
        if (!part.image.embeddings) {
            part.tokens = span.tokens + done;
            part.position = span.position + done;
        }
        Batch batch = {segment_of(r, part)};
        int count = int(part.count);
        array inputs = part.image.embeddings ? embeddings_of(r, part.image, count)
                                             : r.graph->embed(array(part.tokens, {count}));
        array hidden = r.graph->run_pass(batch, inputs, want == QW_LOGITS_ALL ? count : 1);
        if (want == QW_LOGITS_ALL) copy_logits(r, hidden, span.logits + done * r.shape->vocab);
        if (want == QW_LOGITS_LAST && done + part.count == span.count)
            copy_logits(r, hidden, span.logits);
        wait_and_release(r, with_sequences({}, batch));
        span.seq->length += part.count;
    }
}

/* `logits` and `best` are evaluated, and have a row for every token of the spans. */
void deliver_logits(Runner &r, const Spans &spans, const array &logits, const Candidates &best) {
    size_t vocab = r.shape->vocab;
    size_t end = 0;
    r.decode_logits = logits;
    for (const qw_span &span : spans) {
        end += span.count;
        size_t rows = span.want == QW_LOGITS_ALL ? span.count : span.want == QW_LOGITS_LAST;
        size_t first = r.logit_rows[span.seq] = end - rows;
        if (span.logits)
            memcpy(span.logits, logits.data<float>() + first * vocab, rows * vocab * sizeof(float));
        for (size_t i = 0; i < rows && span.topk; i++)
            best.list(first + i, span.topk_ids ? span.topk_ids : vocab, &span.topk[i]);
    }
}

Lookahead look_ahead(Runner &r, qw_seq *seq, const array &token) {
    Sequence ahead;
    ahead.copy_state(handle_of(seq).sequence);
    array residual = r.graph->begin_pass({{&ahead, 1, 0, 0, {}}}, r.graph->embed(token));
    return {seq, token, residual, std::move(ahead.states)};
}

/* One token of one sequence, which is the usual case. */
void decode_alone(Runner &r, const qw_span &span, std::optional<Lookahead> ahead) {
    Batch batch = {segment_of(r, span)};
    array input = r.graph->embed(array(span.tokens, {1}));
    bool is_begun = ahead && ahead->seq == span.seq &&
                    *ahead->token.data<uint32_t>() == uint32_t(span.tokens[0]);
    if (is_begun) batch[0].sequence->states = std::move(ahead->states);
    r.stats.lookaheads += is_begun;
    array residual = is_begun ? ahead->residual : r.graph->begin_pass(batch, input);
    ahead.reset();
    array logits = r.graph->logits(r.graph->end_pass(batch, input, residual, 1));
    Candidates best(logits);
    array likeliest = mx::argmax(logits, 1);
    Arrays outputs = with_sequences(best.arrays(), batch);
    outputs.push_back(likeliest);
    r.queue.submit(outputs);
    if (r.graph->has_leading_layers()) r.lookahead = look_ahead(r, span.seq, likeliest);
    r.queue.wait(std::move(outputs));
    span.seq->length++;
    deliver_logits(r, {span}, logits, best);
}

/* A draft's KV stays beyond its sequence's length, where nothing else reads it. */
void decode_together(Runner &r, const Spans &spans) {
    Batch batch;
    std::vector<qw_token> tokens;
    std::vector<Sequence> before(spans.size()); /* Only the drafts' states. */
    for (size_t i = 0; i < spans.size(); i++) {
        const qw_span &span = spans[i];
        batch.push_back(segment_of(r, span));
        if (span.count > 1) {
            Draft &draft = r.drafts[span.seq] = {span.count, {}, {}, {}, tokens.size()};
            batch[i].record = &draft.record;
            before[i].copy_state(*batch[i].sequence);
        }
        tokens.insert(tokens.end(), span.tokens, span.tokens + span.count);
    }
    assert(tokens.size() <= r.max_decode_tokens);
    int count = int(tokens.size());
    array residual = r.graph->run_pass(batch, r.graph->embed(array(tokens.data(), {count})), count);
    array logits = r.graph->logits(residual);
    Candidates best(logits);
    Arrays outputs = with_sequences(best.arrays(), batch);
    r.queue.submit(outputs);
    r.queue.wait(std::move(outputs));
    for (size_t i = 0; i < spans.size(); i++) {
        if (spans[i].count == 1) {
            spans[i].seq->length++;
            continue;
        }
        Draft &draft = r.drafts.at(spans[i].seq);
        draft.after = batch[i].sequence->states;
        draft.residual = residual;
        batch[i].sequence->copy_state(before[i]);
    }
    deliver_logits(r, spans, logits, best);
}

void drop_last_run(Runner &r) {
    r.drafts.clear();
    r.logit_rows.clear();
    r.decode_logits.reset();
    r.lookahead.reset();
}

} // namespace

qw_status run_spans(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err) {
    Runner &r = runner_of(backend);
    std::optional<Lookahead> ahead = std::move(r.lookahead);
    drop_last_run(r);
    std::vector<qw_seq *> seqs;
    Spans decoding;
    for (const qw_span *span = spans; span < spans + count; span++) {
        seqs.push_back(span->seq);
        if (span->phase == QW_DECODE) decoding.push_back(*span);
    }
    return run_or_empty(r, seqs, err, [&] {
        for (const qw_span *span = spans; span < spans + count; span++)
            if (span->phase == QW_PREFILL) prefill(r, *span);
        if (decoding.size() == 1 && decoding[0].count == 1)
            decode_alone(r, decoding[0], std::move(ahead));
        else if (!decoding.empty())
            decode_together(r, decoding);
    });
}

qw_status commit_draft(qw_backend *backend, qw_seq *seq, size_t count, qw_error *err) {
    Runner &r = runner_of(backend);
    auto entry = r.drafts.extract(seq);
    if (count == 0) return QW_OK;
    assert(entry && count <= entry.mapped().count);
    return run_or_empty(r, {seq}, err, [&] {
        const Draft &draft = entry.mapped();
        Sequence &sequence = handle_of(seq).sequence;
        for (size_t i = 0; i < sequence.states.size(); i++)
            sequence.states[i] =
                count == draft.count
                    ? draft.after[i]
                    : Graph::replay(sequence.states[i], draft.record.delta[i], int(count));
        if (draft.record.ngram_window)
            sequence.ngram_history = Graph::ngram_history(*draft.record.ngram_window, int(count));
        if (r.has_mtp)
            sequence.output =
                r.graph->output_at(*draft.residual, int(draft.first_token + count - 1));
        mx::async_eval(sequence.arrays());
        seq->length += count;
    });
}

qw_status fetch_logits(qw_backend *backend, qw_seq *seq, size_t row, float *logits, qw_error *err) {
    Runner &r = runner_of(backend);
    size_t vocab = r.shape->vocab;
    assert(r.logit_rows.contains(seq));
    return call_mlx(r, err, [&] {
        memcpy(logits, r.decode_logits->data<float>() + (r.logit_rows[seq] + row) * vocab,
               vocab * sizeof *logits);
    });
}

qw_status run_guesses(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err) {
    Runner &r = runner_of(backend);
    drop_last_run(r);
    std::vector<qw_guess> asked;
    std::vector<qw_seq *> seqs;
    std::vector<Sequence *> sequences;
    for (const qw_guess *g = guesses; g < guesses + count; g++) {
        assert(g->seq->length + g->count <= g->seq->capacity && g->first_row <= g->seq->length);
        if (g->count == 0) continue;
        asked.push_back(*g);
        seqs.push_back(g->seq);
        sequences.push_back(&handle_of(g->seq).sequence);
        /* The MTP layer needs only their positions. */
        qw_token_log_write(sequences.back()->log.get(), r.shape, g->seq->length,
                           std::vector<qw_token>(g->count).data(), g->count, g->position, {});
    }
    return run_or_empty(r, seqs, err, [&] {
        Arrays logits = r.graph->guess(asked.data(), sequences);
        Arrays best;
        for (const array &rows : logits) best.push_back(mx::argmax(rows, 1));
        Arrays outputs = best;
        for (const Sequence *sequence : sequences)
            for (const Arrays *rows : {&sequence->mtp_kv, &sequence->mtp_index})
                outputs.insert(outputs.end(), rows->begin(), rows->end());
        wait_and_release(r, std::move(outputs));
        for (size_t i = 0; i < asked.size(); i++) {
            memcpy(asked[i].out, best[i].data<qw_token>(), best[i].nbytes());
            if (asked[i].logits)
                memcpy(asked[i].logits, logits[i].data<float>(), logits[i].nbytes());
        }
    });
}

} // namespace qw::mlx
