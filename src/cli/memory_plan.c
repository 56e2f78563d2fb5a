#include "cli/memory_plan.h"

#include "base/log.h"
#include "base/machine.h"
#include "base/units.h"

/* Code, stacks, a request being read and a restore's buffers. */
#define PROCESS_BYTES (32 * QW_MIB)
/* Per id of the vocabulary: the tokenizer's tables, logits and candidates. */
enum { BYTES_PER_ID = 96 };
/* Per token, besides its KV: the keys of the live sequence and of a request. */
enum { KEY_BYTES_PER_TOKEN = 64 };

size_t qw_memory_limit(const qw_options *options) {
    size_t machine = qw_machine_memory_now("").total_bytes;
    return options->memory_limit ? qw_min(options->memory_limit, machine) : machine;
}

size_t qw_write_queue_bytes(const qw_shape *shape, size_t interval) {
    return qw_queue_bytes(shape, qw_min(interval, shape->context));
}

static size_t row_bytes(const qw_backend *b) {
    return qw_shape_kv_row_bytes(b->shape) + (b->mtp ? qw_shape_mtp_row_bytes(b->shape) : 0);
}

static size_t tokens_within(const qw_budget *budget) {
    size_t spare = budget->limit_bytes - qw_min(budget->fixed_bytes, budget->limit_bytes);
    return spare / qw_max(budget->token_bytes, 1);
}

/* Replaces the host's budget by the device's, if that is what binds. Then returns how to raise it,
 * where there is a way. */
static const char *apply_device_limit(const qw_weights *weights, const qw_backend *b,
                                      qw_budget *budget) {
    qw_budget device = {.limit_bytes = b->device_bytes,
                        .fixed_bytes = weights->bytes + b->fixed_bytes,
                        .token_bytes = qw_max(row_bytes(b), 1),
                        .system_root = b->shares_memory ? budget->system_root : NULL};
    if (!b->arena || (b->shares_memory && tokens_within(budget) <= tokens_within(&device)))
        return NULL;
    *budget = device;
    return b->limit_advice;
}

qw_status qw_plan_memory(const qw_options *options, const char *name, const qw_weights *weights,
                         const qw_backend *backend, size_t interval, qw_budget *budget,
                         qw_error *err) {
    const qw_shape *shape = &weights->shape;
    size_t wanted = options->context ? qw_min(options->context, shape->context) : shape->context;
    if (options->context > shape->context)
        qw_warn("--ctx-size %zu is beyond the model's %zu tokens", options->context,
                shape->context);
    if (wanted < 2)
        return QW_FAIL(err, QW_INVALID, "a context of %zu token holds no prompt with a reply",
                       wanted);
    size_t reuse_bytes =
        qw_shape_state_bytes(shape) + qw_write_queue_bytes(shape, qw_min(interval, wanted));
    *budget = (qw_budget){
        .limit_bytes = qw_memory_limit(options),
        .fixed_bytes =
            PROCESS_BYTES + shape->vocab * (BYTES_PER_ID + backend->most_verified * sizeof(float)) +
            weights->bytes + backend->fixed_bytes + (options->cache_disabled ? 0 : reuse_bytes),
        .token_bytes = row_bytes(backend) + KEY_BYTES_PER_TOKEN,
        .system_root = "",
    };
    const char *advice = apply_device_limit(weights, backend, budget);
    bool could_shrink = weights->quantize != QW_QUANTIZE_4 && !weights->prequantized;
    qw_status st = qw_budget_fit(budget, wanted, err);
    if (st != QW_OK)
        qw_error_prefix(err, "%s does not fit%s", name,
                        could_shrink ? " (--quantize 4 takes less)" : "");
    else if (budget->memory_bound)
        qw_warn("the context is %zu tokens and not %zu, because the memory limit is %s",
                budget->context, wanted, qw_format_bytes(budget->limit_bytes).text);
    if (advice && (st != QW_OK || budget->memory_bound)) qw_warn("%s", advice);
    return st;
}

qw_room qw_room_of(const qw_backend *b, size_t host_bytes) {
    if (!b->arena) return (qw_room){host_bytes, false};
    if (b->shares_memory) return (qw_room){qw_min(host_bytes, b->device_bytes), false};
    return (qw_room){b->device_bytes, true};
}
