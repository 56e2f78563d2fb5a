/* charset.h: sets of Unicode code points. */
#pragma once
#include "base/buffer.h"
#include "base/memory.h"
#include "grammar/work.h"

enum { QW_LAST_CODE_POINT = 0x10ffff, QW_FIRST_SURROGATE = 0xd800, QW_LAST_SURROGATE = 0xdfff };

typedef struct {
    uint32_t low, high; /* Inclusive. */
} qw_char_range;

/* Starts zeroed. Free its items. */
typedef QW_ARRAY(qw_char_range) qw_charset;

void qw_charset_add(qw_charset *set, uint32_t low, uint32_t high);

/* Sorts the ranges and merges those that touch. qw_charset_has needs this. */
void qw_charset_normalize(qw_charset *set);
bool qw_charset_has(const qw_charset *set, uint32_t code);
void qw_charset_invert(qw_charset *set);

/* A bit for each Unicode general category that the name covers, as in \p{L}; 0 if it is unknown. */
uint32_t qw_categories_named(qw_str name);
void qw_charset_add_categories(qw_charset *set, uint32_t categories, qw_work_budget *budget);

/* Removes the first character of valid, non-empty UTF-8, and returns it. */
uint32_t qw_next_code_point(qw_str *text);
