/* Matrix products, spread over the threads by runs of tiles. */
#include "backend/cpu/cpu.h"

/* A decode step streams this much per task: enough for prefetching to get going, and little enough
 * that threads finish together. */
#define STREAM_BYTES (192 * QW_KIB)

/* Tokens per call of a kernel: their inputs stay in the second-level cache from tile to tile. */
enum { RUN_TOKENS = 128 };

typedef struct {
    const qw_cpu *cpu;
    const qw_matrix *const *matrices;
    size_t count;
    size_t first_token, tokens;
    qw_rows out;
    bool accumulate;
    size_t tiles, tasks;
} products;

void qw_cpu_multiply(const qw_cpu *cpu, const qw_matrix *matrix, qw_inputs inputs, size_t tokens,
                     qw_rows out, bool accumulate) {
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
            (integer ? cpu->kernels->integer_product : cpu->kernels->float_product)(&product);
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
        qw_cpu_multiply(p->cpu, &part, qw_inputs_from(p->cpu->input, p->first_token), p->tokens,
                        (qw_rows){p->out.data + first * QW_TILE_ROWS, p->out.stride},
                        p->accumulate);
        first = stop;
    }
}

static void multiply(products p) {
    size_t bytes = 0;
    for (size_t i = 0; i < p.count; i++) {
        p.tiles += qw_matrix_tiles(p.matrices[i]);
        bytes += qw_matrix_bytes(p.matrices[i]);
    }
    size_t threads = qw_pool_threads(p.cpu->pool);
    p.tasks = qw_round_up(qw_div_up(bytes * qw_min(p.tokens, 8), STREAM_BYTES), threads);
    p.tasks = qw_min(p.tasks, p.tiles);
    qw_pool_run(p.cpu->pool, p.tasks, multiply_run, &p);
}

void qw_cpu_project(qw_cpu *cpu, const qw_matrix *const *matrices, size_t count) {
    multiply((products){.cpu = cpu,
                        .matrices = matrices,
                        .count = count,
                        .tokens = cpu->tokens,
                        .out = cpu->projected});
}

void qw_cpu_project_back(qw_cpu *cpu, const qw_matrix *matrix) {
    multiply((products){.cpu = cpu,
                        .matrices = &matrix,
                        .count = 1,
                        .tokens = cpu->tokens,
                        .out = cpu->residual,
                        .accumulate = true});
}

void qw_cpu_project_head(qw_cpu *cpu, size_t first, size_t count, qw_rows logits) {
    const qw_matrix *head = &cpu->weights->head;
    multiply((products){.cpu = cpu,
                        .matrices = &head,
                        .count = 1,
                        .first_token = first,
                        .tokens = count,
                        .out = logits});
}
