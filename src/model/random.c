#include "model/random.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "base/buffer.h"
#include "base/memory.h"

typedef struct {
    const char *name;
    size_t layers, hidden, heads, kv_heads, key_heads, value_heads, ffn, vocab;
    bool tied;
} named_shape;

static const named_shape SHAPES[] = {
    {"tiny", 4, 128, 2, 1, 1, 2, 256, 2048, false},
    {"0.8B", 24, 1024, 8, 2, 16, 16, 3584, 248320, true},
    {"2B", 24, 2048, 8, 2, 16, 16, 6144, 248320, true},
    {"4B", 32, 2560, 16, 4, 16, 32, 9216, 248320, true},
    {"9B", 32, 4096, 16, 4, 16, 32, 12288, 248320, false},
    {"27B", 64, 5120, 24, 4, 16, 48, 17408, 248320, false},
};

qw_status qw_random_shape(const char *name, qw_shape *out, qw_error *err) {
    for (const named_shape *s = SHAPES; s < SHAPES + QW_COUNT(SHAPES); s++) {
        if (strcasecmp(name, s->name) != 0) continue;
        *out = (qw_shape){
            .family = QW_FAMILY_QWEN,
            .layers = s->layers,
            .hidden = s->hidden,
            .ffn = s->ffn,
            .vocab = s->vocab,
            .context = 262144,
            .heads = s->heads,
            .kv_heads = s->kv_heads,
            .head_dim = 256,
            .rotary_dim = 64,
            .key_heads = s->key_heads,
            .value_heads = s->value_heads,
            .norm_eps = 1e-6F,
            .rope_theta = 1e7F,
            .tied = s->tied,
        };
        qw_shape_set_period(out, 4);
        return QW_OK;
    }
    qw_buf names = {0};
    for (size_t i = 0; i < QW_COUNT(SHAPES); i++)
        qw_buf_printf(&names, "%s%s", i ? ", " : "", SHAPES[i].name);
    qw_error_set(err, "there is no random shape '%s'; choose from %s", name, names.data);
    qw_buf_free(&names);
    return QW_NOT_FOUND;
}

typedef struct {
    qw_source base;
    uint64_t seed;
} random_source;

typedef struct {
    float mean, deviation;
} spread;

static spread spread_of(const qw_tensor *tensor) {
    float unit_output = 1 / sqrtf((float)tensor->cols);
    switch (tensor->kind) {
    case QW_TENSOR_EMBEDDING:
    case QW_TENSOR_HEAD: return (spread){0, 2 * unit_output};
    case QW_TENSOR_NORM: return (spread){1, 0.1F};
    case QW_TENSOR_OFFSET_NORM: return (spread){strstr(tensor->name, "q_norm") ? 2.0F : 0.0F, 0.1F};
    case QW_TENSOR_LOG_DECAY: return (spread){-5, 2};
    case QW_TENSOR_BIAS: return (spread){0, 0.5F};
    default: return (spread){0, unit_output};
    }
}

static qw_status random_find(qw_source *source, qw_tensor *tensor, qw_error *err) {
    tensor->stored = QW_BF16;
    return QW_OK;
}

/* Bell-shaped with deviation 1: the sum of the four bytes of a hash. */
static inline float bell(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15)) * 0x846ca68bU;
    x ^= x >> 16;
    x = (x & 0x00ff00ff) + (x >> 8 & 0x00ff00ff);
    return (float)((int32_t)((x & 0xffff) + (x >> 16)) - 510) * (1 / 147.8F);
}

static qw_status random_read(qw_source *source, const qw_tensor *tensor, size_t first_row,
                             size_t rows, float *out, qw_error *err) {
    uint64_t key = ((random_source *)source)->seed;
    for (const char *c = tensor->name; *c; c++) key = qw_mix64(key + (uint8_t)*c);
    spread s = spread_of(tensor);
    uint32_t cols = (uint32_t)tensor->cols;
    for (size_t row = first_row; row < first_row + rows; row++, out += cols) {
        uint64_t bits = qw_mix64(key + row);
        uint32_t start = (uint32_t)bits;
        uint32_t step = (uint32_t)(bits >> 32) | 1;
        for (size_t c = 0; c < cols; c++)
            out[c] = qw_bf16_to_float(
                qw_bf16_from_float(s.mean + s.deviation * bell(start + (uint32_t)c * step)));
    }
    return QW_OK;
}

static qw_digest random_digest(qw_source *source) {
    const uint64_t generator_version = 1;
    return (qw_digest){{generator_version, ((random_source *)source)->seed}};
}

static void random_close(qw_source *source) {
    free(source);
}

qw_source *qw_random_source(uint64_t seed) {
    random_source *source = qw_alloc(1, sizeof *source);
    *source = (random_source){{random_find, random_read, random_digest, random_close}, seed};
    return &source->base;
}
