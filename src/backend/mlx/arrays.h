/* arrays.h: MLX's names, and the helpers for its arrays that every file here uses. */
#pragma once
#include <mlx/ops.h>

#include <cstring>
#include <optional>
#include <vector>

extern "C" {
#include "backend/token_log.h"
}

namespace qw::mlx {

namespace mx = ::mlx::core;
using mx::array;
using Arrays = std::vector<array>;

/* MLX's default streams belong to a thread, and a back end passes between threads. */
inline void use_stream(mx::Stream stream) {
    mx::set_default_device(stream.device);
    mx::set_default_stream(stream);
}

/* Not initialised. The host may write to it while no running graph reads it. */
inline array allocate(mx::Shape shape, mx::Dtype type) {
    size_t bytes = type.size();
    for (int size : shape) bytes *= size_t(size);
    mx::allocator::Data data = mx::allocator::malloc(bytes);
    if (!data.buffer().ptr()) throw std::bad_alloc();
    return array(std::move(data), std::move(shape), type);
}

/* The indices [first, end) of one axis. */
inline array cut(const array &x, size_t axis, int first, int end) {
    if (first == 0 && end == x.shape()[axis]) return x;
    mx::Shape starts(x.ndim(), 0);
    mx::Shape ends = x.shape();
    starts[axis] = first;
    ends[axis] = end;
    return mx::slice(x, std::move(starts), std::move(ends));
}

inline array to_f32(const array &x) {
    return mx::astype(x, mx::float32);
}

/* Runs fn(task) for each task below `count`. It must not throw. */
template <class Fn> void run_tasks(qw_pool *pool, size_t count, Fn fn) {
    qw_pool_run(
        pool, count,
        [](void *context, size_t task, size_t) { (*static_cast<Fn *>(context))(task); }, &fn);
}

} // namespace qw::mlx
