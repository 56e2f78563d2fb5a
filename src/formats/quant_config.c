#include "formats/quant_config.h"

#include <strings.h>

#include "base/file.h"

static bool text_is(const qw_json *settings, const char *key, const char *text) {
    return strcasecmp(qw_json_get_text(settings, key).data, text) == 0;
}

/* Accepts an absent key, and one or two values. */
static qw_status expect_text(const qw_json *settings, const char *key, const char *one,
                             const char *other, qw_error *err) {
    qw_str text = qw_json_get_text(settings, key);
    if (text.size == 0 || text_is(settings, key, one) || (other && text_is(settings, key, other)))
        return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "'%s' is '%.64s'; qwarm reads %s%s%s", key, text.data, one,
                   other ? " and " : "", other ? other : "");
}

static qw_status check_bits(const qw_json *settings, const char *key, size_t most, qw_error *err) {
    size_t bits = 4;
    QW_TRY(qw_json_read_size(settings, key, 1, 32, &bits, err));
    if (bits == 4 || bits == most) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED, "'%s' is %zu; qwarm reads 4%s", key, bits,
                   most == 8 ? " and 8" : "");
}

static qw_status check_mlx_mode(const qw_json *settings, qw_error *err) {
    static const char *const MODES[] = {"", "affine", "mxfp4", "mxfp8", "nvfp4"};
    for (size_t i = 0; i < QW_COUNT(MODES); i++)
        if (text_is(settings, "mode", MODES[i])) return QW_OK;
    return QW_FAIL(err, QW_UNSUPPORTED,
                   "'mode' is '%.64s'; qwarm reads affine, mxfp4, mxfp8 and nvfp4",
                   qw_json_get_text(settings, "mode").data);
}

static qw_status check_mlx(const qw_json *settings, qw_error *err) {
    for (qw_json_member m = qw_json_first(settings); m.key; m = qw_json_next(m))
        QW_TRY(check_mlx_mode(m.value, err));
    return check_mlx_mode(settings, err);
}

static qw_status check_fp8(const qw_json *settings, qw_error *err) {
    const qw_json *block = qw_json_get(settings, "weight_block_size");
    for (size_t i = 0; block && i < 2; i++) {
        size_t size = 0;
        if (!qw_json_as_size(qw_json_at(block, i), SIZE_MAX, &size) || size != QW_FP8_BLOCK)
            return QW_FAIL(err, QW_UNSUPPORTED, "FP8's 'weight_block_size' must be [%d, %d]",
                           QW_FP8_BLOCK, QW_FP8_BLOCK);
    }
    return QW_OK;
}

static qw_status parse_gptq(const qw_json *settings, qw_int_scheme *out, qw_error *err) {
    const char *format =
        qw_json_get(settings, "checkpoint_format") ? "checkpoint_format" : "format";
    QW_TRY(check_bits(settings, "bits", 8, err));
    QW_TRY(expect_text(settings, format, "gptq", "gptq_v2", err));
    if (qw_json_is_true(qw_json_get(settings, "desc_act")) &&
        !qw_json_is_true(qw_json_get(settings, "static_groups")))
        return QW_FAIL(err, QW_UNSUPPORTED, QW_ACT_ORDER_REFUSAL);
    *out = (qw_int_scheme){.packing = QW_PACKING_GPTQ,
                           .zero_bias = !text_is(settings, format, "gptq_v2")};
    return qw_json_read_bool(settings, "sym", &out->symmetric, err);
}

static qw_status parse_awq(const qw_json *settings, qw_int_scheme *out, qw_error *err) {
    *out = (qw_int_scheme){.packing = QW_PACKING_AWQ};
    QW_TRY(check_bits(settings, "bits", 4, err));
    return expect_text(settings, "version", "gemm", NULL, err);
}

/* AutoRound writes AWQ's packing, or either version of GPTQ's. */
static qw_status parse_auto_round(const qw_json *settings, qw_int_scheme *out, qw_error *err) {
    static const struct {
        const char *name;
        qw_int_scheme scheme;
    } FORMATS[] = {
        {"", {QW_PACKING_GPTQ, 1}},
        {"auto_round:auto_gptq", {QW_PACKING_GPTQ, 1}},
        {"auto_round:gptqmodel", {QW_PACKING_GPTQ, 0}},
        {"auto_round", {QW_PACKING_GPTQ, 0}},
        {"auto_round:auto_awq", {QW_PACKING_AWQ, 0}},
    };
    size_t i = 0;
    while (i < QW_COUNT(FORMATS) && !text_is(settings, "packing_format", FORMATS[i].name)) i++;
    if (i == QW_COUNT(FORMATS))
        return QW_FAIL(err, QW_UNSUPPORTED, "unsupported 'packing_format' '%.64s'",
                       qw_json_get_text(settings, "packing_format").data);
    *out = FORMATS[i].scheme;
    QW_TRY(expect_text(settings, "data_type", "int", NULL, err));
    QW_TRY(check_bits(settings, "bits", out->packing == QW_PACKING_AWQ ? 4 : 8, err));
    return qw_json_read_bool(settings, "sym", &out->symmetric, err);
}

static qw_status parse_compressed_tensors(const qw_json *settings, qw_int_scheme *out,
                                          qw_error *err) {
    *out = (qw_int_scheme){.packing = QW_PACKING_COMPRESSED_TENSORS};
    QW_TRY(expect_text(settings, "format", "pack-quantized", NULL, err));
    QW_TRY(expect_text(qw_json_get(settings, "sparsity_config"), "format", "dense", NULL, err));
    if (qw_json_first(qw_json_get(settings, "transform_config")).key)
        return QW_FAIL(err, QW_UNSUPPORTED, "weights with a 'transform_config' are unsupported");
    const qw_json *groups = qw_json_get(settings, "config_groups");
    for (qw_json_member m = qw_json_first(groups); m.key; m = qw_json_next(m)) {
        const qw_json *weights = qw_json_get(m.value, "weights");
        QW_TRY(check_bits(weights, "num_bits", 8, err));
        QW_TRY(expect_text(weights, "type", "int", NULL, err));
        QW_TRY(expect_text(weights, "strategy", "group", "channel", err));
        if (text_is(weights, "actorder", "group") || text_is(weights, "actorder", "dynamic"))
            return QW_FAIL(err, QW_UNSUPPORTED, QW_ACT_ORDER_REFUSAL);
        /* If any group is symmetric, a tensor may have no zero points. */
        bool symmetric = true;
        QW_TRY(qw_json_read_bool(weights, "symmetric", &symmetric, err));
        out->symmetric |= symmetric;
    }
    return QW_OK;
}

static qw_status parse(const qw_json *config, qw_int_scheme *out, qw_error *err) {
    const qw_json *settings = qw_json_get(config, "quantization");
    if (!settings) settings = qw_json_get(config, "quantization_config");
    const char *method = qw_json_get_text(settings, "quant_method").data;
    if (!method[0]) return check_mlx(settings, err);
    /* The weights only work on activations that are rotated as well. */
    if (qw_json_get(settings, "spinquant_config") || qw_json_get(settings, "rotation_config"))
        return QW_FAIL(err, QW_UNSUPPORTED, "weights with a rotation are unsupported");
    if (!strcasecmp(method, "fp8")) return check_fp8(settings, err);
    if (!strcasecmp(method, "gptq")) return parse_gptq(settings, out, err);
    if (!strcasecmp(method, "awq")) return parse_awq(settings, out, err);
    if (!strcasecmp(method, "auto-round")) return parse_auto_round(settings, out, err);
    if (!strcasecmp(method, "compressed-tensors"))
        return parse_compressed_tensors(settings, out, err);
    return QW_FAIL(err, QW_UNSUPPORTED,
                   "'quant_method' is '%.64s'; qwarm reads fp8, gptq, awq, auto-round, "
                   "compressed-tensors and MLX's files",
                   method);
}

qw_status qw_quant_config_parse(const qw_json *root, qw_int_scheme *out, qw_error *err) {
    *out = (qw_int_scheme){0};
    qw_status st = parse(qw_json_get(root, "text_config"), out, err);
    if (st == QW_OK) st = parse(root, out, err);
    if (st != QW_OK) qw_error_prefix(err, "quantisation");
    return st;
}

qw_status qw_quant_config_read(const char *dir, qw_int_scheme *out, qw_error *err) {
    if (qw_file_exists(dir, "hadamard_packing.json"))
        return QW_FAIL(err, QW_UNSUPPORTED, "%s: weights with a Hadamard rotation are unsupported",
                       dir);
    qw_json *root = NULL;
    QW_TRY(qw_json_load(dir, "config.json", &root, err));
    qw_status st = qw_quant_config_parse(root, out, err);
    qw_json_free(root);
    return st;
}
