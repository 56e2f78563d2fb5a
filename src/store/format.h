/* format.h: the files of a checkpoint, as docs/store.md specifies them. Released stores must stay
 * readable: change nothing here without a new version. */
#pragma once
#include "base/error.h"
#include "base/hash.h"
#include "store/key.h"

enum { QW_STORE_VERSION = 1, QW_MAX_SECTIONS = 8 };

#define QW_TAG(a, b, c, d)                                                                         \
    ((uint32_t)(a) | (uint32_t)(b) << 8 | (uint32_t)(c) << 16 | (uint32_t)(d) << 24)
#define QW_TAG_ANCHORS QW_TAG('A', 'N', 'C', 'H')
#define QW_TAG_TOKENS QW_TAG('T', 'O', 'K', 'S')

/* A segment starts with these two sections. */
enum { QW_SECTION_ANCHORS, QW_SECTION_TOKENS, QW_FIRST_PAYLOAD };

typedef enum { QW_SEGMENT, QW_SNAPSHOT } qw_part;

/* Why a checkpoint was written; docs/store.md describes each. The values are stored in files. */
typedef enum {
    QW_SAVE_INTERVAL,
    QW_SAVE_TOOLS,
    QW_SAVE_SYSTEM,
    QW_SAVE_HUMAN,
    QW_SAVE_DIVERGENCE,
    QW_SAVE_PROGRESS, /* A prefill that was cancelled or pre-empted. */
    QW_SAVE_UNDO,
    QW_SAVE_TIP,
    QW_SAVE_PARKED,
} qw_save_kind;

const char *qw_save_kind_name(uint32_t kind);

/* The request continued an earlier conversation, so eviction does not take it for a one-off. */
#define QW_FLAG_CONTINUED 1U

typedef struct {
    uint32_t tag;
    uint32_t unit_bytes; /* A reader gets the section in multiples of this. */
    uint64_t size;
    qw_digest checksum;
} qw_section;

/* What both files of a checkpoint say about it. */
typedef struct {
    qw_digest namespace_id, id;
    qw_digest parent;          /* The namespace, for a checkpoint that starts at token 0. */
    qw_digest snapshot_digest; /* Of the snapshot's section table; zero if it never had one. */
    uint64_t first_token, end_token;
    qw_point start, end;
    uint64_t snapshot_bytes; /* Of the snapshot's file. */
    uint64_t created_ns;
    uint32_t kind, flags;
    char model[88]; /* Only shown in listings. */
} qw_description;

typedef struct {
    char magic[8];
    uint32_t version, section_count;
    qw_description about;
    qw_section sections[QW_MAX_SECTIONS]; /* Their bytes follow the header, in this order. */
    qw_digest checksum;
} qw_header;

_Static_assert(sizeof(qw_header) == 512, "the header has no padding");

qw_digest qw_header_section_digest(const qw_header *header);

/* The checkpoint's id, computed from its segment's header. */
qw_digest qw_header_id(const qw_header *segment);

/* Fills in the magic, version and checksum. */
void qw_header_seal(qw_header *header, qw_part part);

/* Checks a header that was read from the file of `id`. QW_UNSUPPORTED if a later release wrote it;
 * otherwise QW_CORRUPT unless it is valid. */
QW_MUST_USE qw_status qw_header_check(const qw_header *header, qw_part part, qw_digest id,
                                      qw_error *err);

/* Where section `index` starts in the file. */
size_t qw_header_offset(const qw_header *header, size_t index);

static inline size_t qw_header_file_bytes(const qw_header *header) {
    return qw_header_offset(header, header->section_count);
}
