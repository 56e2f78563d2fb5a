/* Matrix products, spread over the threads by runs of tiles. */
#include "backend/cpu/cpu.h"

/* A decode step streams this much per task: enough for prefetching to get going, and little enough
 * that threads finish together. */
#define STREAM_BYTES (192 * QW_KIB)

typedef struct {
    const qw_cpu *cpu;
    const qw_matrix *const *matrices;
    size_t count;
    size_t first_token, tokens;
    qw_rows out;
    bool accumulate;
    size_t tiles, tasks;
} products;

static void multiply_tile(const products *p, const qw_matrix *matrix, size_t tile, float *out) {
    const qw_cpu *cpu = p->cpu;
    qw_product product = {
        .format = matrix->format,
        .tile = matrix->data + tile * qw_matrix_tile_bytes(matrix),
        .cols = matrix->cols,
        .input = qw_row(cpu->input, p->first_token),
        .input_stride = cpu->input.stride,
        .tokens = p->tokens,
        .out = out,
        .out_stride = p->out.stride,
        .accumulate = p->accumulate,
    };
    if (qw_format_is_integer(matrix->format)) {
        product.input = cpu->groups + p->first_token * cpu->group_stride;
        product.input_stride = cpu->group_stride;
        cpu->kernels->integer_product(&product);
    } else {
        cpu->kernels->float_product(&product);
    }
}

static void multiply_run(void *context, size_t task, size_t thread) {
    const products *p = context;
    const qw_matrix *const *matrix = p->matrices;
    size_t before = 0; /* Tiles of the matrices before this one. */
    for (size_t i = task * p->tiles / p->tasks; i < (task + 1) * p->tiles / p->tasks; i++) {
        while (i - before >= qw_matrix_tiles(*matrix)) before += qw_matrix_tiles(*matrix++);
        multiply_tile(p, *matrix, i - before, p->out.data + i * QW_TILE_ROWS);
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

void qw_cpu_project_head(qw_cpu *cpu, size_t first, size_t count) {
    const qw_matrix *head = &cpu->weights->head;
    multiply((products){.cpu = cpu,
                        .matrices = &head,
                        .count = 1,
                        .first_token = first,
                        .tokens = count,
                        .out = cpu->logits});
}
