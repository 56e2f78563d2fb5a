/* float_kernels.h: the kernels that are the same on every instruction set, written over 16-float
 * vectors. Each set's file includes its vec_*.h and then this, once. */
#pragma once
#include <math.h>

#include "backend/cpu/gather_kernels.h"
#include "backend/cpu/kv_kernels.h"

#define ROUNDING_SHIFT 0x1.8p23F /* Adding it leaves a number's integer part in the low bits. */

/* cuda/twin.cu repeats this, quantize and silu_gate, bit for bit. Within 2 ulp; 0 below about
 * -87.7. */
VEC_INLINE vec vec_exp(vec x) {
    x = vec_min(vec_splat(88), vec_max(vec_splat(-88), x));
    vec biased = vec_fma(x, vec_splat(1.44269504F), vec_splat(ROUNDING_SHIFT + 127));
    vec power = vec_sub(biased, vec_splat(ROUNDING_SHIFT + 127));
    /* ln 2 in two parts, the first with few enough digits for an exact product. */
    vec r = vec_fma(power, vec_splat(-0.693359375F), x);
    r = vec_fma(power, vec_splat(2.12194440e-4F), r);
    static const float TAYLOR[] = {1 / 720.0F, 1 / 120.0F, 1 / 24.0F, 1 / 6.0F, 0.5F, 1, 1};
    vec sum = vec_splat(TAYLOR[0]);
    UNROLLED
    for (size_t i = 1; i < QW_COUNT(TAYLOR); i++) sum = vec_fma(sum, r, vec_splat(TAYLOR[i]));
    return vec_mul(sum, vec_low_bits_as_exponent(biased));
}

/* numerator * sigmoid(x) */
VEC_INLINE vec vec_times_sigmoid(vec numerator, vec x) {
    return vec_div(numerator, vec_add(vec_splat(1), vec_exp(vec_sub(vec_splat(0), x))));
}

static void quantize(qw_input_group *out, const float *x, size_t groups) {
    static const float FRONT_PAIRS[VEC_LANES] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
    for (size_t g = 0; g < groups; g++, x += QW_GROUP_COLS) {
        vec a = vec_load(x);
        vec b = vec_load(x + VEC_LANES);
        float top = vec_top(vec_max(vec_max(a, b), vec_sub(vec_splat(0), vec_min(a, b))));
        vec inverse = vec_splat(top > 1e-30F ? 127 / top : 0);
        vec shift = vec_splat(ROUNDING_SHIFT);
        a = vec_sub(vec_fma(a, inverse, shift), shift);
        b = vec_sub(vec_fma(b, inverse, shift), shift);
        vec_store_int8(out[g].codes, a);
        vec_store_int8(out[g].codes + VEC_LANES, b);
        out[g].scale = top * (1.0F / 127);
        for (size_t half = 0; half < 2; half++) {
            float all = vec_sum(half ? b : a);
            float front = vec_sum(vec_mul(half ? b : a, vec_load(FRONT_PAIRS)));
            out[g].half_sums[half] = all * out[g].scale;
            /* ROUNDING_SHIFT converts to an integer here, because casting NaN is undefined. */
            out[g].pair_sums[half][0] = (int16_t)qw_float_bits(front + ROUNDING_SHIFT);
            out[g].pair_sums[half][1] = (int16_t)qw_float_bits(all - front + ROUNDING_SHIFT);
        }
        out[g].sum = out[g].half_sums[0] + out[g].half_sums[1];
    }
}

VEC_INLINE vec load_column(qw_coding coding, const void *tile, size_t col) {
    if (coding == QW_F32) return vec_load((const float *)tile + col * QW_TILE_ROWS);
    if (coding == QW_FP8) return vec_load_fp8((const uint8_t *)tile + col * QW_TILE_ROWS);
    const uint16_t *narrow = (const uint16_t *)tile + col * QW_TILE_ROWS;
    return coding == QW_F16 ? vec_load_f16(narrow) : vec_load_bf16(narrow);
}

/* `coding` and `tokens` are constants wherever this is inlined. */
VEC_INLINE void float_block(const qw_product *p, size_t first, qw_coding coding, size_t tokens) {
    const float *x = (const float *)p->input + first * p->input_stride;
    float *out = p->out + first * p->out_stride;
    vec sum[VEC_PRODUCT_TOKENS];
    UNROLLED
    for (size_t t = 0; t < tokens; t++)
        sum[t] = p->accumulate ? vec_load(out + t * p->out_stride) : vec_splat(0);
    const char *tile = p->tile;
    size_t stride = p->input_stride;
    size_t column_bytes = QW_TILE_ROWS * qw_coding_bits(coding) / 8;
    size_t run = coding == QW_FP8 ? p->layout.block_cols : p->cols;
    for (const float *end = x + p->cols; x < end; x += run, tile += run * column_bytes) {
        vec scales = vec_splat(1);
        if (coding == QW_FP8) {
            scales = vec_mul(vec_load((const float *)tile), vec_splat(256));
            tile += qw_header_bytes(QW_SCALED_F32);
        }
        _Pragma("GCC unroll 2") for (size_t col = 0; col < run; col++) {
            prefetch_ahead(tile + col * column_bytes, 1);
            vec weights = load_column(coding, tile, col);
            if (coding == QW_FP8) weights = vec_mul(weights, scales);
            UNROLLED
            for (size_t t = 0; t < tokens; t++)
                sum[t] = vec_fma(weights, vec_splat(x[t * stride + col]), sum[t]);
        }
    }
    UNROLLED
    for (size_t t = 0; t < tokens; t++) vec_store(out + t * p->out_stride, sum[t]);
}

VEC_INLINE void float_blocks(const qw_product *p, qw_coding coding) {
    size_t t = 0;
    /* Two blocks of 4 keep the multipliers busier than one of 6 and one of 2. */
    for (; t + VEC_PRODUCT_TOKENS <= p->tokens && p->tokens - t != 8; t += VEC_PRODUCT_TOKENS)
        float_block(p, t, coding, VEC_PRODUCT_TOKENS);
    for (; t + 4 <= p->tokens; t += 4) float_block(p, t, coding, 4);
    if (p->tokens - t == 3) float_block(p, t, coding, 3);
    if (p->tokens - t == 2) float_block(p, t, coding, 2);
    if (p->tokens - t == 1) float_block(p, t, coding, 1);
}

static void float_product(const qw_product *p) {
    switch (p->layout.coding) {
    case QW_F16: float_blocks(p, QW_F16); break;
    case QW_BF16: float_blocks(p, QW_BF16); break;
    case QW_FP8: float_blocks(p, QW_FP8); break;
    default: float_blocks(p, QW_F32);
    }
}

static void normalize(float *out, const float *x, const float *weight, size_t n, float divisor,
                      float eps, float scale) {
    vec squares = vec_splat(0);
    for (size_t i = 0; i < n; i += VEC_LANES)
        squares = vec_fma(vec_load(x + i), vec_load(x + i), squares);
    vec factor = vec_splat(scale / sqrtf(vec_sum(squares) / divisor + eps));
    for (size_t i = 0; i < n; i += VEC_LANES) {
        vec scaled = vec_mul(vec_load(x + i), factor);
        vec_store(out + i, weight ? vec_mul(scaled, vec_load(weight + i)) : scaled);
    }
}

static void silu_gate(float *out, const float *x, const float *gate, size_t n) {
    for (size_t i = 0; i < n; i += VEC_LANES) {
        vec g = vec_load(gate + i);
        vec_store(out + i, vec_times_sigmoid(vec_mul(vec_load(x + i), g), g));
    }
}

static void sigmoid_gate(float *out, const float *x, const float *gate, size_t n) {
    for (size_t i = 0; i < n; i += VEC_LANES)
        vec_store(out + i, vec_times_sigmoid(vec_load(x + i), vec_load(gate + i)));
}

static void convolve(float *out, const float *const inputs[QW_CONV_WIDTH], const float *taps,
                     size_t tap_stride) {
    for (size_t i = 0; i < QW_DELTA_DIM; i += VEC_LANES) {
        vec sum = vec_splat(0);
        UNROLLED
        for (size_t j = 0; j < QW_CONV_WIDTH; j++)
            sum = vec_fma(vec_load(taps + j * tap_stride + i), vec_load(inputs[j] + i), sum);
        vec_store(out + i, vec_times_sigmoid(sum, sum));
    }
}

enum { STRIP_VECS = QW_STRIP_COLS / VEC_LANES };

/* One sweep of the strip per token: it applies the token's update, computes its output, and
 * multiplies the new state by the next token's key. */
static void delta_strip(const qw_delta_run *run, float *restrict state, size_t first_col) {
    vec recalled[STRIP_VECS] = {vec_splat(0), vec_splat(0)};
    for (size_t i = 0; i < QW_DELTA_DIM; i++) {
        prefetch_ahead(state + i * QW_STRIP_COLS, QW_STRIP_COLS * sizeof *state);
        UNROLLED
        for (size_t v = 0; v < STRIP_VECS; v++)
            recalled[v] = vec_fma(vec_load(state + i * QW_STRIP_COLS + v * VEC_LANES),
                                  vec_splat(run->key[i]), recalled[v]);
    }
    for (size_t t = 0; t < run->tokens; t++) {
        const float *query = run->query + t * QW_DELTA_DIM;
        const float *key = run->key + t * QW_DELTA_DIM;
        const float *next_key = t + 1 < run->tokens ? key + QW_DELTA_DIM : key;
        float *value = run->value + t * QW_DELTA_DIM + first_col;
        vec decay = vec_splat(run->decay[t]);
        vec delta[STRIP_VECS];
        vec out[STRIP_VECS];
        UNROLLED
        for (size_t v = 0; v < STRIP_VECS; v++) {
            vec error = vec_sub(vec_load(value + v * VEC_LANES), vec_mul(decay, recalled[v]));
            delta[v] = vec_mul(vec_splat(run->beta[t]), error);
            out[v] = recalled[v] = vec_splat(0);
        }
        for (size_t i = 0; i < QW_DELTA_DIM; i++) {
            UNROLLED
            for (size_t v = 0; v < STRIP_VECS; v++) {
                float *cell = state + i * QW_STRIP_COLS + v * VEC_LANES;
                vec s = vec_fma(vec_splat(key[i]), delta[v], vec_mul(decay, vec_load(cell)));
                vec_store(cell, s);
                out[v] = vec_fma(s, vec_splat(query[i]), out[v]);
                recalled[v] = vec_fma(s, vec_splat(next_key[i]), recalled[v]);
            }
        }
        UNROLLED
        for (size_t v = 0; v < STRIP_VECS; v++) vec_store(value + v * VEC_LANES, out[v]);
    }
}

static void delta_rule(const qw_delta_run *run) {
    for (size_t col = 0; col < QW_DELTA_DIM; col += QW_STRIP_COLS)
        delta_strip(run, run->state + col * QW_DELTA_DIM, col);
}

static qw_softmax_part softmax(float *scores, size_t valid, size_t n) {
    for (size_t i = valid; i < n; i++) scores[i] = -INFINITY;
    vec tops = vec_splat(-INFINITY);
    for (size_t i = 0; i < n; i += VEC_LANES) tops = vec_max(tops, vec_load(scores + i));
    float top = vec_top(tops);
    vec totals = vec_splat(0);
    for (size_t i = 0; i < n; i += VEC_LANES) {
        /* Rounds weights to multiples of 2^-63, so that no product with a value is subnormal. */
        vec floor = vec_splat(0x1p-40F);
        vec weight = vec_exp(vec_sub(vec_load(scores + i), vec_splat(top)));
        weight = vec_sub(vec_add(weight, floor), floor);
        vec_store(scores + i, weight);
        totals = vec_add(totals, weight);
    }
    return (qw_softmax_part){top, vec_sum(totals)};
}

static void blend(float *out, float out_scale, const float *x, float x_scale, size_t n) {
    for (size_t i = 0; i < n; i += VEC_LANES)
        vec_store(out + i, vec_fma(vec_load(x + i), vec_splat(x_scale),
                                   vec_mul(vec_load(out + i), vec_splat(out_scale))));
}

#define FLOAT_KERNELS                                                                              \
    .quantize = quantize, .float_product = float_product, .normalize = normalize,                  \
    .silu_gate = silu_gate, .sigmoid_gate = sigmoid_gate, .convolve = convolve,                    \
    .delta_rule = delta_rule, .softmax = softmax, .blend = blend, .score_rows = score_rows,        \
    .mix_rows = mix_rows, .widen_halves = widen_halves, .key_product = key_product,                \
    .value_product = value_product
