/* hash.h: SHA-256 for names and keys, XXH3-128 for checksums of bulk data. */
#pragma once
#include "base/common.h"

/* 128 bits that name or check some content. */
typedef struct {
    uint64_t words[2];
} qw_digest;

static inline bool qw_digest_equal(qw_digest a, qw_digest b) {
    return a.words[0] == b.words[0] && a.words[1] == b.words[1];
}

typedef struct {
    char text[65];
} qw_hex;

qw_hex qw_hex_of(const void *bytes, size_t size); /* At most 32 bytes. */
qw_hex qw_digest_hex(qw_digest digest);
/* Reads the first 32 characters of text, which must be lower-case hex. */
QW_MUST_USE bool qw_digest_parse(const char *text, qw_digest *out);

/* The first 128 bits of SHA-256. */
qw_digest qw_sha256(const void *data, size_t size);

qw_digest qw_checksum(const void *data, size_t size, uint64_t seed);

/* qw_checksum with seed 0, over data that arrives in pieces. */
typedef struct XXH3_state_s qw_checksummer;
qw_checksummer *qw_checksummer_begin(void);
void qw_checksummer_add(qw_checksummer *sum, const void *data, size_t size);
qw_digest qw_checksummer_end(qw_checksummer *sum); /* Frees it. */

/* Unpredictable bits, for ids and default seeds. */
uint64_t qw_entropy(void);
