#include "formats/gguf_tensors.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "formats/table.h"

#define MTP_LAYER QW_MTP_PREFIX "layers.0."
#define EXPERTS "mlp.experts."
#define SCALE ".scale"
#define TABLE "ngram_embedding"

typedef struct {
    qw_reader base;
    qw_shape shape;
    /* Ollama's older files keep the MTP layer under "mtp.", with Hugging Face's norms. */
    bool has_ollama_mtp;
} gguf_reader;

/* Hugging Face's name, GGUF's, and another that some GGUF files use. */
static const struct {
    const char *ours, *gguf, *alias;
} NAMES[] = {
    {"embed_tokens.weight", QW_GGUF_EMBEDDING},
    {"norm.weight", "output_norm.weight"},
    {"lm_head.weight", QW_GGUF_HEAD},
    {"input_layernorm.weight", "attn_norm.weight"},
    {"post_attention_layernorm.weight", "post_attention_norm.weight", "ffn_norm.weight"},
    {"self_attn.q_proj.weight", "attn_q.weight"},
    {"self_attn.k_proj.weight", "attn_k.weight"},
    {"self_attn.v_proj.weight", "attn_v.weight"},
    {"self_attn.o_proj.weight", "attn_output.weight"},
    {"self_attn.q_norm.weight", "attn_q_norm.weight"},
    {"self_attn.k_norm.weight", "attn_k_norm.weight"},
    {"linear_attn.in_proj_qkv.weight", "attn_qkv.weight"},
    {"linear_attn.in_proj_z.weight", "attn_gate.weight"},
    {"linear_attn.in_proj_a.weight", "ssm_alpha.weight"},
    {"linear_attn.in_proj_b.weight", "ssm_beta.weight"},
    {"linear_attn.conv1d.weight", "ssm_conv1d.weight"},
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.dt_bias", "ssm_dt.bias", "ssm_dt"},
    {"linear_attn.norm.weight", "ssm_norm.weight"},
    {"linear_attn.out_proj.weight", "ssm_out.weight"},
    {"mlp.gate_proj.weight", "ffn_gate.weight"},
    {"mlp.up_proj.weight", "ffn_up.weight"},
    {"mlp.down_proj.weight", "ffn_down.weight"},
    {"mlp.gate.weight", "ffn_gate_inp.weight"},
    {"mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"},
    {"mlp.shared_expert.gate_proj.weight", "ffn_gate_shexp.weight"},
    {"mlp.shared_expert.up_proj.weight", "ffn_up_shexp.weight"},
    {"mlp.shared_expert.down_proj.weight", "ffn_down_shexp.weight"},
    {"mlp.experts.gate_proj.weight", "ffn_gate_exps.weight"},
    {"mlp.experts.up_proj.weight", "ffn_up_exps.weight"},
    {"mlp.experts.down_proj.weight", "ffn_down_exps.weight"},
    {"mtp.fc.weight", "nextn.eh_proj.weight"},
    {"mtp.pre_fc_norm_embedding.weight", "nextn.enorm.weight"},
    {"mtp.pre_fc_norm_hidden.weight", "nextn.hnorm.weight"},
    {"mtp.norm.weight", "nextn.shared_head_norm.weight"},
    {"attn_hyper_connection.hc_norm.weight", "hc_attn_norm.weight"},
    {"attn_hyper_connection.input_mix_weight_down.weight", "hc_attn_down.weight"},
    {"attn_hyper_connection.input_mix_weight_up.weight", "hc_attn_up.weight"},
    {"attn_hyper_connection.block_inject_weight.weight", "hc_attn_inject.weight"},
    {"mlp_hyper_connection.hc_norm.weight", "hc_ffn_norm.weight"},
    {"mlp_hyper_connection.input_mix_weight_down.weight", "hc_ffn_down.weight"},
    {"mlp_hyper_connection.input_mix_weight_up.weight", "hc_ffn_up.weight"},
    {"mlp_hyper_connection.block_inject_weight.weight", "hc_ffn_inject.weight"},
    {"hyper_connection_mixer.hc_norm.weight", "output_hc_norm.weight"},
    {"hyper_connection_mixer.input_mix_weight_down.weight", "output_hc_down.weight"},
    {"hyper_connection_mixer.input_mix_weight_up.weight", "output_hc_up.weight"},
    {"mtp.hyper_connection_mixer.hc_norm.weight", "nextn.hc_head_norm.weight"},
    {"mtp.hyper_connection_mixer.input_mix_weight_down.weight", "nextn.hc_head_down.weight"},
    {"mtp.hyper_connection_mixer.input_mix_weight_up.weight", "nextn.hc_head_up.weight"},
    {"self_attn.indexer.q_proj.weight", "indexer.q_proj.weight"},
    {"self_attn.indexer.k_proj.weight", "indexer.k_proj.weight"},
    {"self_attn.indexer.q_layernorm.weight", "indexer.q_norm.weight"},
    {"self_attn.indexer.k_layernorm.weight", "indexer.k_norm.weight"},
    {"ple.key_proj.weight", "ple_key.weight"},
    {"ple.value_proj.weight", "ple_value.weight"},
    {"ple.norm_key.weight", "ple_norm_key.weight"},
    {"ple.norm_query.weight", "ple_norm_query.weight"},
    {"ple.norm_conv.weight", "ple_norm_conv.weight"},
    {"ple.conv1d.weight", "ple_conv1d.weight"},
    {"mtp.fc_embedding.weight", "nextn.eh_proj.weight"},
    {"mtp.fc_hidden.weight", "nextn.eh_proj.weight"},
    {TABLE, "per_layer_token_embd.weight"},
};

/* Tensors that hold the rows of several projections, in this order. */
static const struct {
    const char *gguf, *parts[3];
} FUSED[] = {
    {"attn_qkv.weight",
     {"self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"}},
    {"attn_qkv_gate.weight", {"linear_attn.in_proj_qkv.weight", "linear_attn.in_proj_z.weight"}},
    {"ssm_beta_alpha.weight", {"linear_attn.in_proj_b.weight", "linear_attn.in_proj_a.weight"}},
    {"ffn_gate_up_exps.weight", {EXPERTS "gate_proj.weight", EXPERTS "up_proj.weight"}},
    {"hc_attn_down_inject.weight",
     {"attn_hyper_connection.input_mix_weight_down.weight",
      "attn_hyper_connection.block_inject_weight.weight"}},
    {"hc_ffn_down_inject.weight",
     {"mlp_hyper_connection.input_mix_weight_down.weight",
      "mlp_hyper_connection.block_inject_weight.weight"}},
};

/* The rows of one of FUSED's parts; for experts, those of each. */
static size_t part_rows(const qw_shape *shape, const char *part) {
    if (strstr(part, "hyper")) return strstr(part, "inject") ? QW_STREAMS : shape->stream_rank;
    if (strstr(part, EXPERTS)) return shape->expert_ffn;
    if (strstr(part, "q_proj")) return shape->heads * qw_shape_query_stride(shape);
    if (strstr(part, "self_attn")) return shape->kv_heads * shape->head_dim;
    if (strstr(part, "in_proj_qkv")) return qw_shape_conv_channels(shape);
    return shape->value_heads * (strstr(part, "in_proj_z") ? QW_DELTA_DIM : 1);
}

/* For a name that starts with `prefix` and "N.": sets *layer to N and returns the rest. For any
 * other, *layer is SIZE_MAX and the name is returned whole. */
static const char *split_layer(const char *name, const char *prefix, size_t *layer) {
    *layer = SIZE_MAX;
    if (!qw_str_starts(qw_str_of(name), prefix)) return name;
    char *end = NULL;
    size_t number = strtoul(name + strlen(prefix), &end, 10);
    if (*end != '.') return name;
    *layer = number;
    return end + 1;
}

/* Without the last dot and what follows it. */
static size_t stem_size(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot ? (size_t)(dot - name) : strlen(name);
}

/* A matrix "X.weight" may have a scale "X.scale". The other endings are scales for rounding
 * activations and KV to 8 or 4 bits, which qwarm does not do that way. */
static bool is_scale_name(const char *name) {
    static const char *const ENDINGS[] = {SCALE, ".input_scale", ".k_scale", ".v_scale"};
    for (size_t i = 0; i < QW_COUNT(ENDINGS); i++)
        if (qw_str_ends(qw_str_of(name), ENDINGS[i])) return true;
    return false;
}

bool qw_gguf_name_is_known(const char *name, size_t *layer) {
    name = split_layer(name, "blk.", layer);
    char matrix[128];
    if (is_scale_name(name)) {
        snprintf(matrix, sizeof matrix, "%.*s.weight", (int)qw_min(stem_size(name), 100), name);
        name = matrix;
    }
    for (size_t i = 0; i < QW_COUNT(NAMES); i++)
        if (!strcmp(name, NAMES[i].gguf) || (NAMES[i].alias && !strcmp(name, NAMES[i].alias)))
            return true;
    for (size_t i = 0; i < QW_COUNT(FUSED); i++)
        if (!strcmp(name, FUSED[i].gguf)) return true;
    return false;
}

qw_status qw_gguf_check_type(const qw_entry *entry, qw_error *err) {
    if (qw_gguf_type_named(entry->type)) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "has type %s; qwarm reads " QW_GGUF_TYPE_NAMES,
                   entry->type);
}

static bool has_mtp_block(const qw_catalog *catalog, const qw_shape *shape) {
    return qw_catalog_find(catalog, "blk.%zu.nextn.eh_proj.weight", shape->layers) != NULL;
}

bool qw_gguf_has_mtp(const qw_catalog *catalog, const qw_shape *shape) {
    return has_mtp_block(catalog, shape) || qw_catalog_find(catalog, QW_MTP_PREFIX "fc.weight");
}

/* Where a tensor is: rows from first_row on, in each of the entry's matrices of total_rows. */
typedef struct {
    const qw_entry *entry;
    size_t first_row, total_rows;
} location;

/* A tensor's name as the file's prefix for its layer, and the rest in Hugging Face's words. */
typedef struct {
    char prefix[32];
    const char *rest;
} split_name;

static split_name split(const gguf_reader *reader, const qw_tensor *tensor) {
    split_name name = {0};
    size_t layer = 0;
    bool mtp = qw_tensor_is_mtp(tensor);
    name.rest = split_layer(tensor->name, mtp ? QW_MTP_PREFIX "layers." : "layers.", &layer);
    if (mtp && reader->has_ollama_mtp)
        snprintf(name.prefix, sizeof name.prefix, "%s", layer == SIZE_MAX ? "" : MTP_LAYER);
    else if (mtp || layer != SIZE_MAX) /* The MTP layer is the block after the last. */
        snprintf(name.prefix, sizeof name.prefix, "blk.%zu.", mtp ? reader->shape.layers : layer);
    return name;
}

static location find_fused(const gguf_reader *reader, split_name name) {
    for (size_t i = 0; i < QW_COUNT(FUSED); i++) {
        location found = {0};
        for (size_t p = 0; p < QW_COUNT(FUSED[i].parts) && FUSED[i].parts[p]; p++) {
            if (strcmp(name.rest, FUSED[i].parts[p]) == 0) {
                found.entry =
                    qw_catalog_find(&reader->base.catalog, "%s%s", name.prefix, FUSED[i].gguf);
                found.first_row = found.total_rows;
            }
            found.total_rows += part_rows(&reader->shape, FUSED[i].parts[p]);
        }
        if (found.entry) return found;
    }
    return (location){0};
}

static qw_status find_location(const gguf_reader *reader, const qw_tensor *tensor, location *out,
                               qw_error *err) {
    const qw_catalog *catalog = &reader->base.catalog;
    split_name name = split(reader, tensor);
    const char *gguf = name.rest;
    const char *alias = NULL;
    /* Ollama leaves the names outside the MTP layer's block as they are. */
    bool renamed = name.prefix[0] || !qw_tensor_is_mtp(tensor);
    for (size_t i = 0; renamed && i < QW_COUNT(NAMES); i++) {
        if (strcmp(name.rest, NAMES[i].ours) != 0) continue;
        gguf = NAMES[i].gguf;
        alias = NAMES[i].alias;
    }
    char usual[128];
    snprintf(usual, sizeof usual, "%s%s", name.prefix, gguf);
    *out = (location){qw_catalog_find(catalog, "%s", usual), 0, qw_tensor_matrix_rows(tensor)};
    if (!out->entry && alias) out->entry = qw_catalog_find(catalog, "%s%s", name.prefix, alias);
    if (!out->entry) *out = find_fused(reader, name);
    return out->entry ? QW_OK : QW_FAIL_MISSING(catalog, usual, err);
}

/* Qwen4's two matrices that begin the MTP layer lie side by side in one tensor. */
static size_t column_parts(const qw_tensor *tensor) {
    return qw_str_starts(qw_str_of(tensor->name), QW_MTP_PREFIX "fc_") ? 2 : 1;
}

static qw_status check_entry(const qw_tensor *tensor, location at, size_t count,
                             const qw_entry *scales, qw_error *err) {
    QW_TRY(qw_gguf_check_type(at.entry, err));
    QW_TRY(
        qw_entry_expect(at.entry, count, at.total_rows, column_parts(tensor) * tensor->cols, err));
    if (tensor->cols % qw_gguf_type_named(at.entry->type)->cols != 0)
        return QW_FAIL(err, QW_UNSUPPORTED, "has halves that are not whole blocks of %s",
                       at.entry->type);
    qw_scaling scaling = qw_gguf_type_named(at.entry->type)->layout.scaling;
    if (scaling != QW_UNSCALED && !qw_tensor_is_matrix(tensor))
        return QW_FAIL(err, QW_UNSUPPORTED, "has type %s, and must be F32, F16 or BF16",
                       at.entry->type);
    if (scales && scaling != QW_SCALED_E4M3_16 && scaling != QW_SCALED_F32)
        return QW_FAIL(err, QW_UNSUPPORTED,
                       "has type %s and a '" SCALE
                       "', which qwarm reads only with NVFP4 and F8_E4M3",
                       at.entry->type);
    return QW_OK;
}

/* Checks an entry that holds `count` of the tensor's matrices, and fills their places. */
static qw_status locate(const qw_catalog *catalog, const qw_tensor *tensor, location at,
                        size_t count, qw_matrix_place *out, qw_error *err) {
    const char *name = at.entry->name;
    const qw_entry *scales = qw_catalog_find(catalog, "%.*s" SCALE, (int)stem_size(name), name);
    QW_TRY(qw_catalog_prefix_error(catalog, at.entry, check_entry(tensor, at, count, scales, err),
                                   err));
    for (size_t i = 0; i < count; i++)
        out[i] = (qw_matrix_place){.values = qw_entry_place(at.entry, i, count),
                                   .first_row = at.first_row};
    return qw_catalog_read_matrix_scales(catalog, scales, 1, count, out, err);
}

/* In Ollama's MTP layer each expert may be a tensor of its own. NULL for any other tensor. */
static const qw_entry *find_ollama_expert(const gguf_reader *reader, const qw_tensor *tensor,
                                          size_t expert) {
    if (!reader->has_ollama_mtp || !qw_tensor_is_mtp(tensor) || !tensor->experts) return NULL;
    return qw_catalog_find(&reader->base.catalog, MTP_LAYER EXPERTS "%zu.%s", expert,
                           tensor->name + strlen(MTP_LAYER EXPERTS));
}

/* Fills the places of all the tensor's matrices. *first is the entry of the first. */
static qw_status locate_all(const gguf_reader *reader, const qw_tensor *tensor,
                            qw_matrix_place *out, const qw_entry **first, qw_error *err) {
    const qw_catalog *catalog = &reader->base.catalog;
    location at = {.total_rows = qw_tensor_matrix_rows(tensor)};
    *first = find_ollama_expert(reader, tensor, 0);
    if (!*first) {
        QW_TRY(find_location(reader, tensor, &at, err));
        *first = at.entry;
        return locate(catalog, tensor, at, qw_tensor_matrices(tensor), out, err);
    }
    for (size_t i = 0; i < tensor->experts; i++) {
        at.entry = find_ollama_expert(reader, tensor, i);
        if (!at.entry || strcmp(at.entry->type, (*first)->type) != 0)
            return QW_FAIL(err, QW_CORRUPT, "expert %zu of '%s' is missing or has another type", i,
                           tensor->name);
        QW_TRY(locate(catalog, tensor, at, 1, out + i, err));
    }
    return QW_OK;
}

static qw_status find(qw_source *source, qw_tensor *tensor, qw_error *err) {
    gguf_reader *reader = (gguf_reader *)source;
    qw_tensor_place *place = qw_reader_new_place(&reader->base, tensor);
    const qw_entry *entry = NULL;
    QW_TRY(locate_all(reader, tensor, place->matrices, &entry, err));
    place->gguf_type = qw_gguf_type_named(entry->type);
    /* llama.cpp's RoPE pairs adjacent dimensions in Llama models, so its converter interleaves the
     * two halves of each head. */
    if (reader->shape.family == QW_FAMILY_LLAMA &&
        (strstr(tensor->name, "q_proj") || strstr(tensor->name, "k_proj")))
        place->interleaved_head = reader->shape.head_dim;
    place->column_parts = column_parts(tensor);
    place->column_part = strcmp(tensor->name, QW_MTP_PREFIX "fc_hidden.weight") == 0;
    tensor->place = place;
    tensor->stored = place->gguf_type->layout;
    tensor->converted =
        (tensor->kind == QW_TENSOR_OFFSET_NORM || tensor->kind == QW_TENSOR_LOG_DECAY) &&
        !(reader->has_ollama_mtp && qw_tensor_is_mtp(tensor));
    return QW_OK;
}

static qw_status open_table(qw_source *source, const qw_ngram_shape *shape, qw_table **out,
                            qw_error *err) {
    gguf_reader *reader = (gguf_reader *)source;
    qw_table_shard whole = {{TABLE, QW_TENSOR_EMBEDDING, .rows = 1, .cols = shape->width}};
    location at;
    QW_TRY(find_location(reader, &whole.tensor, &at, err));
    whole.entries[0] = at.entry;
    whole.tensor.rows = qw_max(at.entry->dims[0], 1);
    QW_TRY(find(source, &whole.tensor, err));
    qw_table_shards shards = {0};
    QW_PUSH(&shards, whole);
    return qw_table_open(&reader->base, shards, shape->hash, out, err);
}

qw_source *qw_gguf_source(qw_catalog catalog, const qw_shape *shape) {
    gguf_reader *reader = qw_alloc(1, sizeof *reader);
    qw_reader_init(&reader->base, catalog, find);
    reader->base.source.open_table = open_table;
    reader->shape = *shape;
    reader->has_ollama_mtp = qw_gguf_has_mtp(&catalog, shape) && !has_mtp_block(&catalog, shape);
    return &reader->base.source;
}
