/* Matrix products, spread over the threads by runs of tiles. */
#include <math.h>

#include "backend/cpu/cpu.h"

/* Decoding reads this many bytes of weights per task: enough for prefetching to get going, and
 * little enough that threads finish together. */
#define STREAM_BYTES (192 * QW_KIB)

/* Tokens per call of a kernel: their inputs stay in the second-level cache from tile to tile. */
enum { RUN_TOKENS = 128 };

/* Logits per row that a thread computes before it hands them to their targets. */
enum { HEAD_COLS = 256, HEAD_STRIDE = HEAD_COLS + QW_PAD_FLOATS };

typedef struct {
    const qw_cpu *cpu;
    const qw_matrix *const *matrices;
    size_t count;
    qw_rows out;
    bool accumulate;
    size_t tiles, tasks;
} products;

void qw_cpu_multiply(const qw_kernels *kernels, const qw_matrix *matrix, qw_inputs inputs,
                     size_t tokens, qw_rows out, bool accumulate) {
    bool integer = qw_coding_is_integer(matrix->layout.coding);
    size_t tile_bytes = qw_matrix_tile_bytes(matrix);
    for (size_t first = 0; first < tokens; first += RUN_TOKENS) {
        qw_inputs run = qw_inputs_from(inputs, first);
        qw_product product = {
            .layout = matrix->layout,
            .cols = matrix->cols,
            .input = integer ? (void *)run.groups : run.floats.data,
            .input_stride = integer ? run.group_stride : run.floats.stride,
            .tokens = qw_min(RUN_TOKENS, tokens - first),
            .out_stride = out.stride,
            .accumulate = accumulate,
        };
        for (size_t tile = 0; tile < qw_matrix_tiles(matrix); tile++) {
            product.tile = matrix->data + tile * tile_bytes;
            product.out = qw_row(out, first) + tile * QW_TILE_ROWS;
            (integer ? kernels->integer_product : kernels->float_product)(&product);
        }
    }
}

static void multiply_run(void *context, size_t task, size_t thread) {
    const products *p = context;
    size_t first = task * p->tiles / p->tasks;
    size_t end = (task + 1) * p->tiles / p->tasks;
    for (size_t i = 0, before = 0; first < end; before += qw_matrix_tiles(p->matrices[i++])) {
        size_t stop = qw_min(end, before + qw_matrix_tiles(p->matrices[i]));
        if (first >= stop) continue;
        qw_matrix part = qw_matrix_rows(p->matrices[i], (first - before) * QW_TILE_ROWS,
                                        (stop - first) * QW_TILE_ROWS);
        qw_cpu_multiply(p->cpu->kernels, &part, p->cpu->input, p->cpu->pass.tokens,
                        (qw_rows){p->out.data + first * QW_TILE_ROWS, p->out.stride},
                        p->accumulate);
        first = stop;
    }
}

static size_t task_count(const qw_cpu *cpu, size_t tiles, size_t bytes, size_t tokens) {
    size_t tasks = qw_div_up(bytes * qw_min(tokens, 8), STREAM_BYTES);
    return qw_min(qw_round_up(tasks, qw_pool_threads(cpu->pool)), tiles);
}

static void multiply(products p) {
    size_t bytes = 0;
    for (size_t i = 0; i < p.count; i++) {
        p.tiles += qw_matrix_tiles(p.matrices[i]);
        bytes += qw_matrix_bytes(p.matrices[i]);
    }
    p.tasks = task_count(p.cpu, p.tiles, bytes, p.cpu->pass.tokens);
    qw_pool_run(p.cpu->pool, p.tasks, multiply_run, &p);
}

void qw_cpu_project(qw_cpu *cpu, const qw_matrix *const *matrices, size_t count) {
    multiply((products){cpu, matrices, count, cpu->projected, .accumulate = false});
}

void qw_cpu_project_back(qw_cpu *cpu, const qw_matrix *matrix) {
    multiply((products){cpu, &matrix, 1, cpu->residual, .accumulate = true});
}

typedef struct {
    const qw_cpu *cpu;
    const qw_head_target *targets;
    size_t count, tasks;
} head_product;

size_t qw_cpu_head_scratch(void) {
    return (size_t)QW_CPU_HEAD_ROWS * HEAD_STRIDE;
}

static qw_scored higher(qw_scored a, qw_scored b) {
    return b.value > a.value || (b.value == a.value && b.token < a.token) ? b : a;
}

static qw_scored highest(qw_scored best, const float *logits, size_t first_token, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (logits[i] >= best.value)
            best = higher(best, (qw_scored){(qw_token)(first_token + i), logits[i]});
    return best;
}

/* The targets lie anywhere and need not hold whole tiles, so the logits go through scratch. */
static void multiply_head_run(void *context, size_t task, size_t thread) {
    const head_product *p = context;
    const qw_cpu *cpu = p->cpu;
    const qw_matrix *head = &cpu->weights->head;
    size_t tiles = qw_matrix_tiles(head);
    size_t end = qw_min((task + 1) * tiles / p->tasks * QW_TILE_ROWS, cpu->base.shape->vocab);
    qw_rows out = {qw_row(cpu->thread_scratch, thread), HEAD_STRIDE};
    qw_scored *best = cpu->thread_best + thread * QW_CPU_HEAD_ROWS;
    for (size_t first = task * tiles / p->tasks * QW_TILE_ROWS; first < end; first += HEAD_COLS) {
        size_t cols = qw_min(HEAD_COLS, end - first);
        qw_matrix part = qw_matrix_rows(head, first, cols);
        qw_cpu_multiply(cpu->kernels, &part, cpu->input, p->count, out, false);
        for (size_t i = 0; i < p->count; i++) {
            const qw_head_target *target = &p->targets[i];
            if (target->logits)
                memcpy(target->logits + first, qw_row(out, i), cols * sizeof(float));
            if (target->best) best[i] = highest(best[i], qw_row(out, i), first, cols);
        }
    }
}

void qw_cpu_project_head(qw_cpu *cpu, const qw_head_target *targets, size_t count) {
    const qw_matrix *head = &cpu->weights->head;
    size_t threads = qw_pool_threads(cpu->pool);
    size_t tasks = task_count(cpu, qw_matrix_tiles(head), qw_matrix_bytes(head), count);
    for (size_t i = 0; i < threads * QW_CPU_HEAD_ROWS; i++)
        cpu->thread_best[i] = (qw_scored){0, -INFINITY};
    qw_pool_run(cpu->pool, tasks, multiply_head_run, &(head_product){cpu, targets, count, tasks});
    for (size_t i = 0; i < count; i++) {
        qw_scored best = cpu->thread_best[i];
        for (size_t thread = 1; thread < threads; thread++)
            best = higher(best, cpu->thread_best[thread * QW_CPU_HEAD_ROWS + i]);
        if (targets[i].best) *targets[i].best = best.token;
    }
}
