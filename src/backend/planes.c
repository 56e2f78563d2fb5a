#include "backend/token_log.h"

size_t qw_list_planes(const qw_shape *shape, bool with_mtp, qw_plane planes[QW_MAX_PLANES]) {
    bool indexed = shape->index_budget > 0;
    size_t index_bytes = QW_INDEX_DIM * sizeof(qw_half);
    size_t output_bytes = qw_shape_residual_width(shape) * sizeof(float);
    const struct {
        bool present;
        qw_plane plane;
    } all[QW_MAX_PLANES] = {
        [QW_PLANE_KV] = {true,
                         {"KV16", QW_PLANE_ROWS, qw_shape_kv_row_bytes(shape),
                          .compressible = !shape->quantized_kv}},
        [QW_PLANE_DELTA] = {true,
                            {"STAT", QW_PLANE_STATE, qw_shape_layer_state_bytes(shape),
                             qw_shape_delta_layers(shape)}},
        [QW_PLANE_INDEX] = {indexed, {"INDX", QW_PLANE_ROWS, qw_shape_index_row_bytes(shape)}},
        [QW_PLANE_TOKENS] = {indexed, {"TLOG", QW_PLANE_ROWS, sizeof(qw_logged_token)}},
        [QW_PLANE_NGRAM] = {shape->ngram.width > 0,
                            {"NGRM", QW_PLANE_STATE, QW_NGRAM_HISTORY * output_bytes, 1}},
        [QW_PLANE_MTP_KV] = {with_mtp, {"MTPK", QW_PLANE_ROWS, qw_shape_layer_row_bytes(shape)}},
        [QW_PLANE_MTP_INDEX] = {with_mtp && indexed, {"MTPI", QW_PLANE_ROWS, index_bytes}},
        [QW_PLANE_MTP_OUTPUT] = {with_mtp, {"MTPO", QW_PLANE_STATE, output_bytes, 1}},
    };
    size_t count = 0;
    for (qw_plane_id id = QW_PLANE_KV; id <= QW_PLANE_MTP_OUTPUT; id++) {
        if (!all[id].present) continue;
        planes[count] = all[id].plane;
        planes[count].id = id;
        if (shape->quantized_kv && (id == QW_PLANE_KV || id == QW_PLANE_MTP_KV))
            memcpy(planes[count].tag, id == QW_PLANE_KV ? "KVQ8" : "MTP8", 4);
        planes[count++].drafts_only = id >= QW_PLANE_MTP_KV;
    }
    return count;
}
