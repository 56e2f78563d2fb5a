/* queue.h: sends work to the device, and measures how long the device waits for it. */
#pragma once
#include <mlx/transforms.h>

#include "backend/mlx/arrays.h"

extern "C" {
#include "base/clock.h"
}

namespace qw::mlx {

class Queue {
  public:
    /* The first output must be new, and should be small: it is kept until the next call. */
    void submit(Arrays outputs) {
        bool is_idle = !newest || newest->is_available();
        newest = outputs[0];
        mx::async_eval(std::move(outputs));
        double now = qw_now();
        if (is_idle) idle += now - busy_at;
        busy_at = now;
    }

    void wait(Arrays outputs) {
        mx::eval(std::move(outputs));
        busy_at = qw_now();
    }

    /* When a submission finds the device idle, all the time since it was last known to have work
     * is counted. */
    double idle_seconds() const {
        return idle;
    }

  private:
    std::optional<array> newest;
    double busy_at = qw_now(), idle = 0;
};

} // namespace qw::mlx
