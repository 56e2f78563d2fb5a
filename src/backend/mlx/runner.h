/* runner.h: the MLX back end's state, shared by open.cpp and ops.cpp. */
#pragma once
#include "backend/mlx/graph.h"

extern "C" {
#include "backend/mlx/stats.h"
}

namespace qw::mlx {

/* KV grows by this many rows. Each growth copies it, so a step is long. */
constexpr size_t KV_STEP = 1024;
/* Rows of logits that are computed at once. */
constexpr size_t LOGIT_ROWS = 32;

/* The graph of a step, which does not need to know its token until it is evaluated. */
struct Step {
    array token;
    Sequence after;
    array logits, normalizer;
};

/* What verify leaves for commit. */
struct Draft {
    size_t count;
    std::vector<DeltaState> after;
    std::vector<DeltaInputs> inputs;
    std::optional<array> residual;
};

struct Runner : qw_backend, qw_weight_arena {
    Runner(const qw_weights &weights, qw_pool *threads, mx::Stream on, qw_coding type)
        : qw_backend{}, qw_weight_arena{}, pool(threads), stream(on), tensors(weights, type) {}
    Runner(const Runner &) = delete;
    ~Runner() {
        qw_pages_free(&staging);
    }

    qw_pool *pool;
    mx::Stream stream;
    std::string label;
    qw_pages staging = {}; /* While the weights load. */
    Tensors tensors;
    std::optional<Graph> graph;
    Sequence sequence;
    std::optional<Step> next_step; /* Built while the device ran the one before. */
    std::optional<array> step_row;
    std::optional<Draft> draft;
    qw_mlx_stats stats = {};
};

extern const qw_backend_ops RUNNER_OPS;
extern const qw_mtp_ops RUNNER_MTP;

/* MLX's default streams belong to a thread, and a back end passes between threads. */
inline void use_stream(mx::Stream stream) {
    mx::set_default_device(stream.device);
    mx::set_default_stream(stream);
}

/* Describes the exception that is being handled. */
qw_status failure_of_mlx(qw_error *err);

/* Every way into MLX leads through here. */
template <class Fn> qw_status guarded(Runner &runner, qw_error *err, Fn fn) {
    try {
        use_stream(runner.stream);
        fn();
        return QW_OK;
    } catch (...) {
        return failure_of_mlx(err);
    }
}

/* Runs the operations that matter most on small inputs, as the back end will and in f32 on `cpu`.
 * Warns of each that differs, and returns the largest relative error. */
double compare_devices(const Runner &runner, mx::Dtype attention_type, mx::Stream cpu);

} // namespace qw::mlx
