/* byte_level.h: the parts of byte-level BPE that tokenizer.json and GGUF share. */
#pragma once
#include "text/vocab.h"

#define QW_GPT2_PATTERN                                                                            \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

#define QW_QWEN_PATTERN                                                                            \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}|"                   \
    " ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* These add a token or the next merge from its spelling in GPT-2's alphabet of one printable
 * character per byte. They fail on any other character, or if a merge's tokens are unknown. They
 * overwrite `scratch`. */
QW_MUST_USE bool qw_byte_level_add(qw_vocab *vocab, qw_token id, qw_str spelling, qw_buf *scratch);
QW_MUST_USE bool qw_byte_level_merge(qw_vocab *vocab, qw_str left, qw_str right, qw_buf *scratch);
