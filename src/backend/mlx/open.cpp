/* Choosing MLX's device, and fitting a model into its memory. */
#include <mlx/backend/metal/metal.h>
#include <mlx/memory.h>
#include <sys/utsname.h>

#include <algorithm>

#include "backend/mlx/check.h"
#include "backend/mlx/runner.h"

extern "C" {
#include "base/log.h"
#include "base/units.h"
}

namespace qw::mlx {
namespace {

/* In a batch of 2,048 tokens, each of 256 experts sees about 64. The CPU device gains nothing from
 * a large batch, and builds DeltaNet's graph token by token. */
constexpr size_t GPU_BATCH = 2048;
constexpr size_t MIN_BATCH = 128;
constexpr size_t MIN_SCORE_BYTES = 16 * QW_MIB;
constexpr size_t MAX_SCORE_BYTES = QW_GIB;
/* With a fused kernel for larger calls, only drafts need room for scores at depth. */
constexpr size_t MAX_SCORE_BYTES_IF_FUSED = 256 * QW_MIB;

constexpr char WIRED_LIMIT_ADVICE[] =
    "macOS keeps the rest from the GPU; 'sudo sysctl iogpu.wired_limit_mb=MEGABYTES' gives it more";

/* MLX never frees such a stream, so there is one for each device. */
mx::Stream stream_of(bool gpu) {
    static const mx::Stream CPU = mx::new_thread_unsafe_stream(mx::Device::cpu);
    if (!gpu) return CPU;
    static const mx::Stream GPU = mx::new_thread_unsafe_stream(mx::Device::gpu);
    return GPU;
}

template <class T> T device_fact(const Runner &r, const char *key, T otherwise) {
    const auto &facts = mx::device_info(r.stream.device);
    auto found = facts.find(key);
    const T *value = found == facts.end() ? nullptr : std::get_if<T>(&found->second);
    return value ? *value : otherwise;
}

/* An estimate of a pass's buffers: a layer's activations, the scores of two blocks of attention,
 * and logits in both types. */
size_t estimate_pass_bytes(const Runner &r, size_t batch, size_t score_bytes) {
    const qw_shape &s = *r.shape;
    size_t mixer = qw_max(qw_shape_conv_channels(&s), s.heads * qw_shape_query_stride(&s));
    size_t token_floats = 8 * qw_shape_residual_width(&s) + 6 * mixer + 3 * s.ffn +
                          3 * s.active_experts * (s.hidden + s.expert_ffn);
    return batch * token_floats * r.tensors.type().size() + 2 * score_bytes +
           2 * LOGIT_ROWS * s.vocab * sizeof(float);
}

/* The largest batch whose buffers take at most a quarter of what the weights leave. MLX may keep as
 * much again in its cache of freed buffers. Returns the bytes for attention's scores. */
size_t plan_buffers(Runner &r, size_t limit_bytes) {
    size_t most = r.stats.fuses_attention ? MAX_SCORE_BYTES_IF_FUSED : MAX_SCORE_BYTES;
    size_t weight_bytes = qw_max(r.tensors.bytes(), r.tensors.plan.bytes);
    size_t spare = limit_bytes - qw_min(weight_bytes, limit_bytes);
    size_t score_bytes = std::clamp(r.is_like_gpu ? spare / 32 : 0, MIN_SCORE_BYTES, most);
    r.best_prefill = r.is_like_gpu ? GPU_BATCH : MIN_BATCH;
    while (r.best_prefill > MIN_BATCH &&
           estimate_pass_bytes(r, r.best_prefill, score_bytes) > spare / 4)
        r.best_prefill /= 2;
    /* Rounding depends on where a prompt is cut, so all chunks have one size. */
    r.min_prefill = r.best_prefill;
    r.pass_bytes = estimate_pass_bytes(r, r.best_prefill, score_bytes);
    mx::set_cache_limit(r.pass_bytes);
    /* A pass writes each sequence's new state beside its old one. A commit may write a third, for
     * one sequence at a time. */
    size_t state_bytes = qw_shape_state_bytes(r.shape);
    r.seq_bytes = 2 * state_bytes;
    r.scratch_bytes = weight_bytes - r.tensors.plan.bytes + 2 * r.pass_bytes + state_bytes +
                      KV_GROWTH_ROWS * qw_shape_kv_row_bytes(r.shape);
    return score_bytes;
}

void *stage_piece(qw_weight_arena *arena) {
    return static_cast<Runner *>(arena)->staging.data;
}

qw_status send_piece(qw_weight_arena *arena, size_t offset, size_t bytes, qw_error *err) {
    Runner &r = *static_cast<Runner *>(arena);
    return call_mlx(r, err, [&] {
        r.tensors.receive(r.pool, static_cast<const uint8_t *>(r.staging.data), offset, bytes);
        if (r.tensors.complete()) qw_pages_free(&r.staging);
    });
}

/* Wired memory is never paged out or compressed. MLX wires it through residency sets, which came
 * with macOS 15, whose kernel is Darwin 24. */
void wire_memory(size_t bytes) {
    utsname system;
    if (uname(&system) == 0 && strtol(system.release, nullptr, 10) < 24)
        qw_warn("before macOS 15 the model's memory cannot be wired, so a reply after a pause may "
                "start slowly");
    else
        mx::set_wired_limit(bytes);
}

void describe_runner(Runner &r, bool gpu) {
    r.label = gpu ? device_fact<std::string>(r, "device_name", "GPU") : "CPU device";
    r.ops = &RUNNER_OPS;
    r.name = "mlx";
    r.device_name = r.label.c_str();
    r.shape = &r.tensors.plan.shape;
    r.has_mtp = r.tensors.plan.has_mtp;
    r.has_topk = true;
    r.takes_images = true;
    r.plane_count = qw_list_planes(r.shape, r.has_mtp, r.planes);
    r.page_rows = KV_GROWTH_ROWS;
    r.arena = &r;
    r.stage = stage_piece;
    r.send = send_piece;
    r.shares_memory = true;
    r.max_draft = 16;
    r.max_decode_tokens = LOGIT_ROWS;
    bool metal = gpu && mx::metal::is_available();
    const char *memory_fact = metal ? "max_recommended_working_set_size" : "total_memory";
    r.device_bytes = gpu ? device_fact<size_t>(r, memory_fact, SIZE_MAX) : SIZE_MAX;
    r.limit_advice = metal ? WIRED_LIMIT_ADVICE : nullptr;
}

qw_status prepare_runner(Runner &r, bool gpu, size_t limit_bytes, qw_error *err) {
    use_stream(r.stream);
    describe_runner(r, gpu);
    mx::Dtype attention_type = r.is_like_gpu ? mx::float16 : mx::float32;
    r.stats.fuses_attention =
        can_fuse_attention(r.shape->heads, r.shape->kv_heads, r.shape->head_dim, attention_type);
    size_t usable = qw_min(r.device_bytes, limit_bytes ? limit_bytes : SIZE_MAX);
    Attention attention = {attention_type, r.stats.fuses_attention, plan_buffers(r, usable)};
    size_t needed = r.tensors.plan.bytes + r.scratch_bytes + r.seq_bytes;
    if (needed > r.device_bytes)
        return QW_FAIL(err, QW_NO_MEMORY, "the model needs %s of GPU memory, and the %s has %s%s%s",
                       qw_format_bytes(needed).text, r.device_name,
                       qw_format_bytes(r.device_bytes).text, r.limit_advice ? ": " : "",
                       r.limit_advice ? r.limit_advice : "");
    if (gpu && mx::metal::is_available()) wire_memory(usable);
    /* Past this limit, MLX waits for buffers to come free. */
    if (r.device_bytes != SIZE_MAX) mx::set_memory_limit(usable);
    r.graph.emplace(r.tensors, attention, r.is_like_gpu, r.queue);
    r.blank.resize_kv(r.tensors.plan, 0);
    r.blank.reset_states(r.tensors.plan, r.tensors.type());
    if (r.is_like_gpu)
        QW_TRY(check_device(r.tensors, attention, r.stream, stream_of(false), &r.stats.check_error,
                            err));
    return qw_pages_alloc(QW_PIECE_BYTES, &r.staging, err);
}

} // namespace

} // namespace qw::mlx

const bool qw_mlx_is_built = true;

qw_status qw_mlx_open(const qw_weights *weights, qw_pool *pool, qw_mlx_device device,
                      size_t limit_bytes, qw_backend **out, qw_error *err) {
    using namespace qw::mlx;
    *out = nullptr;
    try {
        MlxLock lock;
        bool gpu = device == QW_MLX_GPU;
        bool is_like_gpu = device != QW_MLX_CPU;
        if (gpu && !mx::is_available(mx::Device::gpu))
            return QW_FAIL(err, QW_NOT_FOUND, "MLX sees no GPU");
        if (weights->shape.quantized_kv)
            return QW_FAIL(err, QW_UNSUPPORTED, "the MLX back end does not have --kv-bits 8");
        QW_TRY(check_layouts(*weights, err));
        qw_coding type = is_like_gpu ? activation_type(*weights) : QW_F32;
        auto runner = std::make_unique<Runner>(*weights, pool, stream_of(gpu), type,
                                               gpu && !mx::metal::is_available());
        runner->is_like_gpu = is_like_gpu;
        QW_TRY(prepare_runner(*runner, gpu, limit_bytes, err));
        *out = runner.release();
        return QW_OK;
    } catch (...) {
        return failure_of_mlx(err);
    }
}
