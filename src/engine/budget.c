#include "base/machine.h"
#include "base/units.h"
#include "engine/engine.h"

enum { MIN_INTERVAL = 2048, MIN_CONTEXT = 256 };

size_t qw_plane_bytes(const qw_backend *backend, qw_plane_kind kind) {
    size_t bytes = 0;
    for (const qw_plane *p = backend->planes; p < backend->planes + backend->plane_count; p++)
        if (p->kind == kind) bytes += p->unit_bytes * (kind == QW_PLANE_STATE ? p->units : 1);
    return bytes;
}

size_t qw_default_interval(const qw_shape *shape) {
    size_t row_bytes = qw_shape_kv_row_bytes(shape);
    return qw_max(MIN_INTERVAL, row_bytes ? qw_shape_state_bytes(shape) / row_bytes : 0);
}

size_t qw_queue_bytes(const qw_shape *shape, size_t interval) {
    size_t row_bytes = qw_shape_kv_row_bytes(shape) + qw_shape_index_row_bytes(shape);
    return interval * row_bytes + 2 * qw_shape_state_bytes(shape);
}

qw_status qw_budget_fit(qw_budget *budget, size_t wanted, qw_error *err) {
    size_t needed = budget->fixed_bytes + qw_min(wanted, MIN_CONTEXT) * budget->token_bytes;
    if (needed > budget->limit_bytes)
        return QW_FAIL(err, QW_NO_MEMORY, "the model needs %s of memory, and the limit is %s",
                       qw_format_bytes(needed).text, qw_format_bytes(budget->limit_bytes).text);
    size_t fitting = (budget->limit_bytes - budget->fixed_bytes) / budget->token_bytes;
    budget->memory_bound = fitting < wanted;
    budget->context = qw_min(fitting, wanted);
    return QW_OK;
}

/* Agents compact their history when they see one of these phrases: the first is Anthropic's, the
 * second OpenAI's. */
static qw_status overflow(size_t tokens, size_t context, const char *why, qw_error *err) {
    return QW_FAIL(
        err, QW_OVERFLOW,
        "prompt is too long: %zu tokens > %zu maximum. This model's maximum context length "
        "is %zu tokens, including the reply%s. Please reduce the length of the messages.",
        tokens, context - 1, context, why);
}

qw_status qw_budget_admit(const qw_budget *budget, size_t tokens, size_t held_tokens,
                          qw_error *err) {
    qw_error why = {""};
    if (tokens >= budget->context) {
        if (budget->memory_bound)
            qw_error_set(&why, ": this prompt needs %s of memory, and the limit is %s",
                         qw_format_bytes(budget->fixed_bytes + tokens * budget->token_bytes).text,
                         qw_format_bytes(budget->limit_bytes).text);
        return overflow(tokens, budget->context, why.message, err);
    }
    if (tokens <= held_tokens || !budget->system_root) return QW_OK;
    size_t needed = (tokens - held_tokens) * budget->token_bytes;
    size_t available = qw_machine_memory_now(budget->system_root).available_bytes;
    if (needed <= available) return QW_OK;
    qw_error_set(&why, ", for now: this prompt needs %s more memory, and only %s is free",
                 qw_format_bytes(needed).text, qw_format_bytes(available).text);
    return overflow(tokens, held_tokens + available / budget->token_bytes + 1, why.message, err);
}
