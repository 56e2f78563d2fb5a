/* The shapes behind random:SHAPE. */
#include <stdlib.h>
#include <strings.h>

#include "base/buffer.h"
#include "model/random.h"

typedef struct {
    const char *name;
    size_t layers, hidden, heads, kv_heads, key_heads, value_heads, ffn, experts, active, vocab;
    bool tied, packed;
    size_t stream_rank, index_budget, ngram_width, ngram_base, context; /* Of Qwen4. */
} named_shape;

static const named_shape SHAPES[] = {
    {"tiny", 4, 128, 2, 1, 1, 2, 256, 0, 0, 2048, false, false},
    {"tiny-moe", 4, 128, 2, 1, 1, 2, 64, 16, 4, 2048, false, false},
    {"0.8B", 24, 1024, 8, 2, 16, 16, 3584, 0, 0, 248320, true, false},
    {"2B", 24, 2048, 8, 2, 16, 16, 6144, 0, 0, 248320, true, false},
    {"4B", 32, 2560, 16, 4, 16, 32, 9216, 0, 0, 248320, true, false},
    {"9B", 32, 4096, 16, 4, 16, 32, 12288, 0, 0, 248320, false, false},
    {"27B", 64, 5120, 24, 4, 16, 48, 17408, 0, 0, 248320, false, false},
    {"35B-A3B", 40, 2048, 16, 2, 16, 32, 512, 256, 8, 248320, false, true},
    {"122B-A10B", 48, 3072, 32, 2, 16, 64, 1024, 256, 8, 248320, false, true},
    {"397B-A17B", 60, 4096, 32, 2, 16, 64, 1024, 512, 10, 248320, false, true},
    {"2.4T-A95B", 92, 8192, 64, 4, 16, 128, 2048, 512, 10, 248320, false, true},
    {"tiny-qwen4", 4, 128, 2, 1, 1, 2, 64, 16, 4, 2048, false, false, 64, 16, 32, 1000, 262144},
    {"Qwen4-35B-A3B", 40, 2048, 16, 2, 16, 32, 512, 256, 8, 248320, false, true, 256, 512, 128,
     10000000, 1048576},
    {"Flash-Next", 48, 2560, 24, 2, 16, 48, 640, 512, 10, 248320, false, true, 320, 512, 160,
     20000000, 262144},
};

/* The types whose speed differs most from that of the usual ones. */
static const struct {
    const char *name;
    qw_layout layout;
} TYPES[] = {
    {"BF16", {QW_BF16}},
    {"MLX_4BIT_G32", {QW_INT4, QW_AFFINE_BF16, 32}},
    {"Q1_0", {QW_SIGNS, QW_CENTRED, 128}},
    {"TQ1_0", {QW_TRITS, QW_CENTRED, 256}},
    {"Q2_0", {QW_INT2, QW_CENTRED, 64}},
    {"IQ1_S", {QW_IQ1, QW_NESTED_ODD_32, 256}},
    {"IQ1_M", {QW_IQ1, QW_NESTED_ODD_16, 256}},
    {"IQ2_XXS", {QW_IQ2_XXS, QW_NESTED_ODD_32, 256}},
    {"IQ2_XS", {QW_IQ2_XS, QW_NESTED_ODD_16, 256}},
    {"IQ2_S", {QW_IQ2_S, QW_NESTED_ODD_16, 256}},
    {"IQ3_XXS", {QW_IQ3_XXS, QW_NESTED_ODD_32, 256}},
    {"IQ3_S", {QW_IQ3_S, QW_NESTED_ODD_32, 256}},
    {"IQ4_XS", {QW_TABLE4, QW_NESTED_CENTRED_32, 256}},
    {"Q4_K", {QW_INT4, QW_NESTED_AFFINE_32, 256}},
    {"MXFP4", {QW_FP4, QW_SCALED_E8M0, 32}},
    {"NVFP4", {QW_FP4, QW_SCALED_E4M3_16, 64}},
    {"MXFP8", {QW_FP8, QW_SCALED_F32, 32}},
};

static qw_status find_type(const char *name, qw_layout *out, qw_error *err) {
    for (size_t i = 0; i < QW_COUNT(TYPES); i++)
        if (strcasecmp(name, TYPES[i].name) == 0) {
            *out = TYPES[i].layout;
            return QW_OK;
        }
    qw_buf names = {0};
    for (size_t i = 0; i < QW_COUNT(TYPES); i++)
        qw_buf_printf(&names, "%s%s", i ? ", " : "", TYPES[i].name);
    qw_error_set(err, "there is no random type '%.64s'; choose from %s", name, names.data);
    qw_buf_free(&names);
    return QW_NOT_FOUND;
}

static qw_status find_shape(qw_str name, const named_shape **out, qw_error *err) {
    for (*out = SHAPES; *out < SHAPES + QW_COUNT(SHAPES); ++*out)
        if (strlen((*out)->name) == name.size && !strncasecmp(name.data, (*out)->name, name.size))
            return QW_OK;
    qw_buf names = {0};
    for (size_t i = 0; i < QW_COUNT(SHAPES); i++)
        qw_buf_printf(&names, "%s%s", i ? ", " : "", SHAPES[i].name);
    qw_error_set(err, "there is no random shape '%.*s'; choose from %s", (int)qw_min(name.size, 64),
                 name.data, names.data);
    qw_buf_free(&names);
    return QW_NOT_FOUND;
}

qw_status qw_random_model(const char *name, qw_shape *shape, qw_source **source, qw_error *err) {
    *source = NULL;
    const named_shape *s = NULL;
    const char *cut = name + strcspn(name, ":@");
    const char *type = name + strcspn(name, "@");
    qw_layout layout = {QW_INT4, QW_AFFINE_BF16, 64}; /* MLX's 4 bits. */
    if (*type) QW_TRY(find_type(type + 1, &layout, err));
    QW_TRY(find_shape((qw_str){name, (size_t)(cut - name)}, &s, err));
    char *end = NULL;
    size_t layers = *cut == ':' ? strtoul(cut + 1, &end, 10) : s->layers;
    if (layers == 0 || layers > s->layers || (end && end != type))
        return QW_FAIL(err, QW_INVALID, "%s can be cut to between 1 and %zu layers, not '%.32s'",
                       s->name, s->layers, cut + 1);
    *shape = (qw_shape){
        .family = QW_FAMILY_QWEN,
        .layers = layers,
        .hidden = s->hidden,
        .vocab = s->vocab,
        .context = s->context ? s->context : 262144,
        .ffn = s->ffn,
        .experts = s->experts,
        .active_experts = s->active,
        .expert_ffn = s->experts ? s->ffn : 0,
        .heads = s->heads,
        .kv_heads = s->kv_heads,
        .head_dim = 256,
        .rotary_dim = 64,
        .key_heads = s->key_heads,
        .value_heads = s->value_heads,
        .norm_eps = 1e-6F,
        .rope_theta = 1e7F,
        .tied = s->tied,
        .stream_rank = s->stream_rank,
        .index_budget = s->index_budget,
        .sigmoid_output_gate = s->stream_rank > 0,
    };
    qw_shape_set_period(shape, qw_min(layers, 4)); /* At least one attention layer. */
    if (s->ngram_width && layers > 2)
        shape->ngram = (qw_ngram_shape){s->ngram_width, .layer = 1,
                                        .hash = qw_ngram_hash_of(s->vocab, s->ngram_base, 1234)};
    *source = qw_random_packed_source(0, &layout, *type ? layout.coding != QW_BF16 : s->packed);
    return QW_OK;
}
