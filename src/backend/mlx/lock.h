/* lock.h: MLX's streams are not thread-safe, and all back ends in a process share them. */
#pragma once
#include <condition_variable>
#include <mutex>

namespace qw::mlx {

/* Holds the process's one lock. Threads get it in the order of asking, so that a model which
 * decodes without a pause cannot starve another. */
class MlxLock {
  public:
    MlxLock() {
        std::unique_lock guard(mutex);
        size_t ticket = issued++;
        changed.wait(guard, [=] { return served == ticket; });
    }
    MlxLock(const MlxLock &) = delete;
    ~MlxLock() {
        std::lock_guard guard(mutex);
        served++;
        changed.notify_all();
    }

  private:
    static inline std::mutex mutex;
    static inline std::condition_variable changed;
    static inline size_t issued = 0, served = 0;
};

} // namespace qw::mlx
