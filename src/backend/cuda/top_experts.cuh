/* top_experts.cuh: one warp picks a token's experts. */
#pragma once
#include "backend/cuda/device.cuh"

namespace qw {

struct Choice {
    int expert;
    float share;
};

/* Lane i gets the i-th best of the `wanted` best, with its score in place of a share.
 *
 * A score's last 9 bits give way to the expert's id, which makes a round one reduction. What is
 * left is finer than the binary16 inputs that the score came from. */
template <int PER_LANE> DEVICE Choice choose_among(const float *scores, int experts, int wanted) {
    constexpr unsigned ID_MASK = QW_MAX_EXPERTS - 1;
    unsigned keys[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i += 4) {
        int first = i * 32 + 4 * lane_id(); /* A row of scores has whole quads. */
        uint4 quad =
            first < experts ? __ldcg(reinterpret_cast<const uint4 *>(scores + first)) : uint4{};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            unsigned bits = (&quad.x)[j];
            /* Ascending from the best score, and then from the lowest id. */
            unsigned order = bits >> 31 ? bits : bits ^ 0x7fffffff;
            keys[i + j] = first + j < experts ? (order & ~ID_MASK) | (first + j) : ~0U;
        }
    }
    unsigned mine = 0;
#pragma unroll 1
    for (unsigned round = 0, least = 0; round < wanted; round++) {
        unsigned gaps[2] = {~0U, ~0U}; /* Keys that were taken wrap around, past all others. */
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) gaps[i % 2] = min(gaps[i % 2], keys[i] - least);
        least += __reduce_min_sync(ALL_LANES, min(gaps[0], gaps[1]));
        if (round == lane_id()) mine = least;
        least++;
    }
    return {int(mine & ID_MASK), __uint_as_float(mine >> 31 ? mine : mine ^ 0x7fffffff)};
}

/* From the scores that the lanes got to a softmax over them. */
DEVICE float share_of(Choice choice, int wanted) {
    float weight = __expf(choice.share - __shfl_sync(ALL_LANES, choice.share, 0));
    if (lane_id() >= wanted) weight = 0;
    return __fdividef(weight, lane_sum(weight, 1, 16));
}

DEVICE Choice choose_experts(const float *scores, int experts, int wanted) {
    return experts <= 256 ? choose_among<8>(scores, experts, wanted)
                          : choose_among<QW_MAX_EXPERTS / 32>(scores, experts, wanted);
}

} // namespace qw
