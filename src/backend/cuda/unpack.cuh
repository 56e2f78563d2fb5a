/* unpack.cuh: from layout.h's tiles to tensor-core fragments, for every layout.
 *
 * A warp takes a unit of 16 rows by 64 columns. Lane 4 g + t has rows 2 g and 2 g + 1 and span t,
 * which is 16 columns, so it needs one scale and offset per row whatever the scaling. Its four
 * quads are the four k-steps of a 16 by 16 A operand, whose rows g and g + 8 are the lane's two. */
#pragma once
#include <type_traits>

#include "backend/cuda/device.cuh"
#include "model/codebook.h"

namespace qw {

template <qw_coding CODING> struct Coding {
    static constexpr qw_coding ID = CODING;
    static constexpr bool INTEGER = CODING >= QW_INT2;
    static constexpr bool TABLE = CODING == QW_TABLE4 || CODING == QW_FP4;
    static constexpr bool INDEXED = CODING > QW_FP4; /* It has signs and indices, and no planes. */
    static constexpr int BITS = INDEXED ? 0 : qw_coding_bits(CODING);
    static constexpr int LOW_BITS = BITS >= 8 ? BITS : BITS >= 4 ? 4 : 2;
    static constexpr int HIGH_BITS = BITS - LOW_BITS;
    static constexpr int GROUP_BYTES = qw_group_bytes(CODING);
};

template <class Body> DEVICE void with_coding(qw_coding coding, Body body) {
    if (coding == QW_INT4) return body(Coding<QW_INT4>{});
    switch (coding) {
    case QW_F32: return body(Coding<QW_F32>{});
    case QW_F16: return body(Coding<QW_F16>{});
    case QW_BF16: return body(Coding<QW_BF16>{});
    case QW_FP8: return body(Coding<QW_FP8>{});
    case QW_INT2: return body(Coding<QW_INT2>{});
    case QW_INT3: return body(Coding<QW_INT3>{});
    case QW_INT5: return body(Coding<QW_INT5>{});
    case QW_INT6: return body(Coding<QW_INT6>{});
    case QW_INT8: return body(Coding<QW_INT8>{});
    case QW_FP4: return body(Coding<QW_FP4>{});
    case QW_SIGNS: return body(Coding<QW_SIGNS>{});
    case QW_TRITS: return body(Coding<QW_TRITS>{});
    case QW_IQ1: return body(Coding<QW_IQ1>{});
    case QW_IQ2_XXS: return body(Coding<QW_IQ2_XXS>{});
    case QW_IQ2_XS: return body(Coding<QW_IQ2_XS>{});
    case QW_IQ2_S: return body(Coding<QW_IQ2_S>{});
    case QW_IQ3_XXS: return body(Coding<QW_IQ3_XXS>{});
    case QW_IQ3_S: return body(Coding<QW_IQ3_S>{});
    default: return body(Coding<QW_TABLE4>{});
    }
}

struct GlobalBytes {
    const uint8_t *base;

    DEVICE GlobalBytes from(unsigned offset) const {
        return {base + offset};
    }

    template <class T> DEVICE T get(int offset) const {
        return *reinterpret_cast<const T *>(base + offset);
    }
};

/* The spans of 4-bit codes are 128 bytes apart, and would all meet in the same banks. */
DEVICE unsigned spread(unsigned offset) {
    return offset ^ (offset >> 2 & 96);
}

template <bool SPREAD> struct SharedBytes {
    unsigned base, start;

    DEVICE SharedBytes from(unsigned offset) const {
        return {base, start + offset};
    }

    template <class T> DEVICE T get(int offset) const {
        return load_shared<T>(base + (SPREAD ? spread(start + offset) : start + offset));
    }
};

/* Of a lane's two rows: weight = scale * (code - centre) + offset. */
struct Span {
    float2 scale, offset;
};

DEVICE float2 floats_from_bf16(unsigned pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

DEVICE half2 halves_from(float2 pair) {
    return bits_as<half2>(pack(pair.x, pair.y));
}

/* A byte in the low bits of 2^23 is converted by a subtraction. */
DEVICE float2 times_bytes(float2 pair, unsigned bytes, float bias) {
    return {pair.x * (__uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440)) - (0x1p23F + bias)),
            pair.y * (__uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7441)) - (0x1p23F + bias))};
}

/* Two E4M3 over 256, as binary16. */
DEVICE unsigned halves_from_fp8(unsigned pair) {
    unsigned high = __byte_perm(pair, 0, 0x1404);
    return (high & 0x80008000) | (high >> 1 & 0x3f803f80);
}

/* For the scalings that only codings with levels have. */
template <class S, class Bytes> DEVICE float2 load_level_scales(Bytes header, int col, int pair) {
    constexpr float UNIT = qw_codebook_of(S::CODING).unit;
    if constexpr (S::ID == QW_SCALED_E8M0) {
        unsigned exponents = header.from(2 * pair).template get<uint16_t>(0);
        return {UNIT * __uint_as_float(max(int(exponents & 0xff) << 23, 1 << 22)),
                UNIT * __uint_as_float(max(int(exponents >> 8) << 23, 1 << 22))};
    } else if constexpr (S::ID == QW_SCALED_E4M3_16) {
        float whole = __uint_as_float(header.template get<unsigned>(QW_MATRIX_SCALE_OFFSET));
        float2 own =
            unpack(halves_from_fp8(header.from((col & 48) + 2 * pair).template get<uint16_t>(0)));
        return {own.x * (256 * UNIT * whole), own.y * (256 * UNIT * whole)};
    } else {
        float2 scales = unpack(header.from(4 * pair).template get<unsigned>(0));
        Bytes rows = header.from(unsigned(qw_factors_offset(S::ID, unsigned(col))) + 2 * pair);
        unsigned nibbles = rows.template get<uint16_t>(0) >> qw_factor_shift(S::ID, unsigned(col));
        return times_bytes({scales.x * UNIT, scales.y * UNIT}, (nibbles << 1 & 0x1e1e) | 0x0101, 0);
    }
}

/* `col` is the span's in its block or slab, and `pair` the lane's g. */
template <class S, class Bytes> DEVICE Span load_span(Bytes header, int col, int pair) {
    constexpr qw_scaling SCALING = S::ID;
    constexpr bool AFFINE = qw_scaling_is_affine(SCALING);
    if constexpr (SCALING == QW_UNSCALED) {
        return {{1, 1}, {0, 0}};
    } else if constexpr (SCALING >= QW_NESTED_ODD_32) {
        return {load_level_scales<S>(header, col, pair), {0, 0}};
    } else if constexpr (SCALING == QW_SCALED_F32 || SCALING == QW_AFFINE_F32) {
        Bytes rows = header.from(8 * pair);
        return {bits_as<float2>(rows.template get<uint2>(0)),
                AFFINE ? bits_as<float2>(rows.template get<uint2>(64)) : float2{}};
    } else {
        Bytes rows = header.from(4 * pair);
        unsigned scales = rows.template get<unsigned>(0);
        unsigned offsets = AFFINE ? rows.template get<unsigned>(32) : 0;
        if (SCALING == QW_AFFINE_BF16) return {floats_from_bf16(scales), floats_from_bf16(offsets)};
        Span s = {unpack(scales), AFFINE ? unpack(offsets) : float2{}};
        if (SCALING < QW_NESTED_CENTRED_32) return s;
        rows = header.from(unsigned(qw_factors_offset(SCALING, unsigned(col))) + 2 * pair);
        unsigned factors = rows.template get<uint16_t>(0);
        if (SCALING == QW_NESTED_AFFINE_16)
            return {times_bytes(s.scale, factors & 0x0f0f, 0),
                    times_bytes(s.offset, factors >> 4 & 0x0f0f, 0)};
        if (AFFINE) s.offset = times_bytes(s.offset, rows.template get<uint16_t>(16) ^ 0x8080, 128);
        return {times_bytes(s.scale, factors ^ 0x8080, 128), s.offset};
    }
}

/* A coding with a scaling. */
template <class C, qw_scaling SCALING> struct Scaled {
    static constexpr qw_scaling ID = SCALING;
    static constexpr qw_coding CODING = C::ID;
    static constexpr bool CENTRED = qw_scaling_is_centred(SCALING);
    /* Indexed codes are unpacked as magnitudes and signs. */
    static constexpr int CENTRE = !CENTRED     ? 0
                                  : C::INDEXED ? qw_codebook_of(CODING).bias
                                               : qw_coding_centre(CODING);
};

/* The pairs are those of qw_all_layouts, and every width of MLX's with each of its float types. */
template <class C, class Body> DEVICE void with_scaling(qw_scaling scaling, Body body) {
    constexpr qw_coding ID = C::ID;
    constexpr qw_scaling NESTED = ID == QW_INT2                    ? QW_NESTED_AFFINE_16
                                  : ID == QW_INT3 || ID == QW_INT6 ? QW_NESTED_CENTRED_16
                                  : ID == QW_TABLE4                ? QW_NESTED_CENTRED_32
                                                                   : QW_NESTED_AFFINE_32;
    if constexpr (!C::INTEGER) {
        body(Scaled < C, ID == QW_FP8 ? QW_SCALED_F32 : QW_UNSCALED > {});
    } else if constexpr (ID == QW_TABLE4) {
        scaling == NESTED ? body(Scaled<C, NESTED>{}) : body(Scaled<C, QW_CENTRED>{});
    } else if constexpr (ID == QW_FP4) {
        scaling == QW_SCALED_E8M0 ? body(Scaled<C, QW_SCALED_E8M0>{})
                                  : body(Scaled<C, QW_SCALED_E4M3_16>{});
    } else if constexpr (ID == QW_SIGNS || ID == QW_TRITS) {
        body(Scaled<C, QW_CENTRED>{});
    } else if constexpr (ID == QW_IQ1) {
        scaling == QW_NESTED_ODD_32 ? body(Scaled<C, QW_NESTED_ODD_32>{})
                                    : body(Scaled<C, QW_NESTED_ODD_16>{});
    } else if constexpr (ID == QW_IQ2_XS || ID == QW_IQ2_S) {
        body(Scaled<C, QW_NESTED_ODD_16>{});
    } else if constexpr (C::INDEXED) {
        body(Scaled<C, QW_NESTED_ODD_32>{});
    } else {
        if (scaling == QW_AFFINE_BF16) return body(Scaled<C, QW_AFFINE_BF16>{});
        if constexpr (ID != QW_INT8)
            if (scaling == NESTED) return body(Scaled<C, NESTED>{});
        if constexpr (ID != QW_INT3)
            if (scaling == QW_CENTRED) return body(Scaled<C, QW_CENTRED>{});
        scaling == QW_AFFINE_F16 ? body(Scaled<C, QW_AFFINE_F16>{})
                                 : body(Scaled<C, QW_AFFINE_F32>{});
    }
}

/* A lane's share of a unit, as it lies in memory. */
template <class C> struct PlaneCodes {
    static constexpr int LINES = C::LOW_BITS / 2;
    uint2 words[C::INTEGER ? LINES + (C::HIGH_BITS > 0) : 16];

    /* Of the lane's first bytes in its group. `side` is the span's half of the group. */
    static DEVICE unsigned start(int side, int pair) {
        return C::INTEGER ? side * LINES * 64 + 8 * pair : (side * 128 + pair) * C::BITS / 4;
    }

    template <class Bytes> DEVICE void load(Bytes first, int side, int pair) {
        if constexpr (C::INTEGER) {
#pragma unroll
            for (int i = 0; i < LINES; i++) words[i] = first.template get<uint2>(i * 64);
            if constexpr (C::HIGH_BITS > 0)
                words[LINES] = first.from((C::LOW_BITS + side * (C::HIGH_BITS / 2 - LINES)) * 64)
                                   .template get<uint2>(0);
        } else {
#pragma unroll
            for (int i = 0; i < 16; i++) {
                if constexpr (C::BITS == 32) words[i] = first.template get<uint2>(i * 64);
                if constexpr (C::BITS == 16) words[i].x = first.template get<unsigned>(i * 32);
                if constexpr (C::BITS == 8) words[i].x = first.template get<uint16_t>(i * 16);
            }
        }
    }

    DEVICE unsigned word(int index, int row) const {
        return row ? words[index].y : words[index].x;
    }

    /* Four nibbles, side by side, as the bytes of the coding's table. */
    static DEVICE unsigned look_up(unsigned nibbles) {
        constexpr uint8_t T[] = {QW_CODE_TABLE};
        constexpr unsigned FP4[] = {qw_codebook_codes(QW_FP4, 0), qw_codebook_codes(QW_FP4, 4),
                                    qw_codebook_codes(QW_FP4, 8), qw_codebook_codes(QW_FP4, 12)};
        auto entry = [&](int i) {
            if (C::ID == QW_FP4) return FP4[i / 4];
            return T[i] | T[i + 1] << 8 | T[i + 2] << 16 | unsigned(T[i + 3]) << 24;
        };
        return __byte_perm(__byte_perm(entry(0), entry(4), nibbles & 0x7777),
                           __byte_perm(entry(8), entry(12), nibbles & 0x7777),
                           0x3210 | (nibbles & 0x8888) >> 1);
    }

    /* A byte per code. */
    DEVICE unsigned quad(int step, int row, int side) const {
        constexpr int LOW = C::LOW_BITS;
        constexpr int HIGH = C::HIGH_BITS;
        unsigned line = word(step * LOW / 8, row);
        if constexpr (C::TABLE)
            return __byte_perm(look_up(line), look_up(line >> 16), step % 2 ? 0x7531 : 0x6420);
        unsigned codes = line >> step * LOW % 8 & ((1U << LOW) - 1) * 0x01010101;
        if constexpr (HIGH > 0) {
            unsigned top = word(LINES, row) >> (HIGH == 1 ? 4 * side : 0);
            int shift = LOW - step * HIGH;
            top = shift >= 0 ? top << shift : top >> -shift;
            codes |= top & (((1U << HIGH) - 1) << LOW) * 0x01010101;
        }
        return codes;
    }

    /* Columns `first` and `first + 2` of a quad, in the low bits of two halves, with `exponent`'s
     * bits above them. A high nibble of INT4 stays where it is, so odd steps are 16 times too
     * large. */
    DEVICE unsigned pair_of(int step, int row, int first, int side, unsigned exponent) const {
        if constexpr (C::ID != QW_INT4)
            return __byte_perm(quad(step, row, side), exponent, first ? 0x5351 : 0x5250);
        unsigned bits = word(step / 2, row) >> 8 * first;
        unsigned mask = step % 2 ? 0x00f000f0 : 0x000f000f;
        return exponent == 0 ? bits & mask : and_or(bits, mask, exponent);
    }

    /* Both rows of a column of floats; FP8 over 256. */
    DEVICE unsigned column(int col) const {
        unsigned raw = words[col].x;
        if constexpr (C::ID == QW_F32)
            return bits_as<unsigned>(halves_from(bits_as<float2>(words[col])));
        if constexpr (C::ID == QW_BF16)
            return bits_as<unsigned>(halves_from(floats_from_bf16(raw)));
        if constexpr (C::ID == QW_F16) return raw;
        return halves_from_fp8(raw);
    }

    /* What a raw fragment must be multiplied by to give the codes. */
    static constexpr float RAW_UNIT = C::INTEGER ? 0x1p24F : C::ID == QW_FP8 ? 256 : 1;

    /* Unscaled. Integers are left as subnormals, which tensor cores take as they are. */
    DEVICE void raw_fragment(int step, int side, unsigned (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (C::INTEGER)
                a[i] = pair_of(step, i % 2, i / 2, side, 0);
            else
                a[i] = __byte_perm(column(4 * step + i / 2), column(4 * step + i / 2 + 2),
                                   i % 2 ? 0x7632 : 0x5410);
        }
    }

    /* The weights themselves, rounded to binary16. That has a step of 1 from 1,024 on, and of 1/16
     * from 64 on, so one subtraction converts a code. */
    DEVICE void fragments(int side, Span span, int centre, unsigned (&a)[4][4]) const {
        half2 scale = halves_from(
            C::INTEGER ? span.scale : float2{span.scale.x * RAW_UNIT, span.scale.y * RAW_UNIT});
        half2 offset = halves_from(span.offset);
#pragma unroll
        for (int step = 0; step < 4; step++) {
            bool shifted = C::ID == QW_INT4 && step % 2;
            unsigned exponent = shifted ? 0x54005400 : 0x64006400;
            half2 zero = bits_as<half2>(exponent + centre * (shifted ? 0x100010 : 0x10001));
            if constexpr (!C::INTEGER) raw_fragment(step, side, a[step]);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                half2 times = i % 2 ? __high2half2(scale) : __low2half2(scale);
                half2 plus = i % 2 ? __high2half2(offset) : __low2half2(offset);
                if constexpr (C::INTEGER)
                    a[step][i] = bits_as<unsigned>(__hfma2(
                        __hsub2(bits_as<half2>(pair_of(step, i % 2, i / 2, side, exponent)), zero),
                        times, plus));
                if constexpr (C::ID == QW_FP8)
                    a[step][i] = bits_as<unsigned>(bits_as<half2>(a[step][i]) * times);
            }
        }
    }
};

/* Read through the first-level cache, in which the largest codebook takes 4 KiB. */
alignas(128) __device__ const uint16_t CODEBOOK_ENTRIES[QW_CODEBOOK_ENTRIES] = {
#include "model/codebooks.inc"
};

/* A codebook of quads with its fields looked up already, which saves a third of a product's
 * instructions. Those of octets would outgrow the cache. */
template <class C> struct QuadCodebook {
    static constexpr qw_codebook BOOK = qw_codebook_of(C::ID);
    alignas(128) unsigned magnitudes[1 << BOOK.index_bits] = {};

    constexpr QuadCodebook() {
        constexpr uint16_t ENTRIES[] = {
#include "model/codebooks.inc"
        };
        for (unsigned i = 0; i < 4U << BOOK.index_bits; i++) {
            unsigned field = ENTRIES[BOOK.first_entry + i / 4] >> i % 4 * 4 & 7;
            magnitudes[i / 4] |= unsigned(BOOK.magnitudes >> 8 * field & 0xff) << i % 4 * 8;
        }
    }
};

template <class C> __device__ constexpr QuadCodebook<C> QUAD_CODEBOOK;

/* PlaneCodes for the codings after QW_FP4. Loading looks up the entries. */
template <class C> struct IndexedCodes {
    static constexpr bool SIGNED = qw_group_parts_of(C::ID).sign_bytes > 0;
    static constexpr int RUNS = qw_group_parts_of(C::ID).runs / 2; /* In the lane's span. */
    static constexpr int WORDS = qw_group_parts_of(C::ID).words;
    static constexpr float RAW_UNIT = 0x1p24F;

    unsigned magnitudes[2][4]; /* [row][quad], a byte each for columns 0, 2, 1 and 3. */
    unsigned signs[2];         /* A row's plane, from the span's first quad on. */

    static DEVICE unsigned start(int side, int pair) {
        return 0;
    }

    /* `indices` has two of a row's, in its halves. */
    DEVICE void look_up_octets(unsigned indices, int row) {
        constexpr qw_codebook BOOK = qw_codebook_of(C::ID);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            unsigned index = indices >> 16 * i & ((1U << BOOK.index_bits) - 1);
            unsigned entry = C::ID == QW_TRITS ? qw_trits_entries(indices) >> 16 * i
                                               : __ldg(CODEBOOK_ENTRIES + BOOK.first_entry + index);
            unsigned table = unsigned(BOOK.magnitudes);
            if (C::ID == QW_IQ1) table += (indices >> (16 * i + BOOK.index_bits) & 1) * 0x020202;
            magnitudes[row][2 * i] = __byte_perm(table, 0, entry & 0x3333);
            magnitudes[row][2 * i + 1] = __byte_perm(table, 0, entry >> 2 & 0x3333);
        }
    }

    /* Byte j of `low` and of `high` make index j. */
    DEVICE void look_up(unsigned low, unsigned high, int run) {
        if constexpr (RUNS == 2) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                unsigned index = WORDS ? __byte_perm(low, high, 0x40 + 0x11 * j) & 0xffff
                                       : __byte_perm(low, 0, 0x4440 + j);
                magnitudes[j / 2][2 * run + j % 2] = __ldg(QUAD_CODEBOOK<C>.magnitudes + index);
            }
        } else {
            look_up_octets(__byte_perm(low, high, 0x5140), 0);
            look_up_octets(__byte_perm(low, high, 0x7362), 1);
        }
    }

    template <class Bytes> DEVICE void load(Bytes group, int side, int pair) {
        uint2 plane = SIGNED ? group.from(8 * pair).template get<uint2>(0) : uint2{};
        signs[0] = plane.x >> 4 * side;
        signs[1] = plane.y >> 4 * side;
        Bytes bytes = group.from(qw_run_bytes_offset(C::ID, side * RUNS) + 4 * pair);
        Bytes words = group.from(qw_run_words_offset(C::ID, side * RUNS));
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            unsigned low = bytes.template get<unsigned>(run * QW_RUN_INDICES);
            unsigned high = 0;
#pragma unroll
            for (int i = 0; i < WORDS; i++) {
                unsigned bits =
                    words.template get<unsigned>(4 * (run * WORDS + i)) >> 4 * pair & 15;
                high |= bits * (0x00204081U << i) & 0x01010101U << i; /* Bit j goes to byte j. */
            }
            look_up(low, high, run);
        }
    }

    DEVICE unsigned pair_of(int step, int row, int first, unsigned exponent) const {
        if constexpr (RUNS == 0) return (exponent & 0xff00ff00) | 0x00010001;
        return __byte_perm(magnitudes[row][step], exponent, first ? 0x5352 : 0x5150);
    }

    DEVICE unsigned signs_of(int step, int row, int first) const {
        return signs[row] << (15 - 8 * first - step) & 0x80008000;
    }

    DEVICE void raw_fragment(int step, int side, unsigned (&a)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = pair_of(step, i % 2, i / 2, 0) | signs_of(step, i % 2, i / 2);
    }

    DEVICE void fragments(int side, Span span, int centre, unsigned (&a)[4][4]) const {
        constexpr unsigned EXPONENT = 0x64006400;
        half2 scale = halves_from(span.scale);
        half2 zero = bits_as<half2>(EXPONENT + centre * 0x10001);
#pragma unroll
        for (int step = 0; step < 4; step++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                half2 level = __hsub2(bits_as<half2>(pair_of(step, i % 2, i / 2, EXPONENT)), zero);
                half2 times = i % 2 ? __high2half2(scale) : __low2half2(scale);
                a[step][i] = bits_as<unsigned>(level * times) ^ signs_of(step, i % 2, i / 2);
            }
    }
};

template <class C> using Codes = std::conditional_t<C::INDEXED, IndexedCodes<C>, PlaneCodes<C>>;

/* A lane's weights of one unit. */
template <class C> struct LaneUnit {
    Codes<C> codes;
    Span span = {};
    int centre = 0;

    /* From its group and the header of its block. */
    template <class Group, class Header>
    DEVICE LaneUnit(const Tiles &m, Group group, Header header, int col, int pair) {
        int side = lane_id() % 2;
        codes.load(group.from(Codes<C>::start(side, pair)), side, pair);
        with_scaling<C>(m.scaling, [&](auto scaling) {
            centre = scaling.CENTRE;
            span = load_span<decltype(scaling)>(header, col & ((1 << m.block_shift) - 1), pair);
        });
    }

    DEVICE void unpack(unsigned (&a)[4][4]) const {
        codes.fragments(lane_id() % 2, span, centre, a);
    }
};

/* Where a column's group, and its block's header, start in a tile. */
template <class C> DEVICE unsigned group_offset(const Tiles &m, unsigned col) {
    return ((col >> m.block_shift) + 1) * m.header_bytes + col / QW_GROUP_COLS * C::GROUP_BYTES;
}

DEVICE unsigned header_offset(const Tiles &m, unsigned col) {
    return (col >> m.block_shift) * m.block_bytes;
}

template <class C>
DEVICE LaneUnit<C> load_global_unit(const Tiles &m, const uint8_t *tile, int unit, int pair) {
    int col = unit * UNIT_COLS + lane_id() % 4 * 16;
    return {m, GlobalBytes{tile + group_offset<C>(m, col)},
            GlobalBytes{tile + header_offset(m, col)}, col, pair};
}

/* From a tile in global memory: a[i] gets unit unit_of(i). */
template <int COUNT, class UnitOf>
DEVICE void unpack_units(const Tiles &m, const uint8_t *tile, int pair, Fragment (&a)[COUNT][4],
                         UnitOf unit_of) {
    with_coding(m.coding, [&](auto coding) {
        using C = decltype(coding);
#pragma unroll
        for (int i = 0; i < COUNT; i++) load_global_unit<C>(m, tile, unit_of(i), pair).unpack(a[i]);
    });
}

} // namespace qw
