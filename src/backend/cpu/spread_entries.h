/* spread_entries.h: the codebooks in the form that the CPU's scalar look-ups join fastest.
 *
 * A spread pair is a word with two entries of codebook.h. Its bytes are a quad's columns in order,
 * with the first entry in their low nibbles and the second in their high ones. */
#pragma once
#include "model/codebook.h"

/* Each entry as the first of a pair, and as the second. It is filled before main. */
extern uint32_t qw_spread_entries[QW_CODEBOOK_ENTRIES][2];
