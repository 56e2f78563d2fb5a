/* Times the CUDA back end alone, on random weights, beside the card's measured limits.
 * Prints a row of a Markdown table per depth. With --window, attention has a window of 8,192
 * tokens. With --agents, it times short prompts, and several sequences decoding together. With
 * --gpu-memory GIB, the experts stay on the host, or half of a dense model's FFNs. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "../depth.h"
#include "backend/backend.h"
#include "backend/cuda/stats.h"
#include "base/clock.h"
#include "base/machine.h"
#include "card.h"
#include "model/random.h"

enum { PREFILL_TOKENS = 8192, DECODE_TOKENS = 256, ROUNDS = 3, WINDOW_TOKENS = 8192 };
enum { MAX_AGENTS = 16 };
static const size_t DRAFT_TOKENS[] = {2, 4, 8};
static const size_t SHORT_PROMPTS[] = {64, 1024};

typedef struct {
    const qw_weights *weights;
    qw_backend *backend;
    double read_rate, flop_rate;
    qw_token tokens[PREFILL_TOKENS];
    float *logits;
    uint64_t seed;
    qw_window window;
    qw_seq *seqs[MAX_AGENTS];
    size_t agents, span_tokens; /* Of a decode pass. */
} bench;

static size_t keys_at(const bench *b, size_t position) {
    return position - qw_window_start(b->window, position);
}

/* What the model asks of the tensor cores, per token. */
static double prefill_flops(const qw_weights *w, size_t positions) {
    const qw_shape *s = &w->shape;
    double weights = 0;
    for (size_t i = 0; i < w->slots.count; i++) {
        const qw_tensor *t = &w->slots.items[i].tensor;
        size_t rows = t->experts ? t->rows / t->experts * s->active_experts : t->rows;
        if (t->kind <= QW_TENSOR_ROUTER) weights += (double)(rows * t->cols);
    }
    return 2 * weights + (double)(4 * qw_shape_attention_layers(s) * s->heads * s->head_dim *
                                  qw_shape_attended_rows(s, positions));
}

/* The state is read and written. */
static double decode_bytes(const qw_weights *w, size_t positions) {
    return (double)(w->decode_bytes + 2 * qw_shape_state_bytes(&w->shape) +
                    qw_shape_attended_bytes(&w->shape, positions));
}

static qw_span span_of(const bench *b, size_t agent, qw_phase phase, size_t first, size_t count) {
    qw_seq *seq = b->seqs[agent];
    return (qw_span){seq, phase, b->tokens + first, count, seq->length, b->window};
}

static qw_status prefill(bench *b, size_t count, qw_error *err) {
    for (size_t i = 0; i < count; i++)
        b->tokens[i] = (qw_token)(qw_random_next(&b->seed) % b->weights->shape.vocab);
    qw_span span = span_of(b, 0, QW_PREFILL, 0, count);
    span.want = QW_LOGITS_LAST;
    span.logits = b->logits;
    return b->backend->ops->run(b->backend, &span, 1, err);
}

/* The tokens are random, so that the experts keep changing. */
static qw_status decode(bench *b, size_t count, qw_error *err) {
    qw_backend *gpu = b->backend;
    qw_topk lists[MAX_AGENTS];
    qw_span spans[MAX_AGENTS];
    for (size_t at = 0; at < count;) {
        for (size_t i = 0; i < b->agents; i++, at += b->span_tokens) {
            spans[i] = span_of(b, i, QW_DECODE, at, b->span_tokens);
            spans[i].want = QW_LOGITS_ALL;
            spans[i].topk = lists + i * b->span_tokens;
        }
        QW_TRY(gpu->ops->run(gpu, spans, b->agents, err));
        for (size_t i = 0; i < b->agents * b->span_tokens; i++)
            if (!isfinite(lists[i].normalizer))
                return QW_FAIL(err, QW_CORRUPT, "the logits are not finite");
        if (b->span_tokens > 1) QW_TRY(gpu->ops->commit(gpu, b->seqs[0], b->span_tokens, err));
    }
    return QW_OK;
}

static qw_status median_rate(bench *b, qw_status (*work)(bench *, size_t, qw_error *), size_t depth,
                             size_t count, double *rate, qw_error *err) {
    double rates[ROUNDS];
    for (size_t round = 0; round < ROUNDS; round++) {
        for (size_t i = 0; i < b->agents; i++)
            b->backend->ops->set_length(b->backend, b->seqs[i], depth);
        double start = qw_now();
        QW_TRY(work(b, count, err));
        rates[round] = (double)count / (qw_now() - start);
    }
    *rate = fmax(fmin(rates[0], rates[1]), fmin(fmax(rates[0], rates[1]), rates[2]));
    return QW_OK;
}

static qw_status reach(bench *b, size_t depth, qw_error *err) {
    qw_backend *gpu = b->backend;
    if (depth + PREFILL_TOKENS > b->weights->shape.context)
        return QW_FAIL(err, QW_INVALID, "a depth of %zu leaves no room for %d tokens", depth,
                       PREFILL_TOKENS);
    b->agents = b->span_tokens = 1;
    QW_TRY(gpu->ops->reserve(gpu, b->seqs[0], depth + PREFILL_TOKENS, err));
    gpu->ops->set_length(gpu, b->seqs[0], 0);
    QW_TRY(prefill(b, PREFILL_TOKENS, err));
    return qw_fill_to_depth(gpu, b->seqs[0], depth, err);
}

static qw_status add_agent(bench *b, size_t depth, qw_error *err) {
    qw_backend *gpu = b->backend;
    qw_seq **seq = &b->seqs[b->agents++];
    if (!*seq) QW_TRY(gpu->ops->open_seq(gpu, seq, err));
    QW_TRY(gpu->ops->reserve(gpu, *seq, depth + DECODE_TOKENS, err));
    return gpu->ops->copy_rows(gpu, *seq, b->seqs[0], depth, err);
}

static qw_status measure_agents(bench *b, const char *name, size_t depth, qw_error *err) {
    double rate = 0;
    QW_TRY(reach(b, depth, err));
    printf("| %s | %zu |", name, depth);
    for (size_t i = 0; i < QW_COUNT(SHORT_PROMPTS); i++) {
        QW_TRY(median_rate(b, prefill, depth, SHORT_PROMPTS[i], &rate, err));
        printf(" %.1f |", 1e3 * (double)SHORT_PROMPTS[i] / rate);
    }
    for (size_t agents = 1; agents <= MAX_AGENTS; agents *= 2) {
        while (b->agents < agents) QW_TRY(add_agent(b, depth, err));
        QW_TRY(median_rate(b, decode, depth, agents * DECODE_TOKENS / 4, &rate, err));
        printf(" %.0f |", rate);
    }
    putchar('\n');
    return QW_OK;
}

static qw_status measure(bench *b, const char *name, size_t depth, qw_error *err) {
    double prefilled = 0;
    double decoded = 0;
    QW_TRY(reach(b, depth, err));
    QW_TRY(median_rate(b, prefill, depth, PREFILL_TOKENS, &prefilled, err));
    QW_TRY(median_rate(b, decode, depth, DECODE_TOKENS, &decoded, err));
    printf("| %s | %zu | %.0f | %.0f%% | %.0f | %.0f%% |", name, depth, prefilled,
           100 * prefilled * prefill_flops(b->weights, keys_at(b, depth + PREFILL_TOKENS / 2)) /
               b->flop_rate,
           decoded,
           100 * decoded * decode_bytes(b->weights, keys_at(b, depth + DECODE_TOKENS / 2)) /
               b->read_rate);
    for (size_t i = 0; i < QW_COUNT(DRAFT_TOKENS); i++) {
        double verified = 0;
        b->span_tokens = DRAFT_TOKENS[i];
        QW_TRY(median_rate(b, decode, depth, DECODE_TOKENS, &verified, err));
        printf(" %.2f |", (double)b->span_tokens * decoded / verified);
    }
    putchar('\n');
    return QW_OK;
}

/* For a random source, which draws any layout: about the types of a GGUF file in Q4_K_M. */
static qw_status find_k_quant(qw_source *source, qw_tensor *tensor, qw_error *err) {
    const char *name = tensor->name;
    bool delicate = strstr(name, "down_proj") || strstr(name, "v_proj") || strstr(name, "qkv");
    bool even_layer = strtoul(name + strcspn(name, "0123456789"), NULL, 10) % 2 == 0;
    if (tensor->kind == QW_TENSOR_ROUTER || tensor->kind >= QW_TENSOR_NORM ||
        tensor->cols % QW_NESTED_COLS != 0)
        tensor->stored = qw_plain_layout(QW_F32);
    else if (tensor->kind == QW_TENSOR_HEAD || (delicate && even_layer))
        tensor->stored = (qw_layout){QW_INT6, QW_NESTED_CENTRED_16, QW_NESTED_COLS};
    else
        tensor->stored = (qw_layout){QW_INT4, QW_NESTED_AFFINE_32, QW_NESTED_COLS};
    return QW_OK;
}

static bool take_flag(int *argc, char ***argv, const char *flag) {
    bool given = *argc > 1 && strcmp((*argv)[1], flag) == 0;
    *argc -= given;
    *argv += given;
    return given;
}

static void print_heading(const bench *b, bool agents, double seconds) {
    printf("%s: reads %.0f GB/s, multiplies at %.0f TFLOP/s. %.1f GB of weights in %.1f s.\n",
           b->backend->device_name, b->read_rate / 1e9, b->flop_rate / 1e12,
           (double)b->weights->bytes / 1e9, seconds);
    puts(agents ? "| shape | depth | ms for a prompt of 64 | 1,024 | decode of 1 | 2 | 4 | 8 | 16 |"
                : "| shape | depth | prefill | of the limit | decode | of the limit "
                  "| time of a draft of 2 | 4 | 8 |");
    puts("|-|-|-|-|-|-|-|-|-|");
}

static void print_cache(qw_backend *gpu) {
    qw_expert_stats stats = qw_cuda_expert_stats(gpu);
    printf("The CPU reads %.0f GB/s, and all cross the bus in %.2f s.\n", gpu->cpu_rate / 1e9,
           gpu->streaming_seconds);
    if (!stats.used) return;
    printf("%zu of %zu experts are cached. Of decode's, %.0f%% hit and %.0f%% were fetched.\n",
           stats.cached, gpu->shape->experts, 100 - 100 * (double)stats.missed / (double)stats.used,
           100 * (double)stats.fetched / (double)stats.used);
}

int main(int argc, char **argv) {
    bool k_quants = take_flag(&argc, &argv, "--q4-k-m");
    bool windowed = take_flag(&argc, &argv, "--window");
    bool agents = take_flag(&argc, &argv, "--agents");
    size_t limit = 0;
    if (argc > 2 && take_flag(&argc, &argv, "--gpu-memory")) {
        limit = strtoul(argv[1], NULL, 10) << 30;
        take_flag(&argc, &argv, argv[1]);
    }
    if (argc < 2) {
        fputs("usage: bench_cuda [--q4-k-m] [--window] [--agents] [--gpu-memory GIB] SHAPE "
              "[DEPTH...]\n",
              stderr);
        return 2;
    }
    bench b = {.read_rate = read_bytes_per_second(), .flop_rate = flops_per_second()};
    qw_source *source = NULL;
    qw_weights *weights = NULL;
    qw_pool *pool = NULL;
    qw_shape shape;
    qw_error err;
    double start = qw_now();
    qw_status st = qw_random_model(argv[1], &shape, &source, &err);
    if (st == QW_OK && k_quants) source->find = find_k_quant;
    if (st == QW_OK) st = qw_pool_create(qw_machine_cores(), &pool, &err);
    if (st == QW_OK) st = qw_weights_plan(&shape, source, QW_QUANTIZE_4, &weights, &err);
    if (st == QW_OK && limit) qw_weights_keep_on_host(weights, shape.layers / 2);
    if (st == QW_OK) st = qw_cuda_open(weights, pool, NULL, limit, &b.backend, &err);
    if (st == QW_OK)
        st = qw_weights_load(weights, source, b.backend->arena, pool, (qw_progress){0}, &err);
    if (st == QW_OK) st = b.backend->ops->open_seq(b.backend, &b.seqs[0], &err);
    if (st == QW_OK) {
        b.weights = weights;
        if (windowed) b.window = (qw_window){4, WINDOW_TOKENS};
        b.logits = qw_alloc(shape.vocab, sizeof *b.logits);
        print_heading(&b, agents, qw_now() - start);
    }
    for (int i = 2; i < (argc > 2 ? argc : 3) && st == QW_OK; i++)
        st = (agents ? measure_agents : measure)(&b, argv[1],
                                                 i < argc ? strtoul(argv[i], NULL, 10) : 0, &err);
    if (st == QW_OK && limit) print_cache(b.backend);
    if (st != QW_OK) fprintf(stderr, "bench_cuda: %s\n", err.message);
    free(b.logits);
    for (size_t i = 0; i < MAX_AGENTS && b.seqs[i]; i++)
        b.backend->ops->close_seq(b.backend, b.seqs[i]);
    if (b.backend) b.backend->ops->close(b.backend);
    qw_weights_free(weights);
    qw_pool_destroy(pool);
    if (source) source->close(source);
    return st == QW_OK ? 0 : 1;
}
