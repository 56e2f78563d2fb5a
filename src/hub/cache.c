#include "hub/cache.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/file.h"
#include "formats/config.h"
#include "formats/file_names.h"
#include "formats/safetensors.h"
#include "formats/table_manifest.h"
#include "hub/folders.h"

char *qw_hub_home_path(const char *name) {
    char *home =
        qw_env("HF_HOME") ? qw_strdup(qw_env("HF_HOME")) : qw_user_cache_path("huggingface");
    char *path = qw_format("%s/%s", home, name);
    free(home);
    return path;
}

static char *cache_folder(void) {
    const char *named =
        qw_env("HF_HUB_CACHE") ? qw_env("HF_HUB_CACHE") : qw_env("HUGGINGFACE_HUB_CACHE");
    return named ? qw_strdup(named) : qw_hub_home_path("hub");
}

static char *folder_for(const char *prefix, const char *repo) {
    char *cache = cache_folder();
    int owner = (int)strcspn(repo, "/");
    char *path = qw_format("%s/%smodels--%.*s--%s", cache, prefix, owner, repo, repo + owner + 1);
    free(cache);
    return path;
}

char *qw_hub_repo_folder(const char *repo) {
    return folder_for("", repo);
}

char *qw_hub_locks_folder(const char *repo) {
    return folder_for(".locks/", repo);
}

static bool have_all(const qw_strings *files, const qw_strings *needed) {
    for (size_t i = 0; i < needed->count; i++)
        if (!qw_paths_have(files, needed->items[i])) return false;
    return true;
}

/* Whether a file lies in the folder `path`, or is a part of the GGUF model `path`. */
static bool is_selected(const char *file, const char *path, const qw_strings *parts) {
    return qw_paths_have(parts, file) ||
           (qw_str_starts(qw_str_of(file), path) && file[strlen(path)] == '/');
}

static bool wants_gguf(const qw_hub_name *name) {
    return name->quant || name->path;
}

qw_strings qw_hub_choose_gguf(const qw_hub_name *name, const qw_strings *files) {
    if (!wants_gguf(name) && qw_safetensors_among(files)) return (qw_strings){0};
    qw_strings parts = name->path ? qw_paths_of_parts(name->path) : (qw_strings){0};
    qw_strings selected = {0};
    for (size_t i = 0; i < files->count; i++)
        if (!name->path || is_selected(files->items[i], name->path, &parts))
            QW_PUSH(&selected, qw_strdup(files->items[i]));
    qw_strings_free(&parts);
    const char *chosen = qw_paths_choose_gguf(&selected, name->quant);
    parts = chosen ? qw_paths_of_parts(chosen) : (qw_strings){0};
    qw_strings_free(&selected);
    return parts;
}

/* A download may have been interrupted, or another client may have fetched only some files. */
static char *find_safetensors(const char *snapshot) {
    qw_strings files = qw_paths_below(snapshot);
    qw_strings shards = {0};
    qw_error ignored;
    bool has_tokenizer =
        qw_paths_choose_tokenizer(&files) && (qw_paths_have(&files, "tokenizer_config.json") ||
                                              qw_paths_have(&files, "chat_template.jinja"));
    bool complete = qw_paths_have(&files, "config.json") &&
                    (has_tokenizer || qw_config_is_split_mtp(snapshot)) &&
                    qw_safetensors_shards(snapshot, &files, &shards, &ignored) == QW_OK &&
                    have_all(&files, &shards);
    qw_strings_free(&shards);
    qw_strings_free(&files);
    return complete ? qw_strdup(snapshot) : NULL;
}

static char *find_gguf(const qw_hub_name *name, const char *snapshot) {
    qw_strings files = qw_paths_below(snapshot);
    qw_strings complete = {0};
    for (size_t i = 0; i < files.count; i++) {
        qw_strings parts = qw_paths_of_parts(files.items[i]);
        if (strcasestr(files.items[i], ".gguf") && have_all(&files, &parts))
            QW_PUSH(&complete, qw_strdup(files.items[i]));
        qw_strings_free(&parts);
    }
    qw_strings parts = qw_hub_choose_gguf(name, &complete);
    char *path = parts.count > 0 ? qw_format("%s/%s", snapshot, parts.items[0]) : NULL;
    qw_strings_free(&parts);
    qw_strings_free(&complete);
    qw_strings_free(&files);
    return path;
}

/* The snapshot's folder for a commit or a ref; NULL for a ref that is not cached. */
static char *snapshot_of(const char *root, const char *revision) {
    if (qw_hub_is_id(qw_str_of(revision), QW_GIT_ID_DIGITS))
        return qw_format("%s/snapshots/%s", root, revision);
    char *path = qw_format("%s/refs/%s", root, revision);
    qw_buf ref = {0};
    qw_error ignored;
    bool was_read = qw_file_read(path, QW_KIB, &ref, &ignored) == QW_OK;
    qw_buf_truncate(&ref, strcspn(qw_buf_str(&ref).data, "\r\n"));
    bool valid = was_read && qw_hub_is_id(qw_buf_str(&ref), QW_GIT_ID_DIGITS);
    char *snapshot = valid ? qw_format("%s/snapshots/%s", root, ref.data) : NULL;
    qw_buf_free(&ref);
    free(path);
    return snapshot;
}

static qw_strings all_snapshots(const char *root) {
    char *folder = qw_format("%s/snapshots", root);
    qw_strings paths = qw_folder_entries(folder);
    free(folder);
    return paths;
}

static uint64_t changed_at(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? (uint64_t)info.st_mtime : 0;
}

static int newest_first(const void *a, const void *b) {
    const char *first = *(char *const *)a;
    const char *second = *(char *const *)b;
    int order = qw_compare(changed_at(second), changed_at(first));
    return order ? order : strcmp(first, second);
}

/* Appends the snapshots that no ref names, the newest first. */
static void add_earlier_snapshots(const char *root, qw_strings *out) {
    char *refs_folder = qw_format("%s/refs", root);
    qw_strings refs = qw_paths_below(refs_folder);
    qw_strings named = {0};
    for (size_t i = 0; i < refs.count; i++) {
        char *snapshot = snapshot_of(root, refs.items[i]);
        if (snapshot) QW_PUSH(&named, snapshot);
    }
    qw_strings all = all_snapshots(root);
    if (all.count > 0) qsort((void *)all.items, all.count, sizeof *all.items, newest_first);
    for (size_t i = 0; i < all.count; i++)
        if (!qw_paths_have(&named, all.items[i])) QW_PUSH(out, qw_strdup(all.items[i]));
    qw_strings_free(&all);
    qw_strings_free(&named);
    qw_strings_free(&refs);
    free(refs_folder);
}

/* Any later download from the repository, by any client, moves `main` to a snapshot with only the
 * files of that download. So earlier snapshots are searched too. */
qw_strings qw_hub_snapshots(const char *repo, const char *revision) {
    char *root = qw_hub_repo_folder(repo);
    char *current = snapshot_of(root, revision);
    qw_strings snapshots = {0};
    if (current) QW_PUSH(&snapshots, current);
    if (current && strcmp(revision, "main") == 0) add_earlier_snapshots(root, &snapshots);
    free(root);
    return snapshots;
}

char *qw_hub_find_among(const qw_hub_name *name, const qw_strings *folders) {
    char *path = NULL;
    for (size_t i = 0; i < folders->count && !path && !wants_gguf(name); i++)
        path = find_safetensors(folders->items[i]);
    for (size_t i = 0; i < folders->count && !path; i++) path = find_gguf(name, folders->items[i]);
    return path;
}

/* The shortest end of a GGUF file's name that chooses it among the files. NULL if there is none,
 * as for a sidecar or a later part. */
static char *quant_of(const qw_strings *files, const char *file) {
    const char *name = strrchr(file, '/') ? strrchr(file, '/') + 1 : file;
    if (fnmatch("*.gguf", name, FNM_CASEFOLD) != 0) return NULL;
    bool is_part = fnmatch("*-[0-9][0-9][0-9][0-9][0-9]-of-?????.gguf", name, FNM_CASEFOLD) == 0;
    size_t end = strlen(name) - strlen(is_part ? "-00001-of-00001.gguf" : ".gguf");
    for (size_t start = end; start-- > 0;) {
        if (start > 0 && !strchr("-.", name[start - 1])) continue;
        char *quant = qw_format("%.*s", (int)(end - start), name + start);
        if (qw_paths_choose_gguf(files, quant) == file) return quant;
        free(quant);
    }
    return NULL;
}

qw_strings qw_hub_names_among(const char *repo, const qw_strings *folders) {
    qw_strings names = {0};
    for (size_t i = 0; i < folders->count; i++) {
        char *safetensors = find_safetensors(folders->items[i]);
        if (safetensors && !qw_paths_have(&names, repo)) QW_PUSH(&names, qw_strdup(repo));
        free(safetensors);
        qw_strings files = qw_paths_below(folders->items[i]);
        for (size_t j = 0; j < files.count; j++) {
            char *quant = quant_of(&files, files.items[j]);
            char *name = quant ? qw_format("%s:%s", repo, quant) : NULL;
            free(quant);
            if (name && !qw_paths_have(&names, name)) QW_PUSH(&names, qw_strdup(name));
            free(name);
        }
        qw_strings_free(&files);
    }
    return names;
}

char *qw_hub_cache_find(const qw_hub_name *name) {
    qw_strings snapshots = qw_hub_snapshots(name->repo, name->revision);
    char *path = qw_hub_find_among(name, &snapshots);
    qw_strings_free(&snapshots);
    return path;
}

qw_strings qw_hub_cached_repos(void) {
    char *cache = cache_folder();
    qw_strings folders = qw_folder_entries(cache);
    qw_strings repos = {0};
    for (size_t i = 0; i < folders.count; i++) {
        const char *name = folders.items[i] + strlen(cache) + 1;
        if (!qw_str_starts(qw_str_of(name), "models--")) continue;
        const char *owner = name + strlen("models--");
        const char *end = strstr(owner, "--");
        if (end) QW_PUSH(&repos, qw_format("%.*s/%s", (int)(end - owner), owner, end + 2));
    }
    qw_strings_free(&folders);
    free(cache);
    return repos;
}

qw_strings qw_hub_weight_files(const char *folder) {
    qw_strings entries = qw_folder_entries(folder);
    qw_strings paths = {0};
    for (size_t i = 0; i < entries.count; i++)
        if (fnmatch("*.safetensors", entries.items[i], FNM_CASEFOLD) == 0)
            QW_PUSH(&paths, qw_strdup(entries.items[i]));
    qw_strings_free(&entries);
    qw_table_manifest manifest;
    qw_error ignored;
    bool is_valid = qw_table_manifest_read(folder, &manifest, &ignored) == QW_OK;
    for (size_t i = 0; is_valid && i < manifest.files.count; i++) {
        char *path = qw_format("%s/%s", folder, manifest.files.items[i]);
        if (!qw_paths_have(&paths, path)) QW_PUSH(&paths, qw_strdup(path));
        free(path);
    }
    qw_table_manifest_free(&manifest);
    return paths;
}

qw_strings qw_hub_cache_find_everywhere(const char *file) {
    char *cache = cache_folder();
    qw_strings repos = qw_folder_entries(cache);
    qw_strings paths = {0};
    for (size_t i = 0; i < repos.count; i++) {
        qw_strings snapshots = all_snapshots(repos.items[i]);
        for (size_t j = 0; j < snapshots.count; j++)
            if (qw_file_exists(snapshots.items[j], file))
                QW_PUSH(&paths, qw_format("%s/%s", snapshots.items[j], file));
        qw_strings_free(&snapshots);
    }
    qw_strings_free(&repos);
    free(cache);
    return paths;
}
