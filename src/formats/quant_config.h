/* quant_config.h: the quantisation settings in config.json. A tensor's own type and shape show most
 * of how it is stored. These settings give the rest, and let an unsupported scheme be refused by
 * name before it is downloaded. */
#pragma once
#include "base/json.h"
#include "formats/packed_ints.h"

#define QW_ACT_ORDER_REFUSAL "groups in activation order (desc_act, actorder) are unsupported"

/* Sets all of *out but the bits and the group size, which vary by tensor. */
QW_MUST_USE qw_status qw_quant_config_parse(const qw_json *root, qw_int_scheme *out, qw_error *err);
/* The same for dir/config.json. It also refuses a folder whose weights are rotated. */
QW_MUST_USE qw_status qw_quant_config_read(const char *dir, qw_int_scheme *out, qw_error *err);
