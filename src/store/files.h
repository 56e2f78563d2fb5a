/* files.h: the names of the files in a cache folder, and which of them are qwarm's. Nothing else in
 * the folder is ever changed or removed. */
#pragma once
#include "base/fs.h"
#include "store/format.h"

#define QW_RECORDS_DIR "notes"

typedef struct {
    const qw_fs *fs;
    const char *path;
} qw_dir;

/* `name` within the folder. The caller frees it. */
char *qw_dir_path(qw_dir dir, const char *name);

/* The calls of qw_fs, by a name within the folder. */
int qw_dir_stat(qw_dir dir, const char *name, qw_file_info *out);
int qw_dir_touch(qw_dir dir, const char *name, uint64_t modified_ns);
int qw_dir_open(qw_dir dir, const char *name, qw_open_mode mode, int *file);
int qw_dir_rename(qw_dir dir, const char *from, const char *to);
int qw_dir_remove(qw_dir dir, const char *name);
int qw_dir_make_dir(qw_dir dir, const char *name);
int qw_dir_remove_dir(qw_dir dir, const char *name);

typedef struct {
    char name[56]; /* Within the folder. */
    size_t bytes;
} qw_stored_file;

typedef QW_ARRAY(qw_stored_file) qw_stored_files;

/* Removes the files and frees the list. Returns the first errno other than ENOENT, or 0. */
int qw_dir_remove_all(qw_dir dir, qw_stored_files *files);

/* --- Checkpoints --- */

qw_stored_file qw_checkpoint_file(qw_digest id, qw_part part, size_t bytes);

typedef enum { QW_FILE_COMPLETE, QW_FILE_TEMPORARY, QW_FILE_QUARANTINED } qw_file_stage;

/* The name that a complete file has in another stage. */
qw_stored_file qw_file_in_stage(qw_stored_file file, qw_file_stage stage);

typedef struct {
    qw_digest id;
    qw_part part;
    qw_file_stage stage;
} qw_checkpoint_name;

/* False unless `name` is exactly what the two calls above can give. */
QW_MUST_USE bool qw_parse_checkpoint_name(const char *name, qw_checkpoint_name *out);

/* --- Reply records. A file holds a checksum, seeded by the key, and then the value. --- */

#define QW_MAX_RECORD_BYTES (64 * QW_MIB)

qw_stored_file qw_record_file(qw_digest key);
/* Several threads may write one key at once, so each gives its own `suffix`. */
qw_stored_file qw_record_temporary_file(qw_digest key, uint32_t suffix);

qw_digest qw_record_checksum(qw_digest key, qw_str value);

/* Replaces `out` with the whole file, checksum included. Returns 0 or an errno. */
QW_MUST_USE int qw_read_record_file(qw_dir dir, const char *name, qw_buf *out, qw_file_info *info);
bool qw_record_is_intact(qw_digest key, qw_str file);

/* Appends the files that are named as records are, temporary ones too. Returns 0 or an errno. */
QW_MUST_USE int qw_list_record_files(qw_dir dir, qw_stored_files *out);

/* Removes one of those if its contents show that qwarm wrote it; other programs also name files by
 * 32 hex digits. Returns an errno if it could not be read or removed. */
int qw_remove_record_file(qw_dir dir, const char *name);
