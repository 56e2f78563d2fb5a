#include "store/format.h"

/* Sizes in a valid header stay below these, so sums of them cannot overflow. */
#define MAX_SECTION_BYTES ((uint64_t)1 << 48)
#define MAX_POSITION ((uint64_t)1 << 40)

static const char MAGIC[][8] = {[QW_SEGMENT] = {'Q', 'W', 'A', 'R', 'M', 'S', 'E', 'G'},
                                [QW_SNAPSHOT] = {'Q', 'W', 'A', 'R', 'M', 'S', 'N', 'P'}};

const char *qw_save_kind_name(uint32_t kind) {
    static const char *const NAMES[] = {"interval", "tools", "system", "human", "divergence",
                                        "progress", "undo",  "tip",    "parked"};
    return kind < QW_COUNT(NAMES) ? NAMES[kind] : "other";
}

qw_digest qw_header_section_digest(const qw_header *header) {
    return qw_sha256(header->sections, header->section_count * sizeof(qw_section));
}

qw_digest qw_header_id(const qw_header *segment) {
    qw_digest parts[] = {segment->about.parent, qw_header_section_digest(segment),
                         segment->about.snapshot_digest};
    return qw_sha256(parts, sizeof parts);
}

static qw_digest checksum_of(const qw_header *header) {
    return qw_checksum(header, offsetof(qw_header, checksum), 0);
}

void qw_header_seal(qw_header *header, qw_part part) {
    memcpy(header->magic, MAGIC[part], sizeof header->magic);
    header->version = QW_STORE_VERSION;
    header->checksum = checksum_of(header);
}

static bool is_consistent(const qw_header *header, qw_part part) {
    const qw_description *about = &header->about;
    if (header->section_count > QW_MAX_SECTIONS || about->first_token >= about->end_token ||
        about->start.offset >= about->end.offset || about->end.offset > MAX_POSITION ||
        about->end_token > MAX_POSITION || about->snapshot_bytes > MAX_SECTION_BYTES ||
        about->model[sizeof about->model - 1] != '\0')
        return false;
    for (size_t i = 0; i < header->section_count; i++)
        if (header->sections[i].size > MAX_SECTION_BYTES || header->sections[i].unit_bytes == 0)
            return false;
    if (part == QW_SNAPSHOT)
        return qw_digest_equal(qw_header_section_digest(header), about->snapshot_digest);
    const qw_section *anchors = &header->sections[QW_SECTION_ANCHORS];
    const qw_section *tokens = &header->sections[QW_SECTION_TOKENS];
    return header->section_count >= QW_FIRST_PAYLOAD && anchors->tag == QW_TAG_ANCHORS &&
           anchors->size ==
               qw_anchors_between(about->start.offset, about->end.offset) * sizeof(uint64_t) &&
           tokens->tag == QW_TAG_TOKENS &&
           tokens->size == (about->end_token - about->first_token) * sizeof(qw_token) &&
           qw_digest_equal(qw_header_id(header), about->id);
}

qw_status qw_header_check(const qw_header *header, qw_part part, qw_digest id, qw_error *err) {
    if (!qw_digest_equal(checksum_of(header), header->checksum))
        return QW_FAIL(err, QW_CORRUPT, "its header is damaged");
    if (header->version > QW_STORE_VERSION)
        return QW_FAIL(err, QW_UNSUPPORTED, "it has format version %u", header->version);
    if (memcmp(header->magic, MAGIC[part], sizeof header->magic) != 0 ||
        !qw_digest_equal(header->about.id, id))
        return QW_FAIL(err, QW_CORRUPT, "it holds the contents of another file");
    if (!is_consistent(header, part)) return QW_FAIL(err, QW_CORRUPT, "its header is inconsistent");
    return QW_OK;
}

size_t qw_header_offset(const qw_header *header, size_t index) {
    size_t offset = sizeof *header;
    for (size_t i = 0; i < index; i++) offset += header->sections[i].size;
    return offset;
}
