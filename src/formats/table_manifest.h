/* table_manifest.h: the JSON file that mlx-vlm's 'ple_storage' names. It says where the n-gram
 * table lies: in byte ranges of safetensors files, or in a bare file with one record a row. */
#pragma once
#include "formats/catalog.h"

/* The entries have MLX's names under this stem, "ngram_embedding.shard_0.weight" and so on. */
#define QW_MANIFEST_STEM "ple_storage."

/* Ends the name of an entry that spans a file of records. Each record has one row of the codes,
 * the scales and any offsets, and their own entries point into the first record. */
#define QW_RECORDS_SUFFIX ".records"

typedef struct {
    char *name;       /* NULL if the model has no manifest; then the rest is empty. */
    qw_strings files; /* These and `name` are relative to the model's folder, and inside it. */
    QW_ARRAY(qw_entry) entries; /* Their places count in `files`, and are not yet checked. */
    size_t records_bytes;       /* The size of the file of records, or 0 for byte ranges. */
    /* 'source_root' leads out of the model's folder, so `files` are those beside the manifest. */
    bool is_root_outside;
} qw_table_manifest;

/* Reads dir/config.json and the manifest, and no other file. Free `out` even after a failure. */
QW_MUST_USE qw_status qw_table_manifest_read(const char *dir, qw_table_manifest *out,
                                             qw_error *err);
void qw_table_manifest_free(qw_table_manifest *manifest);
