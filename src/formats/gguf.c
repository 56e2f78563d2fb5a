#include "formats/gguf.h"

#include <stdio.h>
#include <stdlib.h>

#include "formats/file_names.h"
#include "formats/gguf_shape.h"
#include "formats/reader.h"

#define EMBEDDING "token_embd.weight"
#define HEAD "output.weight"

/* Hugging Face's name, GGUF's, and another that some files use. */
static const struct {
    const char *ours, *theirs, *other;
} NAMES[] = {
    {"embed_tokens.weight", EMBEDDING},
    {"norm.weight", "output_norm.weight"},
    {"lm_head.weight", HEAD},
    {"input_layernorm.weight", "attn_norm.weight"},
    {"post_attention_layernorm.weight", "post_attention_norm.weight", "ffn_norm.weight"},
    {"self_attn.q_proj.weight", "attn_q.weight", "attn_qkv.weight"},
    {"self_attn.k_proj.weight", "attn_k.weight", "attn_qkv.weight"},
    {"self_attn.v_proj.weight", "attn_v.weight", "attn_qkv.weight"},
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
    {"mlp.experts.gate_proj.weight", "ffn_gate_exps.weight", "ffn_gate_up_exps.weight"},
    {"mlp.experts.up_proj.weight", "ffn_up_exps.weight", "ffn_gate_up_exps.weight"},
    {"mlp.experts.down_proj.weight", "ffn_down_exps.weight"},
    {"mtp.fc.weight", "nextn.eh_proj.weight"},
    {"mtp.pre_fc_norm_embedding.weight", "nextn.enorm.weight"},
    {"mtp.pre_fc_norm_hidden.weight", "nextn.hnorm.weight"},
    {"mtp.norm.weight", "nextn.shared_head_norm.weight"},
};

/* The rest of a name after "PREFIX" "N.", and N; or the whole name, and SIZE_MAX. */
static const char *split_layer(const char *name, const char *prefix, size_t *layer) {
    *layer = SIZE_MAX;
    if (!qw_str_starts(qw_str_of(name), prefix)) return name;
    char *end = NULL;
    size_t number = strtoul(name + strlen(prefix), &end, 10);
    if (*end != '.') return name;
    *layer = number;
    return end + 1;
}

static qw_status find_entry(const qw_reader *reader, const qw_tensor *tensor, const qw_entry **out,
                            qw_error *err) {
    const qw_catalog *catalog = &reader->catalog;
    size_t layer = 0;
    bool mtp = qw_str_starts(qw_str_of(tensor->name), QW_MTP_PREFIX);
    const char *ours = split_layer(tensor->name, mtp ? QW_MTP_PREFIX "layers." : "layers.", &layer);
    if (mtp) layer = reader->shape.layers; /* It is the block after the last. */
    char prefix[32] = "";
    if (layer != SIZE_MAX) snprintf(prefix, sizeof prefix, "blk.%zu.", layer);
    size_t i = 0;
    while (i < QW_COUNT(NAMES) && strcmp(ours, NAMES[i].ours) != 0) i++;
    bool known = i < QW_COUNT(NAMES);
    char name[128];
    snprintf(name, sizeof name, "%s%s", prefix, known ? NAMES[i].theirs : ours);
    *out = qw_catalog_find(catalog, "%s", name);
    if (!*out && known && NAMES[i].other)
        *out = qw_catalog_find(catalog, "%s%s", prefix, NAMES[i].other);
    return *out ? QW_OK : QW_FAIL_MISSING(catalog, name, err);
}

typedef struct {
    size_t first, total;
} row_share;

/* Which of the rows of an entry's matrices are the tensor's: some files fuse projections. */
static row_share share_of(const qw_shape *shape, const qw_tensor *tensor, const qw_entry *entry) {
    size_t rows = qw_tensor_matrix_rows(tensor);
    if (strstr(entry->name, "gate_up"))
        return (row_share){strstr(tensor->name, "up_proj") ? rows : 0, 2 * rows};
    if (!strstr(entry->name, "qkv") || !strstr(tensor->name, "self_attn"))
        return (row_share){0, rows};
    size_t queries = shape->heads * qw_shape_query_stride(shape);
    size_t keys = shape->kv_heads * shape->head_dim;
    size_t first = strstr(tensor->name, "q_proj")   ? 0
                   : strstr(tensor->name, "k_proj") ? queries
                                                    : queries + keys;
    return (row_share){first, queries + 2 * keys};
}

static qw_status check_type(const qw_entry *entry, qw_error *err) {
    if (qw_gguf_type_named(entry->type)) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "has type %s; qwarm reads " QW_GGUF_TYPE_NAMES,
                   entry->type);
}

static qw_status locate(qw_reader *reader, qw_tensor *tensor, const qw_entry *entry,
                        qw_error *err) {
    const qw_shape *shape = &reader->shape;
    size_t matrices = qw_tensor_matrices(tensor);
    row_share share = share_of(shape, tensor, entry);
    QW_TRY(check_type(entry, err));
    QW_TRY(qw_entry_expect(entry, matrices, share.total, tensor->cols, err));
    const qw_gguf_type *type = qw_gguf_type_named(entry->type);
    if (type->repack && tensor->kind >= QW_TENSOR_NORM)
        return QW_FAIL(err, QW_UNSUPPORTED, "has type %s, and must be F32, F16 or BF16",
                       type->name);
    qw_tensor_place *place = qw_reader_place(reader, tensor);
    place->blocks = type;
    /* llama.cpp rotates neighbours in Llama models, and its converter reorders the rows to suit. */
    if (shape->family == QW_FAMILY_LLAMA &&
        (strstr(tensor->name, "q_proj") || strstr(tensor->name, "k_proj")))
        place->interleaved_head = shape->head_dim;
    for (size_t i = 0; i < matrices; i++)
        place->matrices[i] = (qw_matrix_place){.values = qw_entry_place(entry, i, matrices),
                                               .first_row = share.first};
    tensor->stored = type->layout;
    tensor->converted =
        tensor->kind == QW_TENSOR_OFFSET_NORM || tensor->kind == QW_TENSOR_LOG_DECAY;
    return QW_OK;
}

static qw_status gguf_find(qw_source *source, qw_tensor *tensor, qw_error *err) {
    qw_reader *reader = (qw_reader *)source;
    const qw_entry *entry = NULL;
    QW_TRY(find_entry(reader, tensor, &entry, err));
    return qw_catalog_blame(&reader->catalog, entry, locate(reader, tensor, entry, err), err);
}

static bool is_known(const char *name) {
    for (size_t i = 0; i < QW_COUNT(NAMES); i++)
        if (!strcmp(name, NAMES[i].theirs) || (NAMES[i].other && !strcmp(name, NAMES[i].other)))
            return true;
    return false;
}

/* Vision and drafting tensors can be left out. A bias or a table of frequencies cannot. */
static qw_status check_entries(const qw_catalog *catalog, size_t layers, qw_error *err) {
    for (size_t i = 0; i < catalog->entries.count; i++) {
        const qw_entry *entry = &catalog->entries.items[i];
        size_t layer = 0;
        const char *name = split_layer(entry->name, "blk.", &layer);
        qw_str whole = qw_str_of(entry->name);
        bool acts =
            layer < layers || qw_str_starts(whole, "rope_") || qw_str_starts(whole, "output");
        qw_status st = QW_OK;
        if (i > 0 && strcmp(entry->name, entry[-1].name) == 0)
            st = QW_FAIL(err, QW_CORRUPT, "is listed twice");
        else if (acts && !is_known(name))
            st = QW_FAIL(err, QW_UNSUPPORTED, "has no place in the models that qwarm runs");
        QW_TRY(qw_catalog_blame(catalog, entry, st, err));
    }
    return QW_OK;
}

static qw_status check_numbering(const qw_gguf_header *header, size_t index, size_t parts,
                                 qw_error *err) {
    size_t number = index;
    size_t count = parts;
    QW_TRY(qw_gguf_read_size(header, "split.no", 0, QW_MIB, &number, err));
    QW_TRY(qw_gguf_read_size(header, "split.count", 0, QW_MIB, &count, err));
    if (number == index && qw_max(count, 1) == parts) return QW_OK;
    return QW_FAIL(err, QW_INVALID,
                   "this is part %zu of %zu, so its name must end in -%05zu-of-%05zu.gguf",
                   number + 1, count, number + 1, count);
}

/* The first part has the settings. */
static qw_status read_parts(qw_reader *reader, const char *path, qw_gguf_header *first,
                            qw_error *err) {
    qw_strings parts = qw_paths_of_parts(path);
    qw_status st = QW_OK;
    for (size_t i = 0; i < parts.count && st == QW_OK; i++) {
        qw_gguf_header later = {0};
        qw_gguf_header *header = i == 0 ? first : &later;
        st = qw_catalog_add_file(&reader->catalog, parts.items[i], err);
        if (st == QW_OK) st = qw_gguf_header_read(&reader->catalog, header, err);
        if (st == QW_OK) st = check_numbering(header, i, parts.count, err);
        if (st == QW_OK && i == 0) st = qw_gguf_shape(header, &reader->shape, err);
        if (st != QW_OK) qw_error_prefix(err, "%s", parts.items[i]);
        qw_gguf_header_free(&later);
    }
    qw_strings_free(&parts);
    qw_catalog_sort(&reader->catalog);
    return st;
}

static qw_status finish_shape(const qw_catalog *catalog, qw_shape *shape, qw_error *err) {
    const qw_entry *embedding = qw_catalog_find(catalog, EMBEDDING);
    if (!embedding) return QW_FAIL_MISSING(catalog, EMBEDDING, err);
    shape->vocab = embedding->dims[0];
    shape->tied = !qw_catalog_find(catalog, HEAD);
    qw_status st = QW_OK;
    if (shape->vocab == 0 || shape->vocab > QW_MAX_VOCAB)
        st = QW_FAIL(err, QW_UNSUPPORTED, "has %zu rows", shape->vocab);
    return qw_catalog_blame(catalog, embedding, st, err);
}

qw_status qw_gguf_open(const char *path, qw_shape *shape, qw_source **source,
                       qw_gguf_header *header, qw_error *err) {
    qw_reader *reader = qw_reader_create(gguf_find);
    qw_gguf_header first = {0};
    qw_status st = read_parts(reader, path, &first, err);
    if (st == QW_OK) st = check_entries(&reader->catalog, reader->shape.layers, err);
    if (st == QW_OK) st = finish_shape(&reader->catalog, &reader->shape, err);
    *shape = reader->shape;
    *source = st == QW_OK ? &reader->base : NULL;
    if (st != QW_OK) reader->base.close(&reader->base);
    if (st != QW_OK || !header) qw_gguf_header_free(&first);
    if (header) *header = first;
    return st;
}

static qw_status check_start(const qw_catalog *catalog, const qw_gguf_header *header,
                             qw_error *err) {
    qw_shape shape = {.layers = QW_MAX_LAYERS};
    if (qw_gguf_get(header, "general.architecture") &&
        !(qw_gguf_number(header, qw_gguf_get(header, "split.no"), 0) > 0))
        QW_TRY(qw_gguf_shape(header, &shape, err));
    for (size_t i = 0; i < catalog->entries.count; i++) {
        const qw_entry *entry = &catalog->entries.items[i];
        size_t layer = 0;
        const char *name = split_layer(entry->name, "blk.", &layer);
        bool needed = is_known(name) && (layer == SIZE_MAX || layer < shape.layers);
        if (!needed || check_type(entry, err) == QW_OK) continue;
        qw_error_prefix(err, "tensor '%s'", entry->name);
        return QW_UNSUPPORTED;
    }
    return QW_OK;
}

qw_status qw_gguf_check_start(const char *path, size_t bytes, qw_error *err) {
    qw_catalog catalog = {0};
    qw_gguf_header header = {0};
    qw_status st = qw_catalog_add_file(&catalog, path, err);
    if (st == QW_OK) {
        catalog.files.items[0].bytes = bytes;
        /* The header may go on beyond what has arrived. */
        bool whole = qw_gguf_header_read(&catalog, &header, err) == QW_OK;
        if (whole) st = check_start(&catalog, &header, err);
    }
    qw_gguf_header_free(&header);
    qw_catalog_free(&catalog);
    return st;
}
