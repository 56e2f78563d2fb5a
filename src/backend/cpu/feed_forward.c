/* The second half of a layer: the dense FFN, or the shared expert beside the routed ones. */
#include <math.h>

#include "backend/cpu/cpu.h"

static void activate_token(void *context, size_t t, size_t thread) {
    const qw_cpu *cpu = context;
    size_t width = cpu->base.shape->ffn;
    const float *gate = qw_row(cpu->projected, t);
    float *hidden = qw_row(cpu->input.floats, t);
    cpu->kernels->silu_gate(hidden, gate + width, gate, width);
    if (cpu->base.shape->experts) {
        float share = 1 / (1 + expf(-gate[2 * width]));
        for (size_t i = 0; i < width; i++) hidden[i] *= share;
    }
    qw_cpu_quantize_input(cpu, t, 0, width);
}

void qw_cpu_feed_forward(qw_cpu *cpu, const qw_layer *layer) {
    const qw_shape *s = cpu->base.shape;
    const qw_matrix *matrices[] = {&layer->gate, &layer->up, &layer->experts.shared_gate,
                                   &layer->experts.router};
    qw_cpu_begin_block(cpu, layer->ffn_norm, &layer->ffn_gate);
    qw_cpu_project(cpu, matrices, s->experts ? 4 : 2);
    if (s->experts) qw_cpu_experts(cpu, &layer->experts, 2 * s->ffn + QW_TILE_ROWS);
    qw_pool_run(cpu->pool, cpu->pass.tokens, activate_token, cpu);
    qw_cpu_project_back(cpu, &layer->down);
}
