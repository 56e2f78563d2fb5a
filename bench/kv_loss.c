/* What --cache-bits costs: the KL divergence of the next tokens after a rounded restore from those
 * after an exact one. Usage: bench_kv_loss MODEL TEXT_FILE */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "engine/kv_codec.h"
#include "runtime/runtime.h"

enum { RESTORED = 2048, SCORED = 256, WINDOW = RESTORED + SCORED, WIDTHS = 3 };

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

/* Puts the sequence back to `rows` and `state`, with the rows taken through the codec. */
static void restore(qw_backend *b, qw_kv_codec codec, const qw_half *rows, const char *state) {
    qw_half *block = qw_alloc(QW_KV_BLOCK_ROWS * codec.channels, sizeof *block);
    size_t size = qw_kv_encoded_bytes(codec, QW_KV_BLOCK_ROWS);
    uint8_t *encoded = qw_alloc(size, 1);
    b->ops->cut(b, 0);
    for (const qw_half *at = rows; b->length < RESTORED; at += QW_KV_BLOCK_ROWS * codec.channels) {
        if (codec.bits < 16) qw_kv_encode_block(codec, at, QW_KV_BLOCK_ROWS, encoded);
        if (codec.bits < 16) qw_kv_decode_block(codec, encoded, size, block);
        b->ops->import_kv(b, QW_KV_BLOCK_ROWS, codec.bits < 16 ? block : at);
    }
    for (size_t i = 0; i < qw_shape_delta_layers(b->shape); i++)
        b->ops->import_state(b, i, state + i * qw_shape_layer_state_bytes(b->shape));
    free(encoded);
    free(block);
}

static qw_status measure_window(qw_backend *b, const qw_token *tokens, totals sums[WIDTHS],
                                qw_error *err) {
    size_t vocab = b->shape->vocab;
    size_t channels = qw_shape_kv_row_bytes(b->shape) / sizeof(qw_half);
    b->ops->cut(b, 0);
    b->ops->reset_state(b);
    QW_TRY(b->ops->reserve(b, WINDOW, err));
    QW_TRY(b->ops->forward(b, tokens, RESTORED, QW_LOGITS_NONE, NULL, err));
    qw_half *rows = qw_alloc(RESTORED * channels, sizeof *rows);
    char *state = qw_alloc(qw_shape_state_bytes(b->shape), 1);
    float *logits = qw_alloc(vocab * 2 * SCORED, sizeof *logits);
    b->ops->export_kv(b, 0, RESTORED, rows);
    for (size_t i = 0; i < qw_shape_delta_layers(b->shape); i++)
        b->ops->export_state(b, i, state + i * qw_shape_layer_state_bytes(b->shape));
    qw_status st = b->ops->forward(b, tokens + RESTORED, SCORED, QW_LOGITS_ALL, logits, err);
    for (unsigned i = 0; i < WIDTHS && st == QW_OK; i++) {
        restore(b, (qw_kv_codec){16U >> i, channels}, rows, state);
        st = b->ops->forward(b, tokens + RESTORED, SCORED, QW_LOGITS_ALL, logits + SCORED * vocab,
                             err);
        compare(logits, logits + SCORED * vocab, vocab, &sums[i]);
    }
    free(logits);
    free(state);
    free(rows);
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
    qw_runtime runtime;
    qw_buf text = {0};
    qw_tokens tokens = {0};
    totals sums[WIDTHS] = {{0}};
    qw_error err;
    qw_status st =
        qw_runtime_open(&runtime, argv[1], &config, (qw_observer){0}, (qw_progress){0}, &err);
    qw_runtime_stop(&runtime); /* The back end is ours from here on. */
    if (st == QW_OK) st = qw_file_read(argv[2], QW_MIB, &text, &err);
    if (st == QW_OK)
        st = qw_tokenizer_encode(runtime.files.tokenizer, qw_buf_str(&text),
                                 (qw_encoding){.max_tokens = SIZE_MAX}, &tokens, &err);
    if (st == QW_OK && tokens.count < WINDOW)
        st = QW_FAIL(&err, QW_INVALID, "the text needs %d tokens", WINDOW);
    for (size_t at = 0; at + WINDOW <= tokens.count && st == QW_OK; at += WINDOW)
        st = measure_window(runtime.setup.backend, tokens.items + at, sums, &err);
    for (unsigned i = 0; i < WIDTHS && st == QW_OK; i++)
        printf("--cache-bits %2u: mean KL %.6f nats, the same likeliest token in %.1f%% of %.0f "
               "positions\n",
               16U >> i, sums[i].divergence / sums[i].count,
               100 * sums[i].same_best / sums[i].count, sums[i].count);
    if (st != QW_OK) fprintf(stderr, "bench_kv_loss: %s\n", err.message);
    free(tokens.items);
    qw_buf_free(&text);
    qw_runtime_close(&runtime);
    return st == QW_OK ? 0 : 1;
}
