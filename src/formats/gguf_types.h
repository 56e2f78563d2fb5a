/* gguf_types.h: the types of GGUF's tensors, and how each becomes a layout. */
#pragma once
#include "formats/repack.h"

typedef struct {
    const char *name;
    uint32_t cols, bytes; /* Of a block in the file; 0 for an unsupported type. */
    qw_layout layout;
    /* Writes one block of the layout from one block of each of 16 rows. NULL for floats. */
    void (*repack)(qw_byte_rows blocks, uint8_t *out);
} qw_gguf_type;

#define QW_GGUF_TYPE_NAMES                                                                         \
    "F32, F16, BF16, F8_E4M3, Q1_0 to Q8_0, Q2_K to Q6_K, and the IQ, TQ and FP4 types"

/* NULL if the number has no name. */
const qw_gguf_type *qw_gguf_type_of(uint32_t number);

/* NULL unless qwarm reads the type. */
const qw_gguf_type *qw_gguf_type_named(const char *name);
