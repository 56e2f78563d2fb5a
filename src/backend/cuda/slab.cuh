/* slab.cuh: one warp multiplies part of a tile by a pass's tokens. It takes the tile in slabs,
 * which are whole blocks, so copying them needs no knowledge of the layout. */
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

constexpr int LINE_BYTES = 128; /* Bulk copies are fastest to the start of a line. */

/* A warp's ring has its barriers, a sink for a few touches by each lane, and then its slots. */
constexpr int RING_MAX_SLOTS = 8;
constexpr int RING_SINK_OFFSET = LINE_BYTES;
constexpr int RING_SINKS = 3;
constexpr int RING_HEAD_BYTES = RING_SINK_OFFSET + RING_SINKS * 32 * 4;

inline int ring_bytes_for(int slot_bytes) {
    return RING_HEAD_BYTES + div_up(slot_bytes, LINE_BYTES) * LINE_BYTES;
}

/* Streams `bytes` of a tile, or the same bytes of several tiles. Every lane calls every method. */
template <bool SEVERAL> struct SlabRing {
    unsigned memory, end_barrier;
    unsigned barrier, slot; /* The addresses of the next ones. */
    int round = 0;
    const uint8_t *next;
    int slab, bytes, left;
    int later_tiles, gap; /* That is from the end of one tile's bytes to the next's. */

    DEVICE SlabRing(unsigned at, int slots, int slab_bytes, int own_bytes, int tiles = 1,
                    int tile_bytes = 0)
        : memory(at), end_barrier(at + 8 * slots), barrier(at), slot(at + RING_HEAD_BYTES),
          slab(slab_bytes), bytes(own_bytes), left(own_bytes),
          later_tiles(own_bytes > 0 ? tiles - 1 : 0), gap(tile_bytes - own_bytes) {
#pragma unroll 1
        for (; at < end_barrier; at += 8)
            if (lane_id() == 0) init_barrier(at, RUN_ARRIVALS);
        admit_async();
        __syncwarp();
    }

    DEVICE void fill(unsigned to, unsigned its_barrier) {
        int size = min(left, slab);
        copy_run(to, next, size, its_barrier);
        next += size;
        left -= size;
        if (!SEVERAL || left > 0 || later_tiles == 0) return;
        later_tiles--;
        next += gap;
        left = bytes;
    }

    DEVICE void start(const uint8_t *from) {
        next = from;
#pragma unroll 1
        for (unsigned to = slot, at = barrier; at < end_barrier && left > 0; to += slab, at += 8)
            fill(to, at);
    }

    /* Returns the address of the next slab. */
    DEVICE unsigned await() const {
        await_barrier(barrier, round);
        return slot;
    }

    DEVICE void refill() {
        if (left > 0) {
            __syncwarp();
            fill(slot, barrier);
        }
        slot += slab;
        if ((barrier += 8) < end_barrier) return;
        barrier = memory;
        slot = memory + RING_HEAD_BYTES;
        round ^= 1;
    }
};

/* A round of units shares the eight columns of the tensor core's B operand. A column has one piece
 * of the input, as narrow as the coding's scales can be. The codes go in unscaled, and each lane
 * ends up with the sums of two pieces, so a round costs it only two scales. */
template <class C, class S> struct Round {
    static constexpr bool BY_GROUPS = C::BITS == 4 || C::BITS == 5 || C::ID == QW_INT8 ||
                                      C::INDEXED || (C::ID == QW_INT2 && S::CENTRED);
    static constexpr int PIECES =
        BY_GROUPS && !qw_scaling_splits_groups(S::ID) ? 2 : 4; /* Per unit. */
    static constexpr int UNITS = C::INTEGER ? 8 / PIECES : 1;
    static constexpr int TOGETHER = C::INTEGER && C::BITS <= 4 ? 2 : 1;
    static constexpr int SLAB_UNITS = slab_units(C::ID);
    /* A lane takes a line of each group and not a span of the unit, which spreads 4-bit codes over
     * the banks. With spans, a column has zeros in the lanes that lie outside its piece. */
    static constexpr bool BY_LINES = C::BITS == 4 && PIECES == 2;
    /* 0 where it varies. */
    static constexpr int BLOCK_SHIFT = qw_scaling_is_nested(S::ID)                            ? 8
                                       : S::ID == QW_SCALED_E4M3_16                           ? 6
                                       : S::ID == QW_UNSCALED || (S::CENTRED && C::BITS >= 4) ? 5
                                                                                              : 0;

    Tiles m;
    const uint4 *input;
    unsigned codes_offset;
    int span, pair;

    /* The more of the layout is a constant here, the shorter a round gets. */
    DEVICE Round(const Tiles &matrix, int block_shift, const qw_half *row, int lane)
        : m(matrix), span(lane % 4), pair(lane / 4) {
        m.block_shift = BLOCK_SHIFT ? BLOCK_SHIFT : block_shift;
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
            codes.load(at(2 * unit), span % 2, pair);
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
            if (mine) dots[j] = BY_LINES ? join_steps(sums, j % 2, j) : sums[0][j];
    }

    /* Adds the products of a piece's two steps. INT4's high nibbles were 16 times too large. */
    static DEVICE float join_steps(const float (&sums)[4][4], int piece, int at) {
        return fmaf(sums[2 * piece + 1][at], C::ID == QW_INT4 ? 1.0F / 16 : 1, sums[2 * piece][at]);
    }

    /* In the order in which lane_sum adds a single token's. */
    static DEVICE float2 sum_units(float2 (&totals)[UNITS]) {
#pragma unroll
        for (int gap = 1; gap < UNITS; gap *= 2)
#pragma unroll
            for (int i = 0; i < UNITS; i += 2 * gap)
                totals[i] = {totals[i].x + totals[i + gap].x, totals[i].y + totals[i + gap].y};
        return totals[0];
    }

    /* The lane's share of its column, if `present`; `units` moves it along the input. */
    DEVICE void load_inputs(uint4 (&inputs)[2], int units, bool present) const {
        inputs[0] = inputs[1] = {};
        if (present && (BY_LINES || pair % PIECES == span * PIECES / 4))
            for (int i = 0; i < (BY_LINES ? 1 : 2); i++) inputs[i] = __ldca(input + units * 8 + i);
    }

    /* For the lane's two pieces, in this unit of the slab. */
    DEVICE void load_spans(Span (&spans)[2], unsigned slab, int unit) const {
        unsigned col = unit * UNIT_COLS + 2 * span % PIECES * 16;
#pragma unroll
        for (int j = 0; j < 2; j++, col |= UNIT_COLS / PIECES)
            spans[j] =
                j && m.block_shift > 5 && S::ID < QW_NESTED_CENTRED_32
                    ? spans[0]
                    : load_span<S>(SharedBytes<false>{slab, header_offset(m, col)}, col, pair);
    }

    static DEVICE void sum_pieces(float (&sums)[4], const uint4 (&inputs)[2]) {
        constexpr unsigned ONES = 0x3c003c00;
#pragma unroll
        for (int step = 0; step < (BY_LINES ? 2 : 4 * C::INTEGER); step++)
            multiply(sums, {ONES, ONES, ONES, ONES}, inputs, step);
    }

    static DEVICE void add_pieces(float2 &total, const Span (&spans)[2], const float (&dots)[4],
                                  const float (&input_sums)[4]) {
#pragma unroll
        for (int j = 0; j < 2; j++) {
            auto add = [&](float scale, float dot, float sum) {
                if (!S::CENTRE) return fmaf(scale * Codes<C>::RAW_UNIT, dot, sum);
                return fmaf(scale, fmaf(dot, Codes<C>::RAW_UNIT, -S::CENTRE * input_sums[j]), sum);
            };
            total = {add(spans[j].scale.x, dots[j], total.x),
                     add(spans[j].scale.y, dots[2 + j], total.y)};
            if (!S::CENTRED && C::INTEGER)
                total = {fmaf(spans[j].offset.x, input_sums[j], total.x),
                         fmaf(spans[j].offset.y, input_sums[j], total.y)};
        }
    }

    /* The round from unit `first` of a slab that has `count`, and that starts at the row's
     * `origin`. Units past the end meet inputs of zero. */
    DEVICE void add_to(float2 &total, unsigned slab, int origin, int first, int count) const {
        uint4 inputs[2];
        load_inputs(inputs, origin + first,
                    first + pair / PIECES < count && (BY_LINES || pair < UNITS * PIECES));
        Span spans[2];
        load_spans(spans, slab, min(first + 2 * span / PIECES, count - 1));
        float dots[4] = {};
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
        /* This comes last, so that unpacking does not wait for the inputs. */
        float input_sums[4] = {};
        sum_pieces(input_sums, inputs);
        add_pieces(total, spans, dots, input_sums);
    }
};

/* The two ways to multiply several tokens. Both keep apart in one lane what a single token sums in
 * different lanes, so the order is the same.
 *
 * For codes that come BY_LINES, each column is a token, and each product belongs to one piece. */
template <class C, class S> struct TokenColumns : Round<C, S> {
    using R = Round<C, S>;

    int last_unit;
    float2 totals[2][R::UNITS] = {}; /* For the lane's two tokens. */
    uint4 inputs[2];                 /* The next unit's pieces, loaded early. */

    /* For the row's units from `first` up to `end`. Spare columns repeat the last token. */
    DEVICE TokenColumns(const R &round, int tokens, int first, int end)
        : R(round), last_unit(end - 1) {
        R::input += min(R::pair, tokens - 1) * R::m.units * 8 - R::pair * 4;
        load(first);
    }

    DEVICE void load(int unit) {
#pragma unroll
        for (int piece = 0; piece < 2; piece++)
            inputs[piece] = __ldca(R::input + min(unit, last_unit) * 8 + piece * 4);
    }

    DEVICE void add_unit(unsigned slab, int origin, int unit) {
        Codes<C> codes = R::load_codes(slab, unit);
        Span spans[2];
        R::load_spans(spans, slab, unit);
        float sums[4][4] = {};
        float input_sums[2][4] = {};
#pragma unroll
        for (int step = 0; step < 4; step++) {
            Fragment a;
            codes.raw_fragment(step, 0, a);
            uint4 piece[2] = {inputs[step / 2]};
            R::multiply(sums[step], a, piece, step);
            if (step % 2) R::sum_pieces(input_sums[step / 2], piece);
        }
        load(origin + unit + 1);
#pragma unroll
        for (int token = 0; token < 2; token++) {
            float dots[4];
#pragma unroll
            for (int j = 0; j < 4; j++) dots[j] = R::join_steps(sums, j % 2, j / 2 * 2 + token);
            R::add_pieces(totals[token][unit], spans, dots,
                          {input_sums[0][token], input_sums[1][token]});
        }
    }

    DEVICE void add(unsigned slab, int origin, int, int count) {
#pragma unroll
        for (int unit = 0; unit < R::UNITS; unit++)
            if (unit < count) add_unit(slab, origin, unit);
    }

    /* To [token][row] in shared memory. */
    DEVICE void store(unsigned sums) {
#pragma unroll
        for (int token = 0; token < 2; token++)
            store_shared(sums + 4 * ((2 * R::span + token) * QW_TILE_ROWS + 2 * R::pair),
                         R::sum_units(totals[token]));
    }
};

/* For other codes, the columns hold the pieces of one unit for a set of tokens. */
template <class C, class S, int TOKENS> struct TokenSets : Round<C, S> {
    using R = Round<C, S>;
    static constexpr int SET_TOKENS = 8 / R::PIECES;
    static constexpr int SETS = TOKENS / SET_TOKENS;

    int tokens;
    float2 totals[SETS][R::UNITS] = {};

    DEVICE TokenSets(const R &round, int count, int, int) : R(round), tokens(count) {
        R::input += R::pair / R::PIECES * (R::m.units - 1) * 8;
    }

    DEVICE void add_unit(unsigned slab, int origin, int unit) {
        Codes<C> codes = R::load_codes(slab, unit);
        Span spans[2];
        R::load_spans(spans, slab, unit);
#pragma unroll
        for (int set = 0; set < SETS; set++) {
            if (set > 0 && set * SET_TOKENS >= tokens) break;
            uint4 inputs[2];
            R::load_inputs(inputs, set * SET_TOKENS * R::m.units + origin + unit,
                           set * SET_TOKENS + R::pair / R::PIECES < tokens);
            float dots[4];
            float input_sums[4] = {};
            R::sum_pieces(input_sums, inputs);
            R::dot_unit(dots, codes, inputs, true);
            R::add_pieces(totals[set][0], spans, dots, input_sums);
        }
    }

    /* The loop is too long to unroll, so the totals take turns in the first place. */
    DEVICE void add(unsigned slab, int origin, int first, int count) {
#pragma unroll 1
        for (int unit = first; unit < first + R::UNITS; unit++) {
            if (unit < count) add_unit(slab, origin, unit);
#pragma unroll
            for (auto &own : totals) {
                float2 done = own[0];
#pragma unroll
                for (int i = 0; i < R::UNITS; i++) own[i] = i + 1 < R::UNITS ? own[i + 1] : done;
            }
        }
    }

    /* To [token][row] in shared memory. */
    DEVICE void store(unsigned sums) {
#pragma unroll
        for (int set = 0; set < SETS; set++) {
            float2(&own)[R::UNITS] = totals[set];
#pragma unroll
            for (float2 &total : own)
                total = {lane_sum(total.x, 1, R::PIECES / 2), lane_sum(total.y, 1, R::PIECES / 2)};
            float2 rows = R::sum_units(own);
            int token = set * SET_TOKENS + 2 * R::span / R::PIECES;
            if (2 * R::span % R::PIECES == 0)
                store_shared(sums + 4 * (token * QW_TILE_ROWS + 2 * R::pair), rows);
        }
    }
};

} // namespace qw
