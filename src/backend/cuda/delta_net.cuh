/* delta_net.cuh: what both phases of Gated DeltaNet share. */
#pragma once
#include "backend/cuda/device.cuh"

namespace qw {

constexpr int DIM = QW_DELTA_DIM;
constexpr float KEY_EPS = 1e-6F;
constexpr float QUERY_SCALE = 0.08838834764F; /* 1 / sqrt(128) */

__host__ DEVICE int channel_heads(const DeltaNet &d) {
    return 2 * d.key_heads + d.value_heads;
}

DEVICE int key_head_of(const DeltaNet &d, int head) {
    return d.cycles_key_heads ? head % d.key_heads : head * d.key_heads / d.value_heads;
}

/* The raw inputs of the span's token `token`, which may be -3 to -1. */
DEVICE float *history_of(const DeltaNet &d, const Cursor &cursor, int token) {
    return cursor.memory + d.history + cursor.slot_of(token) * channel_heads(d) * DIM;
}

/* The state's decay and the write's strength. */
DEVICE float2 gates_of(float a, float b, float decay) {
    return {__expf(decay * (a > 20 ? a : log1pf(__expf(a)))), sigmoid(b)};
}

} // namespace qw
