#include "store/files.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

enum { ID_DIGITS = 32 };

static const char *const PART_ENDINGS[] = {[QW_SEGMENT] = ".seg", [QW_SNAPSHOT] = ".snap"};
static const char *const STAGE_ENDINGS[] = {
    [QW_FILE_COMPLETE] = "", [QW_FILE_TEMPORARY] = ".tmp", [QW_FILE_QUARANTINED] = ".bad"};

char *qw_dir_path(qw_dir dir, const char *name) {
    return qw_format("%s/%s", dir.path, name);
}

int qw_dir_stat(qw_dir dir, const char *name, qw_file_info *out) {
    char *path = qw_dir_path(dir, name);
    int failure = dir.fs->stat(dir.fs, path, out);
    free(path);
    return failure;
}

int qw_dir_touch(qw_dir dir, const char *name, uint64_t modified_ns) {
    char *path = qw_dir_path(dir, name);
    int failure = dir.fs->touch(dir.fs, path, modified_ns);
    free(path);
    return failure;
}

int qw_dir_open(qw_dir dir, const char *name, qw_open_mode mode, int *file) {
    char *path = qw_dir_path(dir, name);
    int failure = dir.fs->open(dir.fs, path, mode, file);
    free(path);
    return failure;
}

int qw_dir_rename(qw_dir dir, const char *from, const char *to) {
    char *from_path = qw_dir_path(dir, from);
    char *to_path = qw_dir_path(dir, to);
    int failure = dir.fs->rename(dir.fs, from_path, to_path);
    free(to_path);
    free(from_path);
    return failure;
}

static int call_with_path(qw_dir dir, const char *name, int (*call)(const qw_fs *, const char *)) {
    char *path = qw_dir_path(dir, name);
    int failure = call(dir.fs, path);
    free(path);
    return failure;
}

int qw_dir_remove(qw_dir dir, const char *name) {
    return call_with_path(dir, name, dir.fs->remove);
}

int qw_dir_make_dir(qw_dir dir, const char *name) {
    return call_with_path(dir, name, dir.fs->make_dir);
}

int qw_dir_remove_dir(qw_dir dir, const char *name) {
    return call_with_path(dir, name, dir.fs->remove_dir);
}

int qw_dir_remove_all(qw_dir dir, qw_stored_files *files) {
    int first_failure = 0;
    for (size_t i = 0; i < files->count; i++) {
        int failure = qw_dir_remove(dir, files->items[i].name);
        if (failure != ENOENT && !first_failure) first_failure = failure;
    }
    free(files->items);
    *files = (qw_stored_files){0};
    return first_failure;
}

qw_stored_file qw_checkpoint_file(qw_digest id, qw_part part, size_t bytes) {
    qw_stored_file file = {.bytes = bytes};
    snprintf(file.name, sizeof file.name, "%.32s%.5s", qw_digest_hex(id).text, PART_ENDINGS[part]);
    return file;
}

qw_stored_file qw_file_in_stage(qw_stored_file file, qw_file_stage stage) {
    size_t length = strlen(file.name);
    snprintf(file.name + length, sizeof file.name - length, "%s", STAGE_ENDINGS[stage]);
    return file;
}

bool qw_parse_checkpoint_name(const char *name, qw_checkpoint_name *out) {
    if (!qw_digest_parse(name, &out->id)) return false;
    qw_str ending = qw_str_of(name + ID_DIGITS);
    out->part = qw_str_starts(ending, PART_ENDINGS[QW_SEGMENT]) ? QW_SEGMENT : QW_SNAPSHOT;
    if (!qw_str_starts(ending, PART_ENDINGS[out->part])) return false;
    ending = qw_str_from(ending, strlen(PART_ENDINGS[out->part]));
    for (size_t stage = 0; stage < QW_COUNT(STAGE_ENDINGS); stage++) {
        out->stage = (qw_file_stage)stage;
        if (qw_str_is(ending, STAGE_ENDINGS[stage])) return true;
    }
    return false;
}

qw_stored_file qw_record_file(qw_digest key) {
    qw_stored_file file = {0};
    snprintf(file.name, sizeof file.name, QW_RECORDS_DIR "/%.32s", qw_digest_hex(key).text);
    return file;
}

qw_stored_file qw_record_temporary_file(qw_digest key, uint32_t suffix) {
    qw_stored_file file = {0};
    snprintf(file.name, sizeof file.name, QW_RECORDS_DIR "/%.32s.%08x", qw_digest_hex(key).text,
             suffix);
    return file;
}

qw_digest qw_record_checksum(qw_digest key, qw_str value) {
    return qw_checksum(value.data, value.size, key.words[0]);
}

int qw_read_record_file(qw_dir dir, const char *name, qw_buf *out, qw_file_info *info) {
    int file = 0;
    int failure = qw_dir_stat(dir, name, info);
    if (!failure && (!info->is_regular || info->size > QW_MAX_RECORD_BYTES)) failure = EINVAL;
    if (!failure) failure = qw_dir_open(dir, name, QW_OPEN_READ, &file);
    if (failure) return failure;
    qw_buf_truncate(out, 0);
    failure = dir.fs->read(dir.fs, file, 0, qw_buf_extend(out, info->size), info->size);
    dir.fs->close(dir.fs, file);
    return failure;
}

bool qw_record_is_intact(qw_digest key, qw_str file) {
    if (file.size < sizeof(qw_digest)) return false;
    qw_digest checksum = qw_record_checksum(key, qw_str_from(file, sizeof checksum));
    return memcmp(file.data, &checksum, sizeof checksum) == 0;
}

static void add_if_record_name(void *files, const char *name) {
    qw_digest key;
    if (!qw_digest_parse(name, &key)) return;
    qw_stored_file file = qw_record_file(key);
    if (name[ID_DIGITS] == '.')
        file = qw_record_temporary_file(key, (uint32_t)strtoul(name + ID_DIGITS + 1, NULL, 16));
    if (strcmp(file.name + strlen(QW_RECORDS_DIR "/"), name) == 0)
        QW_PUSH((qw_stored_files *)files, file);
}

int qw_list_record_files(qw_dir dir, qw_stored_files *out) {
    char *path = qw_dir_path(dir, QW_RECORDS_DIR);
    int failure = dir.fs->list(dir.fs, path, add_if_record_name, out);
    free(path);
    return failure == ENOENT || failure == ENOTDIR ? 0 : failure;
}

/* A record that a crash cut short fails its checksum but may still hold part of a conversation.
 * It starts with 16 bytes that are not ASCII text, and then the start of a JSON object. */
static bool is_torn_record(qw_str file) {
    if (file.size <= sizeof(qw_digest) ||
        !qw_str_starts(qw_str_from(file, sizeof(qw_digest)), "{\""))
        return false;
    for (size_t i = 0; i < sizeof(qw_digest); i++) {
        uint8_t byte = (uint8_t)file.data[i];
        if (byte < '\t' || byte > '~') return true;
    }
    return false;
}

int qw_remove_record_file(qw_dir dir, const char *name) {
    qw_digest key;
    if (!qw_digest_parse(name + strlen(QW_RECORDS_DIR "/"), &key)) return 0;
    qw_buf file = {0};
    qw_file_info info;
    int failure = qw_read_record_file(dir, name, &file, &info);
    if (!failure &&
        (qw_record_is_intact(key, qw_buf_str(&file)) || is_torn_record(qw_buf_str(&file))))
        failure = qw_dir_remove(dir, name);
    qw_buf_free(&file);
    return failure == ENOENT || failure == EINVAL ? 0 : failure;
}
