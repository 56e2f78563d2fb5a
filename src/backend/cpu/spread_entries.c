#include "backend/cpu/spread_entries.h"

uint32_t qw_spread_entries[QW_CODEBOOK_ENTRIES][2];

static __attribute__((constructor)) void spread_entries(void) {
    for (size_t i = 0; i < QW_CODEBOOK_ENTRIES; i++) {
        uint32_t entry = qw_codebook_entries[i];
        qw_spread_entries[i][0] = (entry | entry << 12) & 0x0f0f0f0f;
        qw_spread_entries[i][1] = qw_spread_entries[i][0] << 4;
    }
}
