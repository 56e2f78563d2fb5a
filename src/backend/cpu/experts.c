/* The routed experts. Tokens are sorted by expert, so each matrix is read once for all its tokens.
 *
 * The first products are split by expert. The second ones are split by output rows instead, and
 * each task adds the experts to its part of the residual in the order of their ids: nothing needs
 * room for every expert's output, and the sum does not depend on threads or batching. */
#include <math.h>

#include "backend/cpu/cpu.h"

enum {
    RUN_TOKENS = 64, /* Of one expert, per call of a kernel. */
    RUN_COLS = 512,  /* Of its outputs. */
    TASKS_PER_THREAD = 4,
};

typedef struct {
    const qw_cpu *cpu;
    const qw_expert_weights *weights;
    size_t router_col; /* In `projected`. */
    size_t task_cols;
} layer;

size_t qw_cpu_expert_scratch(const qw_shape *shape) {
    return shape->experts ? RUN_TOKENS * ((size_t)2 * RUN_COLS + QW_PAD_FLOATS + shape->hidden) : 0;
}

/* The best experts, best first and the lower id among equals, with a softmax over them. */
static void route_token(void *context, size_t token, size_t thread) {
    const layer *l = context;
    const qw_shape *s = l->cpu->base.shape;
    const float *scores = qw_row(l->cpu->projected, token) + l->router_col;
    qw_route *best = l->cpu->routing.by_token + token * s->active_experts;
    for (size_t e = 0; e < s->experts; e++) {
        size_t at = qw_min(e, s->active_experts);
        for (; at > 0 && scores[e] > best[at - 1].share; at--)
            if (at < s->active_experts) best[at] = best[at - 1];
        if (at < s->active_experts) best[at] = (qw_route){(uint32_t)token, (uint32_t)e, scores[e]};
    }
    float top = best[0].share;
    float total = 0;
    for (size_t i = 0; i < s->active_experts; i++) {
        best[i].share = expf(best[i].share - top);
        total += best[i].share;
    }
    for (size_t i = 0; i < s->active_experts; i++) best[i].share /= total;
}

static void sort_routes(qw_cpu *cpu) {
    qw_routing *r = &cpu->routing;
    size_t routes = cpu->pass.tokens * cpu->base.shape->active_experts;
    size_t next[QW_MAX_EXPERTS];
    memset(next, 0, cpu->base.shape->experts * sizeof *next);
    for (size_t i = 0; i < routes; i++) next[r->by_token[i].expert]++;
    size_t start = 0;
    r->busy = 0;
    for (size_t e = 0; e < cpu->base.shape->experts; e++) {
        size_t count = next[e];
        if (count > 0) r->starts[r->busy++] = start;
        next[e] = start;
        start += count;
    }
    r->starts[r->busy] = routes;
    for (size_t i = 0; i < routes; i++)
        r->by_expert[next[r->by_token[i].expert]++] = r->by_token[i];
}

/* The routes' inputs side by side, in the form that the matrix takes. */
static qw_inputs gather(const qw_cpu *cpu, const qw_matrix *matrix, const qw_route *routes,
                        size_t count, float *buffer) {
    if (count == 1) return qw_inputs_from(cpu->input, routes->token);
    size_t groups = matrix->cols / QW_GROUP_COLS;
    qw_inputs out = {{buffer, matrix->cols}, (qw_input_group *)buffer, groups};
    for (size_t i = 0; i < count; i++) {
        qw_inputs from = qw_inputs_from(cpu->input, routes[i].token);
        if (qw_coding_is_integer(matrix->layout.coding))
            memcpy(out.groups + i * groups, from.groups, groups * sizeof *out.groups);
        else
            memcpy(qw_row(out.floats, i), from.floats.data, matrix->cols * sizeof *buffer);
    }
    return out;
}

static void gate_and_up(void *context, size_t task, size_t thread) {
    const layer *l = context;
    const qw_cpu *cpu = l->cpu;
    const qw_routing *r = &cpu->routing;
    size_t width = cpu->base.shape->expert_ffn;
    size_t parts = qw_div_up(width, l->task_cols);
    size_t col = task % parts * l->task_cols;
    size_t cols = qw_min(l->task_cols, width - col);
    size_t end = r->starts[task / parts + 1];
    qw_rows gates = {qw_row(cpu->thread_scratch, thread), 2 * RUN_COLS + QW_PAD_FLOATS};
    qw_rows ups = {gates.data + RUN_COLS, gates.stride};
    float *buffer = qw_row(gates, RUN_TOKENS);
    for (size_t first = r->starts[task / parts]; first < end; first += RUN_TOKENS) {
        const qw_route *routes = r->by_expert + first;
        size_t count = qw_min(RUN_TOKENS, end - first);
        qw_matrix gate = qw_matrix_rows(&l->weights->gate, routes->expert * width + col, cols);
        qw_matrix up = qw_matrix_rows(&l->weights->up, routes->expert * width + col, cols);
        qw_inputs inputs = gather(cpu, &gate, routes, count, buffer);
        qw_cpu_multiply(cpu->kernels, &gate, inputs, count, gates, false);
        if (qw_coding_is_integer(up.layout.coding) != qw_coding_is_integer(gate.layout.coding))
            inputs = gather(cpu, &up, routes, count, buffer);
        qw_cpu_multiply(cpu->kernels, &up, inputs, count, ups, false);
        for (size_t i = 0; i < count; i++) {
            qw_inputs out = qw_inputs_from(r->hidden, first + i);
            bool integer = qw_coding_is_integer(l->weights->down.layout.coding);
            float *hidden = integer ? qw_row(ups, i) : out.floats.data + col;
            cpu->kernels->silu_gate(hidden, qw_row(ups, i), qw_row(gates, i), cols);
            if (integer)
                cpu->kernels->quantize(out.groups + col / QW_GROUP_COLS, hidden,
                                       cols / QW_GROUP_COLS);
        }
    }
}

static void add_down(void *context, size_t task, size_t thread) {
    const layer *l = context;
    const qw_cpu *cpu = l->cpu;
    const qw_routing *r = &cpu->routing;
    size_t hidden = cpu->base.shape->hidden;
    size_t col = task * l->task_cols;
    size_t cols = qw_min(l->task_cols, hidden - col);
    qw_rows out = {qw_row(cpu->thread_scratch, thread), RUN_COLS + QW_PAD_FLOATS};
    for (size_t busy = 0; busy < r->busy; busy++)
        for (size_t first = r->starts[busy]; first < r->starts[busy + 1]; first += RUN_TOKENS) {
            const qw_route *routes = r->by_expert + first;
            size_t count = qw_min(RUN_TOKENS, r->starts[busy + 1] - first);
            qw_matrix down = qw_matrix_rows(&l->weights->down, routes->expert * hidden + col, cols);
            qw_cpu_multiply(cpu->kernels, &down, qw_inputs_from(r->hidden, first), count, out,
                            false);
            for (size_t i = 0; i < count; i++)
                cpu->kernels->blend(qw_row(cpu->residual, routes[i].token) + col, 1, qw_row(out, i),
                                    routes[i].share, cols);
        }
}

/* Columns per task, in whole groups, so that there are about `tasks` tasks. */
static size_t task_cols(size_t cols, size_t tasks) {
    return qw_min(RUN_COLS, qw_round_up(qw_div_up(cols, tasks), QW_GROUP_COLS));
}

void qw_cpu_experts(qw_cpu *cpu, const qw_expert_weights *weights, size_t router_col) {
    const qw_shape *s = cpu->base.shape;
    size_t threads = qw_pool_threads(cpu->pool);
    layer l = {cpu, weights, router_col, 0};
    qw_pool_run(cpu->pool, cpu->pass.tokens, route_token, &l);
    sort_routes(cpu);
    size_t busy = cpu->routing.busy;
    assert(busy > 0);
    l.task_cols = task_cols(s->expert_ffn, qw_div_up(TASKS_PER_THREAD * threads, busy));
    qw_pool_run(cpu->pool, busy * qw_div_up(s->expert_ffn, l.task_cols), gate_and_up, &l);
    l.task_cols = task_cols(s->hidden, qw_round_up(qw_div_up(s->hidden, RUN_COLS), threads));
    qw_pool_run(cpu->pool, qw_div_up(s->hidden, l.task_cols), add_down, &l);
}
