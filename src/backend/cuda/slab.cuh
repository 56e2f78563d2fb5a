/* slab.cuh: one warp multiplies part of a tile by one token. It takes the tile in slabs, which are
 * whole blocks, so copying them needs no knowledge of the layout. */
#pragma once
#include "backend/cuda/unpack.cuh"

namespace qw {

__host__ DEVICE constexpr int slab_units(qw_coding coding) {
    return coding >= QW_FP8 ? QW_NESTED_COLS / UNIT_COLS : 1;
}

__host__ DEVICE int bytes_before(const Tiles &m, int unit) {
    return (unit * UNIT_COLS >> m.block_shift) * m.block_bytes;
}

__host__ DEVICE int slab_bytes(const Tiles &m) {
    return bytes_before(m, slab_units(m.coding));
}

DEVICE void warm_cache(const uint8_t *data, unsigned bytes) {
    if (threadIdx.x == 0) prefetch_run(data, bytes);
}

#if __CUDA_ARCH__ >= 900
constexpr int RUN_ARRIVALS = 1;

DEVICE void copy_run(unsigned to, const uint8_t *from, int bytes, unsigned barrier) {
    copy_in_bulk(to, from, bytes, barrier);
}
#else
constexpr int RUN_ARRIVALS = 32;

DEVICE void copy_run(unsigned to, const uint8_t *from, int bytes, unsigned barrier) {
    for (int at = 16 * lane_id(); at < bytes; at += 512) copy_async(to + at, from + at);
    arrive_after_copies(barrier);
}
#endif

/* A warp's own: barriers, a sink for three touches by each lane, then slots. Every lane calls every
 * method. */
struct SlabRing {
    static constexpr int MAX_SLOTS = 8;
    static constexpr int SINK_OFFSET = 8 * MAX_SLOTS;
    static constexpr int HEAD_BYTES = SINK_OFFSET + 3 * 32 * 4;

    unsigned barriers;
    const uint8_t *next;
    int left, slab; /* Bytes. */
    int slots, slot, round;

    DEVICE explicit SlabRing(unsigned memory) : barriers(memory), slots(0), slot(0), round(0) {
        if (lane_id() < MAX_SLOTS) init_barrier(barriers + 8 * lane_id(), RUN_ARRIVALS);
        admit_async();
        __syncwarp();
    }

    DEVICE void fill(int index) {
        if (left <= 0) return;
        copy_run(barriers + HEAD_BYTES + index * slab, next, min(left, slab), barriers + 8 * index);
        next += slab;
        left -= slab;
    }

    DEVICE void start(const Tiles &m, const uint8_t *tile, int first, int end, int ring_bytes) {
        next = tile + bytes_before(m, first);
        left = bytes_before(m, end) - bytes_before(m, first);
        slab = slab_bytes(m);
#pragma unroll 1
        while (slots < MAX_SLOTS && left > 0 && HEAD_BYTES + slots * slab + slab <= ring_bytes)
            fill(slots++);
    }

    /* Returns the address of the next slab. */
    DEVICE unsigned await() const {
        await_barrier(barriers + 8 * slot, round);
        return barriers + HEAD_BYTES + slot * slab;
    }

    DEVICE void refill() {
        __syncwarp();
        fill(slot);
        if (++slot < slots) return;
        slot = 0;
        round ^= 1;
    }
};

/* A round of units shares the eight columns of the tensor core's B operand. A column has one piece
 * of the input, as narrow as the coding's scales can be. The codes go in unscaled, and each lane
 * ends up with the sums of two pieces, so a round costs it only two scales. */
template <class C, class S> struct Round {
    static constexpr int PIECES =
        C::BITS == 4 || C::BITS == 5 || C::ID == QW_INT8 ? 2 : 4; /* Per unit. */
    static constexpr int UNITS = C::INTEGER ? 8 / PIECES : 1;
    static constexpr int TOGETHER = C::INTEGER && C::BITS <= 4 ? 2 : 1;
    static constexpr int SLAB_UNITS = slab_units(C::ID);
    /* A lane takes a line of each group and not a span of the unit, which spreads 4-bit codes over
     * the banks. With spans, a column has zeros in the lanes that lie outside its piece. */
    static constexpr bool BY_LINES = C::BITS == 4;

    Tiles m;
    const uint4 *input;
    unsigned codes_offset;
    int span, pair;

    /* The more of the layout is a constant here, the shorter a round gets. */
    DEVICE Round(const Tiles &matrix, int block_shift, const qw_half *row, int lane)
        : m(matrix), span(lane % 4), pair(lane / 4) {
        m.block_shift = S::ID >= QW_NESTED_CENTRED_32                 ? 8
                        : S::ID == QW_CENTRED || S::ID == QW_UNSCALED ? 5
                                                                      : block_shift;
        m.header_bytes = qw_header_bytes(S::ID);
        m.block_bytes = m.header_bytes + (C::GROUP_BYTES << (m.block_shift - 5));
        input =
            reinterpret_cast<const uint4 *>(row) + (BY_LINES ? lane : pair / PIECES * 8 + span * 2);
        codes_offset = BY_LINES
                           ? m.header_bytes + span * 64 + pair * 8
                           : group_offset<C>(m, span / 2 * 32) + Codes<C>::start(span % 2, pair);
    }

    DEVICE Codes<C> load_codes(unsigned slab, int unit) const {
        auto at = [&](int group) {
            return SharedBytes<false>{slab + codes_offset +
                                          (group * QW_GROUP_COLS >> m.block_shift) * m.header_bytes,
                                      unsigned(group * C::GROUP_BYTES)};
        };
        Codes<C> codes;
        if constexpr (BY_LINES)
            codes = {
                {at(2 * unit).template get<uint2>(0), at(2 * unit + 1).template get<uint2>(0)}};
        else
            codes.load(at(2 * unit), span % 2);
        return codes;
    }

    static DEVICE void multiply(float (&sums)[4], const Fragment &a, const uint4 (&inputs)[2],
                                int step) {
        uint4 x = inputs[BY_LINES ? 0 : step / 2];
        mma(sums, a, step % 2 ? x.z : x.x, step % 2 ? x.w : x.y);
    }

    /* Each of the lane's two rows by each of its two pieces, in raw units, if they are in this
     * unit. */
    DEVICE void dot_unit(float (&dots)[4], const Codes<C> &codes, const uint4 (&inputs)[2],
                         bool mine) const {
        float sums[4][4] = {};
#pragma unroll
        for (int step = 0; step < 4; step++) {
            Fragment a;
            codes.raw_fragment(step, span % 2, a);
            multiply(sums[BY_LINES ? step : 0], a, inputs, step);
        }
#pragma unroll
        for (int j = 0; j < 4; j++)
            if (mine)
                dots[j] = BY_LINES ? fmaf(sums[j % 2 * 2 + 1][j], C::ID == QW_INT4 ? 1.0F / 16 : 1,
                                          sums[j % 2 * 2][j])
                                   : sums[0][j];
    }

    /* The round from unit `first` of a slab that has `count`, and that starts at the row's
     * `origin`. Units past the end meet inputs of zero. */
    DEVICE void add_to(float2 &total, unsigned slab, int origin, int first, int count) const {
        uint4 inputs[2] = {};
        if (first + pair / PIECES < count &&
            (BY_LINES || (pair < UNITS * PIECES && pair % PIECES == span * PIECES / 4)))
            for (int i = 0; i < (BY_LINES ? 1 : 2); i++)
                inputs[i] = __ldca(input + (origin + first) * 8 + i);
        Span spans[2];
        unsigned col =
            min(first + 2 * span / PIECES, count - 1) * UNIT_COLS + 2 * span % PIECES * 16;
#pragma unroll
        for (int j = 0; j < 2; j++, col |= UNIT_COLS / PIECES)
            spans[j] =
                j && m.block_shift > 5 && S::ID < QW_NESTED_CENTRED_32
                    ? spans[0]
                    : load_span<S::ID>(SharedBytes<false>{slab, header_offset(m, col)}, col, pair);
        constexpr unsigned ONES = 0x3c003c00;
        float dots[4] = {};
        float input_sums[4] = {};
#pragma unroll
        for (int step = 0; step < (BY_LINES ? 2 : 4 * C::INTEGER); step++)
            multiply(input_sums, {ONES, ONES, ONES, ONES}, inputs, step);
            /* Unrolled in full, the compiler unpacks every unit first, and spills. */
#pragma unroll 1
        for (int i = 0; i < UNITS; i += TOGETHER) {
            Codes<C> codes[TOGETHER];
#pragma unroll
            for (int j = 0; j < TOGETHER; j++) codes[j] = load_codes(slab, (first + i + j) & 3);
#pragma unroll
            for (int j = 0; j < TOGETHER; j++)
                dot_unit(dots, codes[j], inputs, i + j == 2 * span / PIECES);
        }
#pragma unroll
        for (int j = 0; j < 2; j++) {
            float shift = S::CENTRE ? -S::CENTRE * input_sums[j] : -0.0F;
            total.x = fmaf(spans[j].scale.x, fmaf(dots[j], Codes<C>::RAW_UNIT, shift), total.x);
            total.y = fmaf(spans[j].scale.y, fmaf(dots[2 + j], Codes<C>::RAW_UNIT, shift), total.y);
            if (!S::CENTRED && C::INTEGER)
                total = {fmaf(spans[j].offset.x, input_sums[j], total.x),
                         fmaf(spans[j].offset.y, input_sums[j], total.y)};
        }
    }
};

} // namespace qw
