/* The list of a pass's tokens, and the work that is done on each token alone. */
#include "backend/cpu/cpu.h"

void qw_cpu_clear_pass(qw_cpu *cpu) {
    cpu->pass.segment_count = cpu->pass.tokens = 0;
}

void qw_cpu_add_segment(qw_cpu *cpu, qw_segment segment) {
    qw_pass *pass = &cpu->pass;
    assert(segment.count > 0 && segment.kv_row + segment.count <= segment.seq->base.capacity);
    assert(pass->tokens + segment.count <= cpu->base.best_prefill + QW_CPU_DECODE_TOKENS);
    segment.first_token = pass->tokens;
    qw_token_log_write(&segment.seq->log, cpu->base.shape, segment.kv_row, segment.tokens,
                       segment.count, segment.position, segment.image);
    for (size_t t = 0; t < segment.count; t++)
        pass->segment_of[pass->tokens++] = (uint32_t)pass->segment_count;
    pass->segments[pass->segment_count++] = segment;
}

void qw_cpu_embed_token(const qw_cpu *cpu, size_t token, float *out) {
    const qw_segment *segment = qw_cpu_segment_of(cpu, token);
    size_t index = token - segment->first_token;
    size_t hidden = cpu->base.shape->hidden;
    if (segment->image.embeddings)
        memcpy(out, segment->image.embeddings + index * hidden, hidden * sizeof *out);
    else
        qw_matrix_row(&cpu->weights->embedding, (size_t)segment->tokens[index], out);
}

void qw_cpu_normalize_row(const qw_cpu *cpu, float *out, const float *x, const float *norm) {
    const qw_shape *s = cpu->base.shape;
    cpu->kernels->normalize(out, x, norm, s->hidden, (float)s->hidden, s->norm_eps, 1);
}

typedef struct {
    const qw_cpu *cpu;
    const float *norm;
} normalizing;

static void normalize_token(void *context, size_t t, size_t thread) {
    const normalizing *n = context;
    const qw_cpu *cpu = n->cpu;
    qw_cpu_normalize_row(cpu, qw_row(cpu->input.floats, t), qw_row(cpu->residual, t), n->norm);
    qw_cpu_quantize_input(cpu, t, 0, cpu->base.shape->hidden);
}

void qw_cpu_normalize(qw_cpu *cpu, const float *norm) {
    qw_pool_run(cpu->pool, cpu->pass.tokens, normalize_token, &(normalizing){cpu, norm});
}
