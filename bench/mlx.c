/* Times the MLX back end at several depths, and checks a restore at each. against_mlx_lm.py runs it
 * beside mlx-lm. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/mlx/stats.h"
#include "backend/one_seq.h"
#include "base/clock.h"
#include "depth.h"
#include "tool.h"

enum { WARM_TOKENS = 8, RESTORED_TOKENS = 4 };

typedef struct {
    size_t depth, prefill, decode;
} counts;

static const char USAGE[] =
    "Usage: bench_mlx MODEL [FLAGS]\n\n"
    "Prints JSON objects: the model's shape, and then the speeds at depth 0 and at --depth.\n";

static const qw_flag FLAGS[] = {
    {"depth", QW_FLAG_COUNT, offsetof(counts, depth), "TOKENS", "of the second run (0)", 0, 1e7},
    {"prefill", QW_FLAG_COUNT, offsetof(counts, prefill), "TOKENS", "in one call (2048)", 1, 1e6},
    {"decode", QW_FLAG_COUNT, offsetof(counts, decode), "TOKENS", "one at a time (64)", 1, 1e6},
    {0},
};

typedef struct {
    qw_backend *backend;
    qw_seq *seq, *restored;
    const counts *n;
    qw_token *prompt; /* Random tokens. */
    float *logits;    /* [2][vocab] */
    size_t peak_bytes;
} bench;

/* Each reading starts MLX's peak anew. */
static qw_mlx_stats read_stats(bench *b) {
    qw_mlx_stats stats = qw_mlx_get_stats(b->backend);
    b->peak_bytes = qw_max(b->peak_bytes, stats.peak_bytes);
    return stats;
}

static qw_status time_prefill(bench *b, size_t depth, double *per_second, qw_error *err) {
    b->backend->ops->set_length(b->backend, b->seq, depth);
    double start = qw_now();
    QW_TRY(qw_backend_prefill(b->backend, b->seq, b->prompt, b->n->prefill, QW_LOGITS_LAST,
                              b->logits, err));
    *per_second = (double)b->n->prefill / (qw_now() - start);
    return QW_OK;
}

static qw_token best_of(const qw_topk *list) {
    qw_scored best = list->best[0];
    for (const qw_scored *s = list->best; s < list->best + list->count; s++)
        if (s->value > best.value || (s->value == best.value && s->token < best.token)) best = *s;
    return best.token;
}

typedef struct {
    double per_second, idle_ms;
} decode_speed;

/* Each token is the likeliest if `greedy`. Otherwise it is random, which wastes every lookahead. */
static qw_status time_decode(bench *b, size_t count, bool greedy, decode_speed *out,
                             qw_error *err) {
    qw_topk list;
    qw_token token = b->prompt[0];
    double start = 0;
    double idle = 0;
    for (size_t i = 0; i <= count; i++) {
        qw_span span = {b->seq, QW_DECODE, &token, 1, b->seq->length};
        span.want = QW_LOGITS_LAST;
        span.topk = &list;
        QW_TRY(b->backend->ops->run(b->backend, &span, 1, err));
        if (!isfinite(list.normalizer) || list.count == 0)
            return QW_FAIL(err, QW_INVALID, "the logits are not finite");
        token = greedy ? best_of(&list) : b->prompt[i % b->n->prefill];
        if (i > 0) continue;
        idle = read_stats(b).idle_seconds;
        start = qw_now();
    }
    out->per_second = (double)count / (qw_now() - start);
    out->idle_ms = (read_stats(b).idle_seconds - idle) / (double)count * 1e3;
    return QW_OK;
}

static qw_status copy_planes(bench *b, qw_error *err) {
    const qw_backend_ops *ops = b->backend->ops;
    QW_TRY(ops->reserve(b->backend, b->restored, b->seq->length + RESTORED_TOKENS, err));
    ops->set_length(b->backend, b->restored, b->seq->length);
    qw_status st = QW_OK;
    for (size_t i = 0; i < b->backend->plane_count && st == QW_OK; i++) {
        const qw_plane *plane = &b->backend->planes[i];
        size_t units = plane->kind == QW_PLANE_ROWS ? b->seq->length : plane->units;
        void *bytes = qw_alloc(units, plane->unit_bytes);
        st = ops->save(b->backend, b->seq, i, 0, units, bytes, err);
        if (st == QW_OK) st = ops->load(b->backend, b->restored, i, 0, units, bytes, err);
        free(bytes);
    }
    return st;
}

/* Whether a copy through the planes continues with the same bits. */
static qw_status check_restore(bench *b, bool *exact, qw_error *err) {
    size_t vocab = b->backend->shape->vocab;
    QW_TRY(copy_planes(b, err));
    *exact = true;
    for (size_t i = 0; i < RESTORED_TOKENS; i++) {
        qw_token token = b->prompt[i % b->n->prefill];
        QW_TRY(qw_backend_decode(b->backend, b->seq, token, b->logits, err));
        QW_TRY(qw_backend_decode(b->backend, b->restored, token, b->logits + vocab, err));
        for (size_t j = 0; j < vocab; j++) *exact = *exact && b->logits[j] == b->logits[vocab + j];
    }
    b->backend->ops->set_length(b->backend, b->restored, 0);
    b->backend->ops->release(b->backend, b->restored, 0);
    return QW_OK;
}

/* The first prefill and the first tokens compile the kernels for this depth. */
static qw_status measure_at(bench *b, size_t depth, qw_error *err) {
    const counts *n = b->n;
    size_t rows = depth + n->prefill + 2 * n->decode + WARM_TOKENS + RESTORED_TOKENS + 3;
    double prefill = 0;
    decode_speed greedy;
    decode_speed missed;
    bool exact = false;
    QW_TRY(qw_fill_to_depth(b->backend, b->seq, depth, err));
    QW_TRY(b->backend->ops->reserve(b->backend, b->seq, rows, err));
    read_stats(b);
    b->peak_bytes = 0;
    for (int round = 0; round < 2; round++) QW_TRY(time_prefill(b, depth, &prefill, err));
    QW_TRY(time_decode(b, WARM_TOKENS, true, &greedy, err));
    QW_TRY(time_decode(b, n->decode, true, &greedy, err));
    size_t peak_bytes = b->peak_bytes;
    QW_TRY(time_decode(b, n->decode, false, &missed, err));
    QW_TRY(check_restore(b, &exact, err));
    printf("{\"depth\": %zu, \"prefill\": %.1f, \"decode\": %.2f, \"idle_ms\": %.3f, "
           "\"missed_decode\": %.2f, \"missed_idle_ms\": %.3f, \"peak_bytes\": %zu, "
           "\"restore_is_exact\": %s}\n",
           depth, prefill, greedy.per_second, greedy.idle_ms, missed.per_second, missed.idle_ms,
           peak_bytes, exact ? "true" : "false");
    fflush(stdout);
    return QW_OK;
}

/* The names are those of Hugging Face's config.json. */
static void print_model(qw_backend *backend) {
    const qw_shape *s = backend->shape;
    qw_mlx_stats stats = qw_mlx_get_stats(backend);
    printf("{\"device\": \"%s\", \"fuses_attention\": %s, \"check_error\": %.4f, \"config\": {"
           "\"num_hidden_layers\": %zu, \"hidden_size\": %zu, \"vocab_size\": %zu, "
           "\"num_attention_heads\": %zu, \"num_key_value_heads\": %zu, \"head_dim\": %zu, "
           "\"linear_num_key_heads\": %zu, \"linear_num_value_heads\": %zu, "
           "\"intermediate_size\": %zu, \"shared_expert_intermediate_size\": %zu, "
           "\"moe_intermediate_size\": %zu, \"num_experts\": %zu, \"num_experts_per_tok\": %zu, "
           "\"tie_word_embeddings\": %s}}\n",
           backend->device_name, stats.fuses_attention ? "true" : "false", stats.check_error,
           s->layers, s->hidden, s->vocab, s->heads, s->kv_heads, s->head_dim, s->key_heads,
           s->value_heads, s->ffn, s->ffn, s->expert_ffn, s->experts, s->active_experts,
           s->tied ? "true" : "false");
    fflush(stdout);
}

static qw_status measure(qw_runtime *runtime, const void *fields, qw_error *err) {
    qw_backend *backend = runtime->setup.backend;
    if (strcmp(backend->name, "mlx") != 0) return QW_FAIL(err, QW_INVALID, "use --backend mlx");
    print_model(backend);
    const counts *n = fields;
    bench b = {backend, .n = n, .prompt = qw_alloc(n->prefill, sizeof *b.prompt),
               .logits = qw_alloc(2 * backend->shape->vocab, sizeof *b.logits)};
    uint64_t seed = 1;
    for (size_t i = 0; i < n->prefill; i++)
        b.prompt[i] = (qw_token)(qw_random_next(&seed) % backend->shape->vocab);
    qw_status st = backend->ops->open_seq(backend, &b.seq, err);
    if (st == QW_OK) st = backend->ops->open_seq(backend, &b.restored, err);
    if (st == QW_OK) st = measure_at(&b, 0, err);
    if (st == QW_OK && n->depth > 0) st = measure_at(&b, n->depth, err);
    if (b.restored) backend->ops->close_seq(backend, b.restored);
    if (b.seq) backend->ops->close_seq(backend, b.seq);
    free(b.logits);
    free(b.prompt);
    return st;
}

int main(int argc, char **argv) {
    return qw_tool_main(USAGE, FLAGS, &(counts){.prefill = 2048, .decode = 64}, measure, argv);
}
