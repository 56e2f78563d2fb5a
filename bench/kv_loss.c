/* What --cache-bits costs: the KL divergence of the next tokens after a rounded restore from those
 * after an exact one. The last row is for --kv-bits 8, which rounds all of the window.
 * Usage: bench_kv_loss MODEL TEXT_FILE */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/one_seq.h"
#include "base/file.h"
#include "engine/kv_codec.h"
#include "runtime/runtime.h"

enum { RESTORED = 2048, SCORED = 256, WINDOW = RESTORED + SCORED, WIDTHS = 3 };
enum { LIVE = WIDTHS, ROWS }; /* Of the results. */

typedef struct {
    double divergence, same_best, count;
} totals;

static double log_sum_exp(const float *logits, size_t size, size_t *best) {
    *best = 0;
    for (size_t i = 0; i < size; i++) *best = logits[i] > logits[*best] ? i : *best;
    double sum = 0;
    for (size_t i = 0; i < size; i++) sum += exp((double)(logits[i] - logits[*best]));
    return (double)logits[*best] + log(sum);
}

static void compare(const float *exact, const float *rounded, size_t vocab, totals *t) {
    for (size_t row = 0; row < SCORED; row++, exact += vocab, rounded += vocab) {
        size_t best[2];
        double p_norm = log_sum_exp(exact, vocab, &best[0]);
        double q_norm = log_sum_exp(rounded, vocab, &best[1]);
        for (size_t i = 0; i < vocab; i++) {
            double log_p = (double)exact[i] - p_norm;
            t->divergence += exp(log_p) * (log_p - ((double)rounded[i] - q_norm));
        }
        t->same_best += best[0] == best[1];
        t->count++;
    }
}

/* Loads the first RESTORED rows, after a round trip through the codec. */
static qw_status load_rounded(qw_backend *b, qw_seq *seq, qw_kv_codec codec, const qw_half *rows,
                              qw_error *err) {
    qw_half *block = qw_alloc(QW_KV_BLOCK_ROWS * codec.channels, sizeof *block);
    size_t size = qw_kv_encoded_bytes(codec, QW_KV_BLOCK_ROWS);
    uint8_t *encoded = qw_alloc(size, 1);
    qw_status st = QW_OK;
    for (size_t first = 0; first < RESTORED && st == QW_OK; first += QW_KV_BLOCK_ROWS) {
        const qw_half *exact = rows + first * codec.channels;
        if (codec.bits < 16) qw_kv_encode_block(codec, exact, QW_KV_BLOCK_ROWS, encoded);
        if (codec.bits < 16) qw_kv_decode_block(codec, encoded, size, block);
        st = b->ops->load(b, seq, QW_PLANE_KV, first, QW_KV_BLOCK_ROWS,
                          codec.bits < 16 ? block : exact, err);
    }
    free(encoded);
    free(block);
    return st;
}

static qw_status score_afresh(qw_backend *b, const qw_token *tokens, float *logits, qw_error *err) {
    qw_seq *seq = NULL;
    QW_TRY(b->ops->open_seq(b, &seq, err));
    qw_status st = qw_backend_prefill(b, seq, tokens, RESTORED, QW_LOGITS_NONE, NULL, err);
    if (st == QW_OK)
        st = qw_backend_prefill(b, seq, tokens + RESTORED, SCORED, QW_LOGITS_ALL, logits, err);
    b->ops->close_seq(b, seq);
    return st;
}

static qw_status measure_window(qw_backend *b, qw_backend *live, qw_seq *seq, qw_seq *snapshot,
                                const qw_token *tokens, totals sums[ROWS], qw_error *err) {
    size_t vocab = b->shape->vocab;
    size_t channels = b->planes[QW_PLANE_KV].unit_bytes / sizeof(qw_half);
    const qw_token *scored = tokens + RESTORED;
    b->ops->set_length(b, seq, 0);
    QW_TRY(qw_backend_prefill(b, seq, tokens, RESTORED, QW_LOGITS_NONE, NULL, err));
    QW_TRY(b->ops->copy_state(b, snapshot, seq, err));
    qw_half *rows = qw_alloc(RESTORED * channels, sizeof *rows);
    float *exact = qw_alloc(vocab * 2 * SCORED, sizeof *exact);
    float *rounded = exact + SCORED * vocab;
    qw_status st = b->ops->save(b, seq, QW_PLANE_KV, 0, RESTORED, rows, err);
    if (st == QW_OK) st = qw_backend_prefill(b, seq, scored, SCORED, QW_LOGITS_ALL, exact, err);
    for (unsigned i = 0; i < WIDTHS && st == QW_OK; i++) {
        b->ops->set_length(b, seq, RESTORED);
        st = load_rounded(b, seq, (qw_kv_codec){16U >> i, channels}, rows, err);
        if (st == QW_OK) st = b->ops->copy_state(b, seq, snapshot, err);
        if (st == QW_OK)
            st = qw_backend_prefill(b, seq, scored, SCORED, QW_LOGITS_ALL, rounded, err);
        if (st == QW_OK) compare(exact, rounded, vocab, &sums[i]);
    }
    if (st == QW_OK) st = score_afresh(live, tokens, rounded, err);
    if (st == QW_OK) compare(exact, rounded, vocab, &sums[LIVE]);
    free(exact);
    free(rows);
    return st;
}

static qw_status measure(qw_backend *b, qw_backend *live, const qw_tokens *tokens,
                         totals sums[ROWS], qw_error *err) {
    qw_seq *seq = NULL;
    qw_seq *snapshot = NULL;
    QW_TRY(b->ops->open_seq(b, &seq, err));
    qw_status st = b->ops->open_seq(b, &snapshot, err);
    for (size_t at = 0; at + WINDOW <= tokens->count && st == QW_OK; at += WINDOW)
        st = measure_window(b, live, seq, snapshot, tokens->items + at, sums, err);
    if (snapshot) b->ops->close_seq(b, snapshot);
    b->ops->close_seq(b, seq);
    return st;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: bench_kv_loss MODEL TEXT_FILE\n", stderr);
        return 2;
    }
    qw_runtime_config config = qw_runtime_config_default();
    config.quantize = QW_QUANTIZE_NONE;
    config.cache_disabled = true;
    qw_runtime_config live_config = config;
    live_config.kv_bits = QW_KV_8_BITS;
    qw_runtime runtime;
    qw_runtime live = {0};
    qw_buf text = {0};
    qw_tokens tokens = {0};
    totals sums[ROWS] = {{0}};
    qw_error err;
    qw_status st =
        qw_runtime_open(&runtime, argv[1], &config, (qw_observer){0}, (qw_progress){0}, &err);
    qw_runtime_stop(&runtime); /* From here on only this thread uses the back end. */
    if (st == QW_OK)
        st =
            qw_runtime_open(&live, argv[1], &live_config, (qw_observer){0}, (qw_progress){0}, &err);
    qw_runtime_stop(&live);
    if (st == QW_OK) st = qw_file_read(argv[2], QW_MIB, &text, &err);
    if (st == QW_OK)
        st = qw_tokenizer_encode(runtime.files.tokenizer, qw_buf_str(&text),
                                 (qw_encoding){.max_tokens = SIZE_MAX}, &tokens, &err);
    if (st == QW_OK && tokens.count < WINDOW)
        st = QW_FAIL(&err, QW_INVALID, "the text needs %d tokens", WINDOW);
    if (st == QW_OK) st = measure(runtime.setup.backend, live.setup.backend, &tokens, sums, &err);
    for (unsigned i = 0; i < ROWS && st == QW_OK; i++)
        printf("%s %2u: mean KL %.6f nats, the same likeliest token in %.1f%% of %.0f "
               "positions\n",
               i == LIVE ? "--kv-bits   " : "--cache-bits", i == LIVE ? 8 : 16U >> i,
               sums[i].divergence / sums[i].count, 100 * sums[i].same_best / sums[i].count,
               sums[i].count);
    if (st != QW_OK) fprintf(stderr, "bench_kv_loss: %s\n", err.message);
    free(tokens.items);
    qw_buf_free(&text);
    qw_runtime_close(&live);
    qw_runtime_close(&runtime);
    return st == QW_OK ? 0 : 1;
}
