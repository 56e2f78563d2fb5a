#include "hub/ollama.h"

#include <stdlib.h>
#include <strings.h>

#include "base/file.h"
#include "base/json.h"
#include "hub/folders.h"
#include "hub/name.h"

#define WEIGHTS_TYPE "application/vnd.ollama.image.model"
#define HASH_PREFIX "sha256:"

/* The user's own, and those of the Linux service as Ollama and the distributions install it. */
static qw_strings model_folders(void) {
    qw_strings folders = {0};
    if (qw_env("OLLAMA_MODELS")) {
        QW_PUSH(&folders, qw_strdup(qw_env("OLLAMA_MODELS")));
        return folders;
    }
    QW_PUSH(&folders, qw_user_home_path(".ollama/models"));
    QW_PUSH(&folders, qw_strdup("/usr/share/ollama/.ollama/models"));
    QW_PUSH(&folders, qw_strdup("/var/lib/ollama"));
    return folders;
}

/* NULL unless the manifest names weights that are there. */
static char *weights_of(const char *root, const char *manifests, const char *manifest_name) {
    qw_json *manifest = NULL;
    qw_error ignored;
    if (qw_json_load(manifests, manifest_name, &manifest, &ignored) != QW_OK) return NULL;
    const qw_json *layers = qw_json_get(manifest, "layers");
    char *path = NULL;
    for (size_t i = 0; i < qw_json_length(layers) && !path; i++) {
        qw_str digest = qw_json_get_text(qw_json_at(layers, i), "digest");
        if (!qw_str_is(qw_json_get_text(qw_json_at(layers, i), "mediaType"), WEIGHTS_TYPE) ||
            !qw_str_starts(digest, HASH_PREFIX))
            continue;
        qw_str hash = qw_str_from(digest, strlen(HASH_PREFIX));
        if (!qw_hub_is_id(hash, QW_SHA256_DIGITS)) continue;
        char *blob = qw_format("blobs/sha256-%s", hash.data);
        if (qw_file_exists(root, blob)) path = qw_format("%s/%s", root, blob);
        free(blob);
    }
    qw_json_free(manifest);
    return path;
}

/* From HOST/OWNER/NAME/TAG. Ollama's own host and owner are left out. */
static char *name_of(const char *manifest_name) {
    static const char *const DEFAULTS[] = {"registry.ollama.ai/library/", "registry.ollama.ai/"};
    for (size_t i = 0; i < QW_COUNT(DEFAULTS); i++)
        if (qw_str_starts(qw_str_of(manifest_name), DEFAULTS[i]))
            manifest_name += strlen(DEFAULTS[i]);
    char *name = qw_strdup(manifest_name);
    char *tag = strrchr(name, '/');
    if (tag) *tag = ':';
    return name;
}

void qw_ollama_list(void (*take)(void *context, const char *name, const char *path),
                    void *context) {
    qw_strings roots = model_folders();
    for (size_t i = 0; i < roots.count; i++) {
        char *manifests = qw_format("%s/manifests", roots.items[i]);
        qw_strings files = qw_files_under(manifests);
        for (size_t j = 0; j < files.count; j++) {
            const char *manifest_name = files.items[j] + strlen(manifests) + 1;
            char *path = weights_of(roots.items[i], manifests, manifest_name);
            char *name = name_of(manifest_name);
            if (path) take(context, name, path);
            free(name);
            free(path);
        }
        qw_strings_free(&files);
        free(manifests);
    }
    qw_strings_free(&roots);
}

typedef struct {
    char *name, *path;
} search;

static void take_if_named(void *context, const char *name, const char *path) {
    search *s = context;
    if (!s->path && strcasecmp(name, s->name) == 0) s->path = qw_strdup(path);
}

char *qw_ollama_find(const char *name) {
    search s = {qw_format("%s%s", name, strchr(name, ':') ? "" : ":latest")};
    qw_ollama_list(take_if_named, &s);
    free(s.name);
    return s.path;
}
