/* gguf_codebooks.h: repacks the GGUF types whose layouts have signs or indices (model/codebook.h).
 * Each function is a qw_gguf_type's `repack`. */
#pragma once
#include "formats/repack.h"

void qw_repack_q1_0(qw_byte_rows blocks, uint8_t *out);
void qw_repack_tq1_0(qw_byte_rows blocks, uint8_t *out);
void qw_repack_iq1_s(qw_byte_rows blocks, uint8_t *out);
void qw_repack_iq1_m(qw_byte_rows blocks, uint8_t *out);
void qw_repack_iq2_xxs(qw_byte_rows blocks, uint8_t *out);
void qw_repack_iq2_xs(qw_byte_rows blocks, uint8_t *out);
void qw_repack_iq2_s(qw_byte_rows blocks, uint8_t *out);
void qw_repack_iq3_xxs(qw_byte_rows blocks, uint8_t *out);
void qw_repack_iq3_s(qw_byte_rows blocks, uint8_t *out);
