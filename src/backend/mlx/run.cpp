/* The MLX back end's operations that compute. A call's decode spans share one pass. Each prefill
 * span has passes of its own, so its rounding does not depend on the other spans. */
#include <mlx/transforms.h>

#include <algorithm>
#include <cmath>

#include "backend/mlx/runner.h"

extern "C" {
#include "base/clock.h"
}

namespace qw::mlx {
namespace {

constexpr size_t TOPK_DEPTH = 256;
static_assert(TOPK_DEPTH <= QW_MAX_TOPK);

using Spans = std::vector<qw_span>;

/* A pass that fails leaves arrays that can never be evaluated, so its sequences are emptied. */
template <class Fn>
qw_status run_or_empty(Runner &r, const std::vector<qw_seq *> &seqs, qw_error *err, Fn fn) {
    assert(r.tensors.complete());
    qw_status st = call_mlx(r, err, fn);
    if (st == QW_OK) return st;
    r.next_decode.reset();
    for (qw_seq *seq : seqs) {
        r.drafts.erase(seq);
        handle_of(seq) = {{0, 0}, r.blank};
    }
    return st;
}

/* Evaluates the outputs and the batch's sequences. It also waits until the device has let go of
 * KV, or the next pass could not update that in place. */
void finish_pass(Runner &r, const Batch &batch, Arrays outputs) {
    for (const Segment &segment : batch)
        for (array &x : segment.sequence->arrays()) outputs.push_back(std::move(x));
    mx::eval(std::move(outputs));
    mx::synchronize(r.stream);
}

Segment segment_of(const qw_span &span) {
    assert(span.seq->length + span.count <= span.seq->capacity);
    return {&handle_of(span.seq).sequence, int(span.count), int(span.seq->length),
            int(span.position), span.window};
}

void copy_logits(Runner &r, const array &hidden, float *out) {
    for (size_t first = 0, end = size_t(hidden.shape(0)); first < end; first += LOGIT_ROWS) {
        int stop = int(qw_min(first + LOGIT_ROWS, end));
        array rows = r.graph->logits(mx::slice(hidden, {int(first), 0}, {stop, hidden.shape(1)}));
        rows.eval();
        memcpy(out, rows.data<float>(), rows.nbytes());
        out += rows.size();
    }
}

void prefill(Runner &r, const qw_span &span) {
    assert(!span.snapshot);
    qw_logits want = span.logits ? span.want : QW_LOGITS_NONE;
    qw_span part = span;
    for (size_t done = 0; done < span.count; done += part.count) {
        part.count = qw_min(r.best_prefill, span.count - done);
        part.position = span.position + done;
        Batch batch = {segment_of(part)};
        int count = int(part.count);
        array hidden = r.graph->feed(batch, array(span.tokens + done, {count}),
                                     want == QW_LOGITS_ALL ? count : 1);
        if (want == QW_LOGITS_ALL) copy_logits(r, hidden, span.logits + done * r.shape->vocab);
        if (want == QW_LOGITS_LAST && done + part.count == span.count)
            copy_logits(r, hidden, span.logits);
        finish_pass(r, batch, {});
        span.seq->length += part.count;
    }
}

/* Lists the logits above the TOPK_DEPTH-th best. Ties with that one are left out, because the
 * list could not be sure to hold all of them. */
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

/* `logits` and `normalizers` are evaluated, and have a row for every token of the spans. */
void deliver_logits(Runner &r, const Spans &spans, const array &logits, const array &normalizers) {
    size_t vocab = r.shape->vocab;
    size_t end = 0;
    r.decode_logits = logits;
    for (const qw_span &span : spans) {
        end += span.count;
        size_t rows = span.want == QW_LOGITS_ALL ? span.count : span.want == QW_LOGITS_LAST;
        size_t first = r.logit_rows[span.seq] = end - rows;
        const float *values = logits.data<float>() + first * vocab;
        if (span.logits) memcpy(span.logits, values, rows * vocab * sizeof *values);
        size_t ids = span.topk_ids ? qw_min(span.topk_ids, vocab) : vocab;
        for (size_t i = 0; i < rows && span.topk; i++) {
            fill_topk(values + i * vocab, ids, &span.topk[i]);
            span.topk[i].normalizer = normalizers.data<float>()[first + i];
        }
    }
}

/* Sets next_decode, and returns how long that took. */
double build_decode_graph(Runner &r, const Spans &spans) {
    double start = qw_now();
    array tokens = allocate({int(spans.size())}, mx::int32);
    std::vector<Sequence> after(spans.size());
    Batch batch;
    for (size_t i = 0; i < spans.size(); i++) {
        batch.push_back(segment_of(spans[i]));
        after[i] = *batch[i].sequence;
        batch[i].sequence = &after[i];
    }
    array logits = r.graph->logits(r.graph->feed(batch, tokens, int(spans.size())));
    r.next_decode = {spans, tokens, std::move(after), logits, mx::logsumexp(logits, -1)};
    double seconds = qw_now() - start;
    r.stats.graph_seconds += seconds;
    return seconds;
}

bool same_place(const qw_span &a, const qw_span &b) {
    return a.seq == b.seq && a.position == b.position && a.window.opening == b.window.opening &&
           a.window.recent == b.window.recent;
}

/* Every span has one token. The next call will probably continue the same sequences, so its graph
 * is built while the device works. */
void decode_single_tokens(Runner &r, const Spans &spans) {
    if (!r.next_decode || !std::ranges::equal(r.next_decode->spans, spans, same_place))
        r.stats.stall_seconds += build_decode_graph(r, spans);
    DecodeGraph now = std::move(*r.next_decode);
    r.next_decode.reset();
    Arrays outputs = {now.normalizers, now.logits};
    bool has_room = true;
    for (size_t i = 0; i < spans.size(); i++) {
        Handle &handle = handle_of(spans[i].seq);
        now.tokens.data<qw_token>()[i] = spans[i].tokens[0];
        handle.sequence = std::move(now.after[i]); /* Now only the graph holds the old KV. */
        for (array &x : handle.sequence.arrays()) outputs.push_back(std::move(x));
        handle.length++;
        has_room = has_room && handle.length < handle.capacity;
        now.spans[i].position++;
    }
    mx::async_eval(outputs);
    if (has_room) build_decode_graph(r, now.spans);
    mx::eval(std::move(outputs));
    deliver_logits(r, spans, now.logits, now.normalizers);
}

/* A draft's KV stays beyond its sequence's length, where nothing else reads it. */
void decode_with_drafts(Runner &r, const Spans &spans) {
    Batch batch;
    std::vector<qw_token> tokens;
    std::vector<Sequence> before(spans.size()); /* Only the drafts' states. */
    for (size_t i = 0; i < spans.size(); i++) {
        const qw_span &span = spans[i];
        batch.push_back(segment_of(span));
        if (span.count > 1) {
            Draft &draft = r.drafts[span.seq] = {span.count, {}, {}, {}, tokens.size()};
            batch[i].record = &draft.inputs;
            before[i].copy_state(*batch[i].sequence);
        }
        tokens.insert(tokens.end(), span.tokens, span.tokens + span.count);
    }
    assert(tokens.size() <= r.max_decode_tokens);
    int count = int(tokens.size());
    array residual = r.graph->feed(batch, array(tokens.data(), {count}), count);
    array logits = r.graph->logits(residual);
    array normalizers = mx::logsumexp(logits, -1);
    finish_pass(r, batch, {logits, normalizers});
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
    deliver_logits(r, spans, logits, normalizers);
}

void drop_last_run(Runner &r) {
    r.drafts.clear();
    r.logit_rows.clear();
    r.decode_logits.reset();
}

} // namespace

qw_status run_spans(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err) {
    Runner &r = runner_of(backend);
    drop_last_run(r);
    std::vector<qw_seq *> seqs;
    Spans decoding;
    bool has_drafts = false;
    for (const qw_span *span = spans; span < spans + count; span++) {
        seqs.push_back(span->seq);
        if (span->phase == QW_DECODE) decoding.push_back(*span);
        if (span->phase == QW_DECODE && span->count > 1) has_drafts = true;
    }
    if (has_drafts || decoding.size() < count) r.next_decode.reset();
    return run_or_empty(r, seqs, err, [&] {
        for (const qw_span *span = spans; span < spans + count; span++)
            if (span->phase == QW_PREFILL) prefill(r, *span);
        if (has_drafts)
            decode_with_drafts(r, decoding);
        else if (!decoding.empty())
            decode_single_tokens(r, decoding);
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
            sequence.states[i] = count == draft.count ? draft.after[i]
                                                      : Graph::replay(sequence.states[i],
                                                                      draft.inputs[i], int(count));
        if (r.has_mtp)
            sequence.output =
                r.graph->output_at(*draft.residual, int(draft.first_token + count - 1));
        mx::eval(sequence.arrays());
        seq->length += count;
    });
}

qw_status fetch_logits(qw_backend *backend, qw_seq *seq, size_t row, float *logits, qw_error *err) {
    Runner &r = runner_of(backend);
    size_t vocab = r.shape->vocab;
    assert(r.logit_rows.contains(seq));
    memcpy(logits, r.decode_logits->data<float>() + (r.logit_rows[seq] + row) * vocab,
           vocab * sizeof *logits);
    return QW_OK;
}

qw_status run_guesses(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err) {
    Runner &r = runner_of(backend);
    drop_last_run(r);
    r.next_decode.reset();
    std::vector<qw_guess> asked;
    std::vector<qw_seq *> seqs;
    std::vector<Sequence *> sequences;
    for (const qw_guess *g = guesses; g < guesses + count; g++) {
        assert(g->seq->length + g->count <= g->seq->capacity && g->first_row <= g->seq->length);
        if (g->count == 0) continue;
        asked.push_back(*g);
        seqs.push_back(g->seq);
        sequences.push_back(&handle_of(g->seq).sequence);
    }
    return run_or_empty(r, seqs, err, [&] {
        Arrays logits = r.graph->guess(asked.data(), sequences);
        Arrays best;
        for (const array &rows : logits) best.push_back(mx::argmax(rows, 1));
        Arrays outputs = best;
        for (const Sequence *sequence : sequences)
            outputs.insert(outputs.end(), sequence->mtp_kv.begin(), sequence->mtp_kv.end());
        finish_pass(r, {}, std::move(outputs));
        for (size_t i = 0; i < asked.size(); i++) {
            memcpy(asked[i].out, best[i].data<qw_token>(), best[i].nbytes());
            if (asked[i].logits)
                memcpy(asked[i].logits, logits[i].data<float>(), logits[i].nbytes());
        }
    });
}

} // namespace qw::mlx
