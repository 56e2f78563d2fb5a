#include "base/units.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char PREFIXES[] = "KMGTP";

qw_short_text qw_format_bytes(size_t bytes) {
    qw_short_text out;
    if (bytes < QW_KIB) {
        snprintf(out.text, sizeof out.text, "%zu B", bytes);
        return out;
    }
    double value = (double)bytes / 1024;
    const char *prefix = PREFIXES;
    for (; value >= 1024 && prefix[1]; prefix++) value /= 1024;
    snprintf(out.text, sizeof out.text, "%.1f %ciB", value, *prefix);
    return out;
}

bool qw_parse_size(const char *text, size_t *out) {
    char *rest = NULL;
    double value = strtod(text, &rest);
    if (rest == text) return false;
    while (*rest == ' ') rest++;
    const char *prefix = *rest ? strchr(PREFIXES, toupper((unsigned char)*rest)) : NULL;
    if (prefix) {
        value *= (double)(QW_KIB << (10 * (prefix - PREFIXES)));
        rest += tolower((unsigned char)rest[1]) == 'i' ? 2 : 1;
    }
    if (*rest && strcasecmp(rest, "b") != 0) return false;
    if (!(value >= 0 && value < 0x1p62)) return false;
    *out = (size_t)value;
    return true;
}
