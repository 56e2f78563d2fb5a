/* byte_level.h: what the files of byte-level BPE tokenizers have in common. */
#pragma once
#include "text/vocab.h"

#define QW_GPT2_PATTERN                                                                            \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

#define QW_QWEN_PATTERN                                                                            \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}|"                   \
    " ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* These add a token or the next merge from its spelling, which has a visible character for each
 * byte. They fail if it has another, or if a merge's tokens are unknown. `scratch` is replaced. */
QW_MUST_USE bool qw_byte_level_add(qw_vocab *vocab, qw_token id, qw_str spelling, qw_buf *scratch);
QW_MUST_USE bool qw_byte_level_merge(qw_vocab *vocab, qw_str left, qw_str right, qw_buf *scratch);
