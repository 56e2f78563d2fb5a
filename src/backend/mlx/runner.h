/* runner.h: the MLX back end's state, which all its operations share. */
#pragma once
#include "backend/mlx/graph.h"
#include "backend/mlx/lock.h"

extern "C" {
#include "backend/mlx/stats.h"
}

namespace qw::mlx {

/* KV grows by this many rows. Each growth copies it, so growths must be rare. */
constexpr size_t KV_GROWTH_ROWS = 1024;
/* Rows of logits that are computed at once. It also limits a batch of decode spans. */
constexpr size_t LOGIT_ROWS = 32;

struct Handle : qw_seq {
    Sequence sequence;
};

inline Handle &handle_of(qw_seq *seq) {
    return *static_cast<Handle *>(seq);
}

/* The leading layers of a sequence's next pass, run on its likeliest token. The device works on
 * them while the host samples. They are used if it picks that token, and change no bit either way.
 */
struct Lookahead {
    const qw_seq *seq;
    array token, residual;
    std::vector<DeltaState> states;
};

/* What is needed to commit a draft. */
struct Draft {
    size_t count;
    std::vector<DeltaState> after; /* The states after all its tokens. */
    Record record;
    std::optional<array> residual; /* The last layer's output for the whole batch. */
    size_t first_token;            /* In that batch. */
};

struct Runner : qw_backend, qw_weight_arena {
    Runner(const qw_weights &weights, qw_pool *threads, mx::Stream on, qw_coding type,
           bool device_memory)
        : qw_backend{}, qw_weight_arena{}, pool(threads), stream(on),
          tensors(weights, type, device_memory) {}
    Runner(const Runner &) = delete;
    ~Runner() {
        qw_pages_free(&staging);
    }

    qw_pool *pool;
    mx::Stream stream;
    bool is_like_gpu = false; /* It has 16-bit types, compiled kernels and the start-up check. */
    size_t pass_bytes = 0;    /* An estimate of the largest pass's buffers. */
    std::string label;
    qw_pages staging = {}; /* While the weights load. */
    Tensors tensors;
    Queue queue;
    std::optional<Graph> graph;
    Sequence blank; /* No rows and a zero state. New sequences share its arrays. */
    std::optional<Lookahead> lookahead;
    std::unordered_map<const qw_seq *, Draft> drafts;
    std::optional<array> decode_logits;                    /* Of the last run's decode spans. */
    std::unordered_map<const qw_seq *, size_t> logit_rows; /* Each span's first wanted row. */
    qw_mlx_stats stats = {};
};

inline Runner &runner_of(qw_backend *backend) {
    return *static_cast<Runner *>(backend);
}

/* Thrown for a failure of our own inside call_mlx. */
struct Failure {
    qw_status status;
    qw_error error;
};

/* Describes the exception that is being handled. */
inline qw_status failure_of_mlx(qw_error *err) {
    try {
        throw;
    } catch (const Failure &failure) {
        *err = failure.error;
        return failure.status;
    } catch (const std::bad_alloc &) {
        return QW_FAIL(err, QW_NO_MEMORY, "MLX ran out of memory");
    } catch (const std::exception &e) {
        /* Its allocators throw plain runtime errors, and name themselves. */
        bool memory = strstr(e.what(), "malloc]") || strstr(e.what(), "out of memory");
        return QW_FAIL(err, memory ? QW_NO_MEMORY : QW_IO, "MLX failed: %s", e.what());
    } catch (...) {
        return QW_FAIL(err, QW_IO, "MLX failed without saying why");
    }
}

/* Calls into MLX on the runner's stream, and turns an exception into a status. */
template <class Fn> qw_status call_mlx(Runner &runner, qw_error *err, Fn fn) {
    try {
        MlxLock lock;
        use_stream(runner.stream);
        fn();
        return QW_OK;
    } catch (...) {
        return failure_of_mlx(err);
    }
}

/* run.cpp: the operations that compute. */
qw_status run_spans(qw_backend *backend, const qw_span *spans, size_t count, qw_error *err);
qw_status commit_draft(qw_backend *backend, qw_seq *seq, size_t count, qw_error *err);
qw_status fetch_logits(qw_backend *backend, qw_seq *seq, size_t row, float *logits, qw_error *err);
qw_status run_guesses(qw_backend *backend, const qw_guess *guesses, size_t count, qw_error *err);

/* ops.cpp */
extern const qw_backend_ops RUNNER_OPS;

} // namespace qw::mlx
