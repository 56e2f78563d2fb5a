/* kernels.h: the CPU's inner loops, one table per instruction set.
 *
 * Every output is summed in one fixed order, whatever else the call computes. That is why the CPU
 * back end gives the same bits however tokens are batched. Kernels never allocate, and unless said
 * otherwise a length is a multiple of 16. */
#pragma once
#include "model/matrix.h"
#include "model/shape.h"

/* 32 activations as int8: value = scale * code. */
typedef struct {
    int8_t codes[QW_GROUP_COLS]; /* -127 to 127. */
    float scale;
    float sum, half_sums[2]; /* Of the values, for the weights' offsets. */
    int16_t pair_sums[2][2]; /* Of each half's codes: columns 0 and 1 of its quads, then 2 and 3. */
} qw_input_group;

/* out[token][16] = tile * input[token], for one tile of layout.h. */
typedef struct {
    qw_layout layout;
    const void *tile;
    size_t cols;         /* Any number if the layout is unscaled. */
    const void *input;   /* Floats, or qw_input_group for integer codings. */
    size_t input_stride; /* In those elements. */
    size_t tokens;
    float *out;
    size_t out_stride;
    bool accumulate; /* Add to out. */
} qw_product;

/* A DeltaNet head's state is kept as strips of 32 value columns, [strip][key][32], so that one
 * strip stays in the first-level cache while all tokens pass over it. */
enum { QW_STRIP_COLS = 32 };

typedef struct {
    float *state;              /* One head's. */
    const float *query, *key;  /* [token][128], normalised. */
    float *value;              /* [token][128]; replaced by the output. */
    const float *decay, *beta; /* [token] */
    size_t tokens;
} qw_delta_run;

/* A softmax over part of a row: its greatest score, and the sum of exp(score - top). */
typedef struct {
    float top, total;
} qw_softmax_part;

/* One token's queries to one KV head, and the rows that an indexer chose for it. */
typedef struct {
    /* Each is a key and then a value, of QW_MAX_HEAD_DIM. There are valid pointers up to a multiple
     * of 4. */
    const qw_half *const *rows;
    size_t count;
    const float *queries; /* [head][stride] */
    float *out;           /* Likewise. */
    size_t heads, stride;
    float *scores; /* [head][score_stride] */
    size_t score_stride;
    bool quantized; /* They are 8-bit cells, and 16 bytes after a row can be read too. */
} qw_gathered;

typedef struct {
    const char *name;
    void (*integer_product)(const qw_product *product);
    void (*quantize)(qw_input_group *out, const float *x, size_t groups);

    void (*float_product)(const qw_product *product);
    /* out = x * weight * scale / sqrt(sum(x^2) / divisor + eps). weight may be NULL. */
    void (*normalize)(float *out, const float *x, const float *weight, size_t n, float divisor,
                      float eps, float scale);
    void (*silu_gate)(float *out, const float *x, const float *gate, size_t n);
    void (*sigmoid_gate)(float *out, const float *x, const float *gate, size_t n);
    /* out[128] = silu(sum over taps j of taps[j * tap_stride] * inputs[j]). */
    void (*convolve)(float *out, const float *const inputs[QW_CONV_WIDTH], const float *taps,
                     size_t tap_stride);
    void (*delta_rule)(const qw_delta_run *run);
    /* Turns scores[0, valid) into exp(score - top), and zeroes the rest up to n. */
    qw_softmax_part (*softmax)(float *scores, size_t valid, size_t n);
    /* out = out * out_scale + x * x_scale. */
    void (*blend)(float *out, float out_scale, const float *x, float x_scale, size_t n);
    void (*score_rows)(const qw_gathered *gathered); /* scores = queries * keys */
    void (*mix_rows)(const qw_gathered *gathered);   /* out = scores * values */
    void (*widen_halves)(float *out, const qw_half *x, size_t n);
    /* As float_product without `accumulate`, for a tile of 8-bit KV in kv.h's layout. Column t of
     * the values has the scale scales[t * QW_KV_SCALES]. */
    void (*key_product)(const qw_product *product);
    void (*value_product)(const qw_product *product, const float *scales);
} qw_kernels;

extern const qw_kernels qw_kernels_portable;
extern const qw_kernels qw_kernels_avx2, qw_kernels_avx512bw, qw_kernels_avx512, qw_kernels_amx;
extern const qw_kernels qw_kernels_neon, qw_kernels_dotprod, qw_kernels_i8mm;

/* The index-th set that this processor can run, or NULL. The first is the default. */
const qw_kernels *qw_kernels_available(size_t index);
/* NULL names the default. */
QW_MUST_USE qw_status qw_cpu_find_kernels(const char *name, const qw_kernels **out, qw_error *err);
/* The best set that rounds as chain_method.h says and needs no more than `most` does; or NULL. */
const qw_kernels *qw_kernels_with_chains(const qw_kernels *most);
