#include "hub/hub.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/file.h"
#include "formats/config.h"
#include "formats/safetensors.h"
#include "hub/blob.h"

enum { MAX_PAGES = 1000 };

static const char NAME_CHARS[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";

/* The small files that qwarm reads, where a model has them. The first two it must have. */
static const char *const SETTINGS[] = {
    "config.json",         "tokenizer.json",         "tokenizer_config.json",
    "chat_template.jinja", "generation_config.json", QW_SAFETENSORS_INDEX,
};

/* One part of a path, which can neither escape a folder nor need quoting in a URL. */
static bool is_plain(qw_str part) {
    return part.size > 0 && part.size <= 200 && part.data[0] != '.' &&
           strspn(part.data, NAME_CHARS) >= part.size;
}

static bool is_plain_path(qw_str path) {
    size_t slash = 0;
    for (; (slash = qw_str_find(path, QW_STR("/"))) != QW_NOWHERE;
         path = qw_str_from(path, slash + 1))
        if (!is_plain(qw_str_slice(path, 0, slash))) return false;
    return is_plain(path);
}

static bool is_hex(qw_str text, size_t digits) {
    return text.size == digits && strspn(text.data, "0123456789abcdef") >= digits;
}

bool qw_hub_is_name(const char *name) {
    const char *slash = strchr(name, '/');
    if (!slash || !is_plain((qw_str){name, (size_t)(slash - name)})) return false;
    const char *colon = slash + strcspn(slash, ":");
    return is_plain((qw_str){slash + 1, (size_t)(colon - slash - 1)}) &&
           (!*colon || is_plain(qw_str_of(colon + 1)));
}

typedef struct {
    char *name;
    const char *quant;  /* Or NULL. */
    qw_strings parts;   /* The GGUF files that were chosen, if any. */
    char *root, *locks; /* The model's folders in the cache. */
    char commit[QW_GIT_ID_DIGITS + 1];
    char *snapshot;
    qw_hub_client client;
    qw_json *files; /* Path to listing entry. */
} repository;

static void locate(repository *repo) {
    const char *named =
        qw_env("HF_HUB_CACHE") ? qw_env("HF_HUB_CACHE") : qw_env("HUGGINGFACE_HUB_CACHE");
    char *cache = named ? qw_strdup(named) : qw_hub_home_path("hub");
    int owner = (int)strcspn(repo->name, "/");
    const char *model = repo->name + owner + 1;
    repo->root = qw_format("%s/models--%.*s--%s", cache, owner, repo->name, model);
    repo->locks = qw_format("%s/.locks/models--%.*s--%s", cache, owner, repo->name, model);
    free(cache);
}

static bool set_commit(repository *repo, qw_str commit) {
    if (!is_hex(commit, QW_GIT_ID_DIGITS)) return false;
    memcpy(repo->commit, commit.data, QW_GIT_ID_DIGITS);
    free(repo->snapshot);
    repo->snapshot = qw_format("%s/snapshots/%s", repo->root, repo->commit);
    return true;
}

/* Without a quantisation, safetensors come first. */
static void choose_gguf(repository *repo, const qw_strings *files) {
    bool wanted = repo->quant || !qw_safetensors_among(files);
    const char *path = wanted ? qw_paths_choose_gguf(files, repo->quant) : NULL;
    qw_strings_free(&repo->parts);
    if (path) repo->parts = qw_paths_of_parts(path);
}

static bool have_all(const qw_strings *files, const qw_strings *needed) {
    for (size_t i = 0; i < needed->count; i++)
        if (!qw_paths_have(files, needed->items[i])) return false;
    return true;
}

/* Another client may have fetched only some of the files. */
static bool is_whole(repository *repo, const qw_strings *files) {
    choose_gguf(repo, files);
    if (repo->parts.count > 0) return have_all(files, &repo->parts);
    qw_strings shards = {0};
    qw_error ignored;
    bool whole = !repo->quant && qw_paths_have(files, "config.json") &&
                 qw_paths_have(files, "tokenizer.json") &&
                 (qw_paths_have(files, "tokenizer_config.json") ||
                  qw_paths_have(files, "chat_template.jinja")) &&
                 qw_safetensors_shards(repo->snapshot, files, &shards, &ignored) == QW_OK &&
                 have_all(files, &shards);
    qw_strings_free(&shards);
    return whole;
}

static bool is_cached(repository *repo) {
    char *path = qw_format("%s/refs/main", repo->root);
    qw_buf ref = {0};
    qw_error ignored;
    bool known = qw_file_read(path, QW_KIB, &ref, &ignored) == QW_OK &&
                 set_commit(repo, (qw_str){ref.data, strcspn(qw_buf_str(&ref).data, "\r\n")});
    qw_strings files = known ? qw_paths_below(repo->snapshot) : (qw_strings){0};
    bool whole = known && is_whole(repo, &files);
    qw_strings_free(&files);
    qw_buf_free(&ref);
    free(path);
    return whole;
}

static qw_status find_commit(repository *repo, qw_error *err) {
    char *url = qw_format("%s/api/models/%s/revision/main", repo->client.endpoint, repo->name);
    qw_json *revision = NULL;
    char *next = NULL;
    qw_status st = qw_hub_get_json(&repo->client, url, &revision, &next, err);
    if (st == QW_OK && !set_commit(repo, qw_json_get_text(revision, "sha")))
        st = QW_FAIL(err, QW_CORRUPT, "the hub named no valid commit");
    qw_json_free(revision);
    free(next);
    free(url);
    return st;
}

static qw_status list_files(repository *repo, qw_error *err) {
    char *url = qw_format("%s/api/models/%s/tree/%s?recursive=true", repo->client.endpoint,
                          repo->name, repo->commit);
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
            if (is_plain_path(path) && qw_str_is(qw_json_get_text(entry, "type"), "file"))
                json_object_object_add(repo->files, path.data, json_object_get(entry));
        }
        qw_json_free(page);
        free(url);
        url = next;
    }
    free(url);
    return st;
}

static qw_status make_folder(const char *parent, const char *name, qw_error *err) {
    char *path = qw_format("%s/%s", parent, name);
    int failure = qw_make_dirs(path, 0777);
    qw_status st = failure ? qw_cannot_write(path, failure, err) : QW_OK;
    free(path);
    return st;
}

/* Links the file's name in the snapshot to its blob, by a relative path. */
static qw_status link_blob(const repository *repo, const qw_hub_blob *file, qw_error *err) {
    qw_buf target = {0};
    size_t folder_size = 0;
    for (size_t i = 0; file->name[i]; i++) {
        if (file->name[i] != '/') continue;
        qw_buf_puts(&target, "../");
        folder_size = i;
    }
    qw_buf_printf(&target, "../../blobs/%s", file->id.data);
    char *folder = qw_format("%.*s", (int)folder_size, file->name);
    char *link = qw_format("%s/%s", repo->snapshot, file->name);
    qw_status st = make_folder(repo->snapshot, folder, err);
    unlink(link); /* It may dangle. */
    if (st == QW_OK && symlink(target.data, link) < 0) st = qw_cannot_write(link, errno, err);
    free(link);
    free(folder);
    qw_buf_free(&target);
    return st;
}

static qw_status fetch_file(repository *repo, const char *name, qw_error *err) {
    if (qw_file_exists(repo->snapshot, name)) return QW_OK;
    const qw_json *entry = qw_json_get(repo->files, name);
    if (!entry) return QW_FAIL(err, QW_NOT_FOUND, "the model has no %s", name);
    const qw_json *large = qw_json_get(entry, "lfs");
    qw_hub_blob file = {name, qw_json_get_text(large ? large : entry, "oid"),
                        .is_gguf = repo->parts.count > 0};
    if (!is_hex(file.id, large ? QW_SHA256_DIGITS : QW_GIT_ID_DIGITS) ||
        !qw_json_as_size(qw_json_get(entry, "size"), SIZE_MAX / 2, &file.size))
        return QW_FAIL(err, QW_CORRUPT, "the hub lists %s without a valid id and size", name);
    char *url =
        qw_format("%s/%s/resolve/%s/%s", repo->client.endpoint, repo->name, repo->commit, name);
    char *blob = qw_format("%s/blobs/%s", repo->root, file.id.data);
    char *lock_path = qw_format("%s/%s.lock", repo->locks, file.id.data);
    file.url = url;
    file.path = blob;
    int lock = -1;
    qw_status st = qw_hub_blob_lock(&repo->client, &file, lock_path, &lock, err);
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
    char *path = qw_format("%s/refs/main", repo->root);
    char *partial = qw_format("%s/ref.%ld.incomplete", repo->root, (long)getpid());
    qw_status st = qw_file_write(partial, qw_str_of(repo->commit), err);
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

static qw_status fetch_safetensors(repository *repo, const qw_strings *files, qw_error *err) {
    /* A model that qwarm cannot run is refused before its weights are fetched. */
    qw_shape shape;
    QW_TRY(fetch_file(repo, SETTINGS[0], err));
    QW_TRY(qw_config_read(repo->snapshot, &shape, err));
    for (size_t i = 1; i < QW_COUNT(SETTINGS); i++)
        if (i == 1 || qw_json_get(repo->files, SETTINGS[i]))
            QW_TRY(fetch_file(repo, SETTINGS[i], err));
    qw_strings shards;
    qw_status st = qw_safetensors_shards(repo->snapshot, files, &shards, err);
    if (st == QW_OK) st = fetch_weights(repo, &shards, err);
    qw_strings_free(&shards);
    return st;
}

static qw_status fetch_listed(repository *repo, const qw_strings *files, qw_error *err) {
    choose_gguf(repo, files);
    if (repo->parts.count > 0) return fetch_weights(repo, &repo->parts, err);
    if (!repo->quant) return fetch_safetensors(repo, files, err);
    char *list = qw_paths_list_gguf(files);
    qw_error_set(err, "no GGUF file is named %s; it has %s", repo->quant, list);
    free(list);
    return QW_NOT_FOUND;
}

static qw_status fetch_all(repository *repo, qw_error *err) {
    QW_TRY(find_commit(repo, err));
    QW_TRY(list_files(repo, err));
    QW_TRY(make_folder(repo->root, "blobs", err));
    QW_TRY(make_folder(repo->root, "refs", err));
    QW_TRY(make_folder(repo->locks, "", err));
    qw_strings files = {0};
    for (qw_json_member m = qw_json_first(repo->files); m.key; m = qw_json_next(m))
        QW_PUSH(&files, qw_strdup(m.key));
    qw_status st = fetch_listed(repo, &files, err);
    qw_strings_free(&files);
    return st == QW_OK ? write_ref(repo, err) : st;
}

static bool is_offline(void) {
    static const char *const YES[] = {"1", "on", "yes", "true"};
    const char *value = qw_env("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < QW_COUNT(YES); i++)
        if (strcasecmp(value, YES[i]) == 0) return true;
    return false;
}

static repository repository_of(const char *name) {
    int size = (int)strcspn(name, ":");
    repository repo = {.name = qw_format("%.*s", size, name),
                       .quant = name[size] ? name + size + 1 : NULL};
    locate(&repo);
    return repo;
}

static void free_repository(repository *repo) {
    qw_json_free(repo->files);
    free(repo->snapshot);
    free(repo->locks);
    free(repo->root);
    free(repo->name);
    qw_strings_free(&repo->parts);
}

bool qw_hub_has(const char *name) {
    repository repo = repository_of(name);
    bool cached = is_cached(&repo);
    free_repository(&repo);
    return cached;
}

qw_status qw_hub_fetch(const char *name, bool update, qw_progress progress, char **path,
                       qw_error *err) {
    *path = NULL;
    repository repo = repository_of(name);
    qw_status st = QW_OK;
    if (is_cached(&repo) && (!update || is_offline())) goto done;
    if (is_offline()) {
        st = QW_FAIL(err, QW_REFUSED, "it is not in %s, and HF_HUB_OFFLINE is set", repo.root);
        goto done;
    }
    st = qw_hub_client_open(&repo.client, progress, err);
    if (st == QW_OK) st = fetch_all(&repo, err);
    qw_hub_client_close(&repo.client);
done:
    if (st == QW_OK)
        *path = repo.parts.count > 0 ? qw_format("%s/%s", repo.snapshot, repo.parts.items[0])
                                     : qw_strdup(repo.snapshot);
    else
        qw_error_prefix(err, "cannot download %s", name);
    free_repository(&repo);
    return st;
}
