#include "hub/remove.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "formats/file_names.h"
#include "hub/cache.h"
#include "hub/folders.h"

typedef struct {
    char *root, *snapshots; /* The repository's folder, and its folder of snapshots. */
    size_t freed_bytes;
} removal;

static const char *base_name(const char *path) {
    return path + qw_str_find_last(qw_str_of(path), QW_STR("/")) + 1;
}

static bool matches(const char *path, const char *pattern) {
    return fnmatch(pattern, base_name(path), FNM_CASEFOLD) == 0;
}

/* Whether the file is of no use without a model's weights. */
static bool is_companion(const char *path) {
    static const char *const PATTERNS[] = {"*.json",         "*.jinja",  "*.txt",    "*.md",
                                           ".gitattributes", "LICENSE*", "*mmproj*", "mtp-*.gguf"};
    for (size_t i = 0; i < QW_COUNT(PATTERNS); i++)
        if (matches(path, PATTERNS[i])) return true;
    return false;
}

static bool is_unfinished(const char *path) {
    return matches(path, "*.incomplete") || matches(path, "*.downloadInProgress");
}

/* The names of the blobs that these files link to. */
static qw_strings blobs_of(const qw_strings *files) {
    qw_strings blobs = {0};
    for (size_t i = 0; i < files->count; i++) {
        char target[PATH_MAX] = "";
        if (readlink(files->items[i], target, sizeof target - 1) > 0 && strstr(target, "/blobs/"))
            QW_PUSH(&blobs, qw_strdup(base_name(target)));
    }
    return blobs;
}

static qw_status remove_file(removal *r, const char *path, qw_error *err) {
    struct stat info;
    if (lstat(path, &info) < 0) return QW_OK;
    if (unlink(path) < 0) return QW_FAIL(err, QW_IO, "cannot remove %s: %s", path, strerror(errno));
    if (S_ISREG(info.st_mode)) r->freed_bytes += (size_t)info.st_size;
    return QW_OK;
}

/* Removes files of snapshots, and then the blobs that only they linked to. */
static qw_status remove_files(removal *r, const qw_strings *files, qw_error *err) {
    qw_strings blobs = blobs_of(files);
    qw_status st = QW_OK;
    for (size_t i = 0; i < files->count && st == QW_OK; i++)
        st = remove_file(r, files->items[i], err);
    qw_strings left = qw_files_under(r->snapshots);
    qw_strings needed = blobs_of(&left);
    for (size_t i = 0; i < blobs.count && st == QW_OK; i++) {
        char *path = qw_format("%s/blobs/%s", r->root, blobs.items[i]);
        if (!qw_paths_have(&needed, blobs.items[i])) st = remove_file(r, path, err);
        free(path);
    }
    qw_strings_free(&needed);
    qw_strings_free(&left);
    qw_strings_free(&blobs);
    return st;
}

static void add_safetensors(const char *snapshot, qw_strings *out) {
    qw_strings files = qw_hub_weight_files(snapshot);
    for (size_t i = 0; i < files.count; i++) QW_PUSH(out, qw_strdup(files.items[i]));
    qw_strings_free(&files);
}

/* Appends the files of the GGUF model that `serve` would choose, in every snapshot. */
static void add_gguf(const qw_hub_name *name, const qw_strings *snapshots, qw_strings *out) {
    char *found = qw_hub_find_among(name, snapshots);
    qw_strings parts = {0};
    for (size_t i = 0; found && i < snapshots->count && parts.count == 0; i++) {
        size_t size = strlen(snapshots->items[i]);
        if (strncmp(found, snapshots->items[i], size) == 0 && found[size] == '/')
            parts = qw_paths_of_parts(found + size);
    }
    for (size_t i = 0; i < snapshots->count; i++)
        for (size_t j = 0; j < parts.count; j++)
            QW_PUSH(out, qw_format("%s%s", snapshots->items[i], parts.items[j]));
    qw_strings_free(&parts);
    free(found);
}

static qw_status refuse_several(const qw_hub_name *name, const qw_strings *snapshots,
                                qw_error *err) {
    qw_strings names = qw_hub_names_among(name->repo, snapshots);
    qw_buf list = {0};
    for (size_t i = 0; i < names.count; i++)
        qw_buf_printf(&list, "%s%s", i ? ", " : "", names.items[i]);
    qw_status st = names.count > 1
                       ? QW_FAIL(err, QW_INVALID, "name one of these models: %s", list.data)
                       : QW_OK;
    qw_buf_free(&list);
    qw_strings_free(&names);
    return st;
}

static qw_status list_weights(const qw_hub_name *name, qw_strings *out, qw_error *err) {
    qw_strings snapshots = qw_hub_snapshots(name->repo, name->revision);
    bool is_bare = !name->quant && !name->path;
    for (size_t i = 0; i < snapshots.count && is_bare; i++)
        add_safetensors(snapshots.items[i], out);
    qw_status st = is_bare && out->count == 0 ? refuse_several(name, &snapshots, err) : QW_OK;
    if (st == QW_OK && out->count == 0) add_gguf(name, &snapshots, out);
    qw_strings_free(&snapshots);
    return st;
}

/* Empties the repository's folder if only companions are left. An unfinished download belongs to
 * another model, unless the name covers the whole repository. */
static qw_status remove_rest(removal *r, bool with_unfinished, qw_error *err) {
    qw_strings left = qw_files_under(r->snapshots);
    qw_strings all = qw_files_under(r->root);
    bool is_unused = true;
    for (size_t i = 0; i < left.count; i++) is_unused &= is_companion(left.items[i]);
    for (size_t i = 0; i < all.count; i++)
        is_unused &= with_unfinished || !is_unfinished(all.items[i]);
    qw_status st = QW_OK;
    for (size_t i = 0; i < all.count && is_unused && st == QW_OK; i++)
        st = remove_file(r, all.items[i], err);
    if (is_unused) qw_remove_empty_folders(r->root);
    qw_strings_free(&all);
    qw_strings_free(&left);
    return st;
}

qw_status qw_hub_remove(const qw_hub_name *name, size_t *freed_bytes, qw_error *err) {
    char *root = qw_hub_repo_folder(name->repo);
    removal r = {root, qw_format("%s/snapshots", root)};
    bool is_whole = !name->quant && !name->path && strcmp(name->revision, "main") == 0;
    bool existed = qw_is_dir(root);
    qw_strings weights = {0};
    qw_status st = list_weights(name, &weights, err);
    if (st == QW_OK) st = remove_files(&r, &weights, err);
    if (st == QW_OK && (weights.count > 0 || is_whole)) st = remove_rest(&r, is_whole, err);
    if (st == QW_OK && weights.count == 0 && existed == qw_is_dir(root))
        st = QW_FAIL(err, QW_NOT_FOUND, "there is no such model in %s", root);
    *freed_bytes = r.freed_bytes;
    qw_strings_free(&weights);
    free(r.snapshots);
    free(root);
    return st;
}
