#include "backend/backend.h"

size_t qw_list_planes(const qw_shape *shape, bool with_mtp, qw_plane planes[QW_MAX_PLANES]) {
    planes[QW_PLANE_KV] =
        (qw_plane){"KV16", QW_PLANE_ROWS, qw_shape_kv_row_bytes(shape), .compressible = true};
    planes[QW_PLANE_DELTA] = (qw_plane){"STAT", QW_PLANE_STATE, qw_shape_layer_state_bytes(shape),
                                        qw_shape_delta_layers(shape)};
    if (!with_mtp) return QW_PLANE_DELTA + 1;
    planes[QW_PLANE_MTP_KV] =
        (qw_plane){"MTPK", QW_PLANE_ROWS, qw_shape_mtp_row_bytes(shape), .drafts_only = true};
    planes[QW_PLANE_MTP_OUTPUT] =
        (qw_plane){"MTPO", QW_PLANE_STATE, shape->hidden * sizeof(float), 1, .drafts_only = true};
    return QW_PLANE_MTP_OUTPUT + 1;
}
