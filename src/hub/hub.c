#include "hub/hub.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "formats/config.h"
#include "formats/file_names.h"
#include "formats/safetensors.h"
#include "hub/blob.h"

enum { MAX_PAGES = 1000, ASK_AGAIN_SECONDS = 24 * 60 * 60 };

/* The small files that qwarm reads beside the config and the tokenizer, where a model has them. */
static const char *const SETTINGS[] = {
    "tokenizer_config.json",  "chat_template.jinja",      (QW_COMPAT_FOLDER "/chat_template.jinja"),
    "generation_config.json", "preprocessor_config.json", "processor_config.json",
};

typedef struct {
    const qw_hub_name *name;
    char *root, *locks; /* The model's folders in the cache. */
    qw_hub_client client;
    char *commit, *snapshot;
    qw_json *files;   /* From each path to its entry in the hub's listing. */
    qw_strings parts; /* The GGUF files that were chosen, if any. */
} repository;

static qw_status find_commit(repository *repo, qw_error *err) {
    qw_buf url = {0};
    qw_buf_printf(&url, "%s/api/models/%s/revision/", repo->client.endpoint, repo->name->repo);
    for (const char *c = repo->name->revision; *c; c++)
        qw_buf_append(&url, *c == '/' ? QW_STR("%2F") : (qw_str){c, 1});
    qw_json *revision = NULL;
    char *next = NULL;
    qw_status st = qw_hub_get_json(&repo->client, url.data, &revision, &next, err);
    qw_str commit = qw_json_get_text(revision, "sha");
    if (st == QW_OK && !qw_hub_is_id(commit, QW_GIT_ID_DIGITS))
        st = QW_FAIL(err, QW_CORRUPT, "the hub named no valid commit");
    repo->commit = qw_strdup(commit.data);
    repo->snapshot = qw_format("%s/snapshots/%s", repo->root, repo->commit);
    qw_json_free(revision);
    free(next);
    qw_buf_free(&url);
    return st;
}

static qw_status list_files(repository *repo, qw_error *err) {
    char *url = qw_format("%s/api/models/%s/tree/%s?recursive=true", repo->client.endpoint,
                          repo->name->repo, repo->commit);
    repo->files = json_object_new_object();
    qw_status st = QW_OK;
    for (int pages = 0; url && st == QW_OK; pages++) {
        qw_json *page = NULL;
        char *next = NULL;
        st = pages < MAX_PAGES ? qw_hub_get_json(&repo->client, url, &page, &next, err)
                               : QW_FAIL(err, QW_CORRUPT, "the hub's list of files does not end");
        for (size_t i = 0; i < qw_json_length(page); i++) {
            qw_json *entry = qw_json_at(page, i);
            qw_str path = qw_json_get_text(entry, "path");
            if (qw_hub_is_plain_path(path) && qw_str_is(qw_json_get_text(entry, "type"), "file"))
                json_object_object_add(repo->files, path.data, json_object_get(entry));
        }
        qw_json_free(page);
        free(url);
        url = next;
    }
    free(url);
    return st;
}

/* Makes the folders above a file. */
static qw_status make_parent(const char *file, qw_error *err) {
    char *folder = qw_format("%.*s", (int)qw_str_find_last(qw_str_of(file), QW_STR("/")), file);
    int failure = qw_make_dirs(folder, 0777);
    qw_status st = failure ? qw_cannot_write(folder, failure, err) : QW_OK;
    free(folder);
    return st;
}

/* Links the file's name in the snapshot to its blob, by a relative path. */
static qw_status link_blob(const repository *repo, const qw_hub_blob *file, qw_error *err) {
    qw_buf target = {0};
    for (const char *c = file->name; *c; c++)
        if (*c == '/') qw_buf_puts(&target, "../");
    qw_buf_printf(&target, "../../blobs/%s", file->id.data);
    char *link = qw_format("%s/%s", repo->snapshot, file->name);
    qw_status st = make_parent(link, err);
    unlink(link); /* It may dangle. */
    if (st == QW_OK && symlink(target.data, link) < 0) st = qw_cannot_write(link, errno, err);
    free(link);
    qw_buf_free(&target);
    return st;
}

static qw_status fetch_file(repository *repo, const char *name, qw_error *err) {
    if (qw_file_exists(repo->snapshot, name)) return QW_OK;
    const qw_json *entry = qw_json_get(repo->files, name);
    if (!entry) return QW_FAIL(err, QW_NOT_FOUND, "the model has no %s", name);
    const qw_json *large = qw_json_get(entry, "lfs");
    qw_hub_blob file = {name, qw_json_get_text(large ? large : entry, "oid"),
                        .is_gguf = qw_paths_have(&repo->parts, name)};
    if (!qw_hub_is_id(file.id, large ? QW_SHA256_DIGITS : QW_GIT_ID_DIGITS) ||
        !qw_json_as_size(qw_json_get(entry, "size"), SIZE_MAX / 2, &file.size))
        return QW_FAIL(err, QW_CORRUPT, "the hub lists %s without a valid id and size", name);
    char *url = qw_format("%s/%s/resolve/%s/%s", repo->client.endpoint, repo->name->repo,
                          repo->commit, name);
    char *blob = qw_format("%s/blobs/%s", repo->root, file.id.data);
    char *lock_path = qw_format("%s/%s.lock", repo->locks, file.id.data);
    file.url = url;
    file.path = blob;
    int lock = -1;
    qw_status st = make_parent(blob, err);
    if (st == QW_OK) st = make_parent(lock_path, err);
    if (st == QW_OK) st = qw_hub_blob_lock(&repo->client, &file, lock_path, &lock, err);
    if (st == QW_OK && access(blob, F_OK) < 0) st = qw_hub_blob_download(&repo->client, &file, err);
    if (st == QW_OK && !qw_file_exists(repo->snapshot, name)) st = link_blob(repo, &file, err);
    if (st != QW_OK) qw_error_prefix(err, "%s", name);
    if (lock >= 0) close(lock);
    free(lock_path);
    free(blob);
    free(url);
    return st;
}

static qw_status write_ref(const repository *repo, qw_error *err) {
    if (strcmp(repo->name->revision, repo->commit) == 0) return QW_OK;
    char *path = qw_format("%s/refs/%s", repo->root, repo->name->revision);
    char *partial = qw_format("%s/ref.%ld.incomplete", repo->root, (long)getpid());
    qw_status st = make_parent(path, err);
    if (st == QW_OK) st = qw_file_write(partial, qw_str_of(repo->commit), err);
    if (st == QW_OK && rename(partial, path) < 0) st = qw_cannot_write(path, errno, err);
    free(partial);
    free(path);
    return st;
}

static qw_status fetch_weights(repository *repo, const qw_strings *names, qw_error *err) {
    for (size_t i = 0; i < names->count; i++)
        if (!qw_json_get(repo->files, names->items[i]))
            return QW_FAIL(err, QW_NOT_FOUND, "the model has no %s", names->items[i]);
    for (size_t i = 0; i < names->count; i++) QW_TRY(fetch_file(repo, names->items[i], err));
    return QW_OK;
}

static qw_status fetch_table_manifest(repository *repo, qw_error *err) {
    char *name = NULL;
    qw_status st = qw_config_read_manifest_name(repo->snapshot, &name, err);
    if (name) st = fetch_file(repo, name, err);
    free(name);
    return st;
}

/* The small files that a whole model has beside its config. */
static qw_status fetch_settings(repository *repo, const qw_strings *files, qw_error *err) {
    /* A model that qwarm cannot run is refused before its weights are fetched. */
    qw_shape shape;
    QW_TRY(qw_config_read(repo->snapshot, &shape, err));
    const char *tokenizer = qw_paths_choose_tokenizer(files);
    QW_TRY(fetch_file(repo, tokenizer ? tokenizer : "tokenizer.json", err));
    for (size_t i = 0; i < QW_COUNT(SETTINGS); i++)
        if (qw_json_get(repo->files, SETTINGS[i])) QW_TRY(fetch_file(repo, SETTINGS[i], err));
    return fetch_table_manifest(repo, err);
}

static qw_status fetch_safetensors(repository *repo, const qw_strings *files, qw_error *err) {
    QW_TRY(fetch_file(repo, "config.json", err));
    if (!qw_config_is_split_mtp(repo->snapshot)) QW_TRY(fetch_settings(repo, files, err));
    if (qw_json_get(repo->files, QW_SAFETENSORS_INDEX))
        QW_TRY(fetch_file(repo, QW_SAFETENSORS_INDEX, err));
    qw_strings shards;
    qw_status st = qw_safetensors_shards(repo->snapshot, files, &shards, err);
    if (st == QW_OK) st = fetch_weights(repo, &shards, err);
    qw_strings_free(&shards);
    return st;
}

/* With the model's vision tower, if the repository has one. */
static qw_status fetch_gguf(repository *repo, const qw_strings *files, qw_error *err) {
    QW_TRY(fetch_weights(repo, &repo->parts, err));
    qw_strings towers = qw_paths_choose_mmproj(files, repo->parts.items[0]);
    bool has_one = towers.count == 0;
    for (size_t i = 0; i < towers.count; i++)
        has_one |= qw_file_exists(repo->snapshot, towers.items[i]);
    qw_status st = has_one ? QW_OK : fetch_file(repo, towers.items[0], err);
    qw_strings_free(&towers);
    return st;
}

static qw_status fetch_listed(repository *repo, const qw_strings *files, qw_error *err) {
    const qw_hub_name *name = repo->name;
    repo->parts = qw_hub_choose_gguf(name, files);
    if (repo->parts.count > 0) return fetch_gguf(repo, files, err);
    if (!name->quant && !name->path) return fetch_safetensors(repo, files, err);
    char *list = qw_paths_list_gguf(files);
    if (name->path)
        qw_error_set(err, "there is no GGUF model at %s; it has %s", name->path, list);
    else
        qw_error_set(err, "no GGUF file is named %s; it has %s", name->quant, list);
    free(list);
    return QW_NOT_FOUND;
}

/* Gives a new snapshot the GGUF files that were downloaded under an earlier commit and have not
 * changed, because other clients only look in the newest snapshot. */
static qw_status link_unchanged_ggufs(const repository *repo, qw_error *err) {
    char *blobs = qw_format("%s/blobs", repo->root);
    qw_status st = QW_OK;
    for (qw_json_member m = qw_json_first(repo->files); m.key && st == QW_OK; m = qw_json_next(m)) {
        qw_hub_blob file = {m.key, qw_json_get_text(qw_json_get(m.value, "lfs"), "oid")};
        if (strcasestr(m.key, ".gguf") && qw_hub_is_id(file.id, QW_SHA256_DIGITS) &&
            qw_file_exists(blobs, file.id.data) && !qw_file_exists(repo->snapshot, m.key))
            st = link_blob(repo, &file, err);
    }
    free(blobs);
    return st;
}

static qw_status fetch_model(repository *repo, qw_error *err) {
    qw_strings files = {0};
    for (qw_json_member m = qw_json_first(repo->files); m.key; m = qw_json_next(m))
        QW_PUSH(&files, qw_strdup(m.key));
    qw_status st = fetch_listed(repo, &files, err);
    qw_strings_free(&files);
    if (st == QW_OK) st = link_unchanged_ggufs(repo, err);
    return st == QW_OK ? write_ref(repo, err) : st;
}

static bool is_offline(void) {
    static const char *const YES[] = {"1", "on", "yes", "true"};
    const char *value = qw_env("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < QW_COUNT(YES); i++)
        if (strcasecmp(value, YES[i]) == 0) return true;
    return false;
}

/* Lists the repository's files. Close it even after a failure. */
static qw_status open_repository(repository *repo, const qw_hub_name *name, qw_hub_effort effort,
                                 qw_progress progress, qw_error *err) {
    *repo = (repository){name, qw_hub_repo_folder(name->repo), qw_hub_locks_folder(name->repo)};
    if (is_offline())
        return QW_FAIL(err, QW_REFUSED, "it is not in %s, and HF_HUB_OFFLINE is set", repo->root);
    QW_TRY(qw_hub_client_open(&repo->client, effort, progress, err));
    QW_TRY(find_commit(repo, err));
    return list_files(repo, err);
}

static void close_repository(repository *repo) {
    qw_hub_client_close(&repo->client);
    qw_json_free(repo->files);
    free(repo->commit);
    free(repo->snapshot);
    free(repo->locks);
    free(repo->root);
    qw_strings_free(&repo->parts);
}

bool qw_hub_has(const char *repo) {
    qw_hub_name name;
    qw_error ignored;
    char *path =
        qw_hub_name_parse(repo, &name, &ignored) == QW_OK ? qw_hub_cache_find(&name) : NULL;
    bool found = path != NULL;
    free(path);
    qw_hub_name_free(&name);
    return found;
}

qw_status qw_hub_fetch(const qw_hub_name *name, bool update, qw_progress progress, char **path,
                       qw_error *err) {
    *path = !update || is_offline() ? qw_hub_cache_find(name) : NULL;
    if (*path) return QW_OK;
    repository repo;
    qw_status st = open_repository(&repo, name, QW_HUB_PERSIST, progress, err);
    if (st == QW_OK) st = fetch_model(&repo, err);
    if (st == QW_OK) {
        *path = repo.parts.count > 0 ? qw_format("%s/%s", repo.snapshot, repo.parts.items[0])
                                     : qw_strdup(repo.snapshot);
    } else {
        char *text = qw_hub_name_text(name);
        qw_error_prefix(err, "cannot download %s", text);
        free(text);
    }
    close_repository(&repo);
    return st;
}

/* No ref is moved, as the new snapshot holds no model. */
static qw_status fetch_one_file(const char *repo_name, const char *file, qw_progress progress,
                                char **path, qw_error *err) {
    qw_hub_name name;
    repository repo = {0};
    qw_status st = qw_hub_name_parse(repo_name, &name, err);
    if (st == QW_OK) st = open_repository(&repo, &name, QW_HUB_TRY_ONCE, progress, err);
    if (st == QW_OK) st = fetch_file(&repo, file, err);
    if (st == QW_OK) *path = qw_format("%s/%s", repo.snapshot, file);
    close_repository(&repo);
    qw_hub_name_free(&name);
    return st;
}

static qw_status create_marker(const char *path, qw_error *err) {
    QW_TRY(make_parent(path, err));
    return qw_file_write(path, QW_STR("\n"), err);
}

qw_status qw_hub_fetch_optional_file(const char *repo_name, const char *file, qw_progress progress,
                                     char **path, qw_error *err) {
    *path = NULL;
    char *locks = qw_hub_locks_folder(repo_name);
    char *marker = qw_format("%s/%s.qwarm.refused", locks, file);
    struct stat info;
    bool was_refused =
        stat(marker, &info) == 0 && difftime(time(NULL), info.st_mtime) < (double)ASK_AGAIN_SECONDS;
    qw_status st = was_refused ? QW_FAIL(err, QW_REFUSED, "the hub refused it within the last day")
                               : fetch_one_file(repo_name, file, progress, path, err);
    qw_error ignored; /* Without the marker, the next start asks again. */
    if (!was_refused && !is_offline() && (st == QW_REFUSED || st == QW_NOT_FOUND))
        (void)create_marker(marker, &ignored);
    free(marker);
    free(locks);
    return st;
}
