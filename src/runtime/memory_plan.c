#include "runtime/memory_plan.h"

#include "base/log.h"
#include "base/units.h"

/* Code, stacks, a request being read and a restore's buffers. */
#define PROCESS_BYTES (32 * QW_MIB)
/* Per id of the vocabulary: the tokenizer's tables, logits and candidates. */
enum { BYTES_PER_ID = 96 };
/* Per token, besides its KV: the lookup keys of a sequence and of a request. */
enum { KEY_BYTES_PER_TOKEN = 64 };
/* The default --max-num-seqs. Other programs want the host's memory too. */
enum { GPU_SEQUENCES = 16, HOST_SEQUENCES = 8 };

qw_machine_memory qw_host_memory(const qw_runtime_config *config) {
    qw_machine_memory host = qw_machine_memory_now("");
    if (config->memory_limit) host.total_bytes = qw_min(host.total_bytes, config->memory_limit);
    return host;
}

size_t qw_write_queue_bytes(const qw_shape *shape, size_t interval) {
    return qw_queue_bytes(shape, qw_min(interval, shape->context));
}

/* An integrated GPU pins what it takes, so it cannot have what other programs hold. It can have the
 * page cache, which available_bytes includes. */
static size_t host_limit(const qw_memory_inputs *in) {
    return in->backend->shares_memory ? qw_min(in->host.total_bytes, in->host.available_bytes)
                                      : in->host.total_bytes;
}

qw_room qw_room_of(const qw_memory_inputs *in) {
    const qw_backend *b = in->backend;
    if (!b->arena) return (qw_room){host_limit(in), false};
    if (b->shares_memory) return (qw_room){qw_min(host_limit(in), b->device_bytes), false};
    return (qw_room){b->device_bytes, true};
}

/* What the back end takes with one sequence that has no rows yet. */
static size_t backend_bytes(const qw_memory_inputs *in) {
    size_t handles = 1 + (in->config->cache_disabled ? 0 : QW_BUDGETED_SNAPSHOTS);
    return qw_weights_arena_bytes(in->weights) + in->backend->scratch_bytes +
           handles * in->backend->seq_bytes;
}

static size_t max_sequences(const qw_memory_inputs *in) {
    bool has_own_memory = in->backend->arena && !in->backend->shares_memory;
    size_t wanted = in->config->max_num_seqs;
    return wanted           ? qw_min(wanted, QW_MAX_SEQUENCES)
           : has_own_memory ? GPU_SEQUENCES
                            : HOST_SEQUENCES;
}

static size_t tokens_within(const qw_budget *budget) {
    size_t spare = budget->limit_bytes - qw_min(budget->fixed_bytes, budget->limit_bytes);
    return spare / qw_max(budget->token_bytes, 1);
}

static size_t wanted_context(const qw_memory_inputs *in) {
    size_t most = in->weights->shape.context;
    return in->config->context ? qw_min(in->config->context, most) : most;
}

/* What the host holds on any back end. */
static size_t process_bytes(const qw_memory_inputs *in) {
    const qw_shape *shape = &in->weights->shape;
    const qw_backend *b = in->backend;
    size_t queue_bytes = qw_write_queue_bytes(shape, qw_min(in->interval, wanted_context(in)));
    size_t logit_rows = b->has_topk ? 1 : b->max_draft;
    return PROCESS_BYTES + shape->vocab * (BYTES_PER_ID + logit_rows * sizeof(float)) +
           (in->config->cache_disabled ? 0 : queue_bytes);
}

qw_status qw_check_host_weights(const qw_memory_inputs *in, qw_error *err) {
    size_t needed = in->weights->host_bytes + process_bytes(in);
    size_t room = qw_min(in->host.total_bytes, in->host.available_bytes);
    if (!in->weights->host_bytes || needed <= room) return QW_OK;
    return QW_FAIL(err, QW_NO_MEMORY,
                   "the model does not fit the GPU's %s, and keeping its %s on the host needs "
                   "%s there, where %s is %s",
                   qw_format_bytes(in->backend->device_bytes).text,
                   in->weights->shape.experts ? "experts" : "FFNs", qw_format_bytes(needed).text,
                   qw_format_bytes(room).text,
                   room == in->config->memory_limit
                       ? "the limit (--gpu-memory limits the GPU alone)"
                       : "free");
}

static qw_budget host_budget(const qw_memory_inputs *in) {
    const qw_backend *b = in->backend;
    return (qw_budget){
        .limit_bytes = host_limit(in),
        .fixed_bytes = process_bytes(in) + backend_bytes(in),
        .token_bytes = qw_plane_bytes(b, QW_PLANE_ROWS) + KEY_BYTES_PER_TOKEN,
        .max_sequences = max_sequences(in),
        .system_root = "",
    };
}

/* The host's budget or the device's, whichever is tighter. `advice` says how to raise it, or is
 * NULL. */
static qw_budget tighter_budget(const qw_memory_inputs *in, const char **advice) {
    const qw_backend *b = in->backend;
    qw_budget host = host_budget(in);
    qw_budget device = {.limit_bytes = b->device_bytes,
                        .fixed_bytes = backend_bytes(in),
                        .token_bytes = qw_max(qw_plane_bytes(b, QW_PLANE_ROWS), 1),
                        .max_sequences = host.max_sequences,
                        .system_root = b->shares_memory ? host.system_root : NULL};
    bool is_host =
        !b->arena || (b->shares_memory && tokens_within(&host) <= tokens_within(&device));
    *advice = is_host ? NULL : b->limit_advice;
    qw_budget budget = is_host ? host : device;
    if (in->share_bytes) budget.limit_bytes = qw_min(budget.limit_bytes, in->share_bytes);
    return budget;
}

qw_memory_demand qw_demand_of(const qw_memory_inputs *in) {
    const char *advice = NULL;
    qw_budget budget = tighter_budget(in, &advice);
    size_t context = wanted_context(in);
    /* A context that the user asked for is not shortened to keep models together. */
    size_t least = in->config->context ? context : qw_min(context, QW_LONG_CONTEXT);
    bool dedicated = qw_room_of(in).dedicated;
    return (qw_memory_demand){
        .limit_bytes = budget.limit_bytes,
        .least_bytes = budget.fixed_bytes + least * budget.token_bytes,
        .full_bytes = budget.fixed_bytes + context * budget.token_bytes + in->weights->host_bytes,
        .kept_bytes = dedicated ? 0 : in->weights->shape.vocab * BYTES_PER_ID,
        .dedicated = dedicated,
    };
}

size_t qw_context_that_fits(const qw_memory_inputs *in) {
    const char *advice = NULL;
    qw_budget budget = tighter_budget(in, &advice);
    qw_error ignored;
    return qw_budget_fit(&budget, wanted_context(in), &ignored) == QW_OK ? budget.context : 0;
}

qw_status qw_plan_memory(const qw_memory_inputs *in, const char *name, qw_budget *budget,
                         qw_error *err) {
    const qw_weights *weights = in->weights;
    size_t wanted = wanted_context(in);
    if (in->config->context > wanted)
        qw_warn("--ctx-size %zu is beyond the model's %zu tokens", in->config->context, wanted);
    if (in->config->max_num_seqs > QW_MAX_SEQUENCES)
        qw_warn("--max-num-seqs %zu is beyond the limit of %d", in->config->max_num_seqs,
                QW_MAX_SEQUENCES);
    if (wanted < 2)
        return QW_FAIL(err, QW_INVALID, "a context of %zu token holds no prompt with a reply",
                       wanted);
    const char *advice = NULL;
    *budget = tighter_budget(in, &advice);
    bool could_shrink = weights->quantize != QW_QUANTIZE_4 && !weights->prequantized;
    qw_status st = qw_budget_fit(budget, wanted, err);
    if (st != QW_OK)
        qw_error_prefix(err, "%s does not fit%s", name,
                        could_shrink ? " (--quantize 4 takes less)" : "");
    else if (budget->memory_bound)
        qw_warn("the context is %zu tokens and not %zu, because %s %s", budget->context, wanted,
                in->share_bytes ? "its share of the memory is" : "the memory limit is",
                qw_format_bytes(budget->limit_bytes).text);
    if (advice && (st != QW_OK || budget->memory_bound)) qw_warn("%s", advice);
    return st;
}
