/* table.h: an n-gram table in a model's files, which stay open and are read a row at a time. */
#pragma once
#include "formats/reader.h"

/* Consecutive rows of the table. */
typedef struct {
    qw_tensor tensor;           /* As after `find`. */
    const qw_entry *entries[3]; /* Its values, and any scales and offsets; or its records. */
} qw_table_shard;

typedef QW_ARRAY(qw_table_shard) qw_table_shards;

/* The table is the shards in order, of which there is at least one. It takes them even after a
 * failure, and holds the reader until it is closed. */
QW_MUST_USE qw_status qw_table_open(qw_reader *reader, qw_table_shards shards, qw_ngram_hash hash,
                                    qw_table **out, qw_error *err);
