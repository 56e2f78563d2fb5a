#include "base/hash.h"

#include <assert.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#ifdef QW_XXH_DISPATCH
#include <xxh_x86dispatch.h> /* The same hashes, with the widest vectors that the processor has. */
#endif

static const char HEX_DIGITS[] = "0123456789abcdef";

qw_hex qw_hex_of(const void *bytes, size_t size) {
    qw_hex hex = {0};
    assert(2 * size < sizeof hex.text);
    for (size_t i = 0; i < size; i++) {
        hex.text[2 * i] = HEX_DIGITS[((const uint8_t *)bytes)[i] >> 4];
        hex.text[2 * i + 1] = HEX_DIGITS[((const uint8_t *)bytes)[i] & 15];
    }
    return hex;
}

qw_hex qw_digest_hex(qw_digest digest) {
    return qw_hex_of(&digest, sizeof digest);
}

bool qw_digest_parse(const char *text, qw_digest *out) {
    uint8_t bytes[sizeof *out] = {0};
    if (strspn(text, HEX_DIGITS) < 2 * sizeof bytes) return false;
    for (size_t i = 0; i < 2 * sizeof bytes; i++)
        bytes[i / 2] = (uint8_t)(bytes[i / 2] << 4 | (strchr(HEX_DIGITS, text[i]) - HEX_DIGITS));
    memcpy(out, bytes, sizeof bytes);
    return true;
}

qw_digest qw_sha256(const void *data, size_t size) {
    unsigned char whole[SHA256_DIGEST_LENGTH];
    SHA256(data, size, whole);
    qw_digest digest;
    memcpy(&digest, whole, sizeof digest);
    return digest;
}

static qw_digest from_xxh(XXH128_hash_t hash) {
    return (qw_digest){{hash.low64, hash.high64}};
}

qw_digest qw_checksum(const void *data, size_t size, uint64_t seed) {
    return from_xxh(XXH3_128bits_withSeed(data, size, seed));
}

qw_checksummer *qw_checksummer_begin(void) {
    qw_checksummer *sum = XXH3_createState();
    if (!sum) abort();
    XXH3_128bits_reset(sum);
    return sum;
}

void qw_checksummer_add(qw_checksummer *sum, const void *data, size_t size) {
    XXH3_128bits_update(sum, data, size);
}

qw_digest qw_checksummer_end(qw_checksummer *sum) {
    qw_digest digest = from_xxh(XXH3_128bits_digest(sum));
    XXH3_freeState(sum);
    return digest;
}

uint64_t qw_entropy(void) {
    uint64_t bits = 0;
    if (RAND_bytes((unsigned char *)&bits, sizeof bits) != 1) abort();
    return bits;
}
