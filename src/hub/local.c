#include "hub/local.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/json.h"
#include "formats/file_names.h"
#include "hub/cache.h"
#include "hub/folders.h"
#include "hub/ollama.h"

const char *qw_model_home_name(qw_model_home home) {
    static const char *const NAMES[] = {"Hugging Face", "LM Studio", "Ollama"};
    return NAMES[home];
}

/* Each holds OWNER/NAME/FILES. */
static qw_strings lm_studio_folders(void) {
    static const char *const HOMES[] = {".lmstudio", ".cache/lm-studio"};
    qw_strings folders = {0};
    for (size_t i = 0; i < QW_COUNT(HOMES); i++) {
        char *home = qw_user_home_path(HOMES[i]);
        qw_json *settings = NULL;
        qw_error ignored;
        bool has_settings = qw_json_load(home, "settings.json", &settings, &ignored) == QW_OK;
        qw_str moved = has_settings ? qw_json_get_text(settings, "downloadsFolder") : QW_STR("");
        QW_PUSH(&folders, moved.size ? qw_strdup(moved.data) : qw_format("%s/models", home));
        qw_json_free(settings);
        free(home);
    }
    return folders;
}

static char *find_in_lm_studio(const qw_hub_name *name) {
    if (strcmp(name->revision, "main") != 0) return NULL;
    qw_strings roots = lm_studio_folders();
    char *path = NULL;
    for (size_t i = 0; i < roots.count && !path; i++) {
        char *folder = qw_format("%s/%s", roots.items[i], name->repo);
        path = qw_hub_find_among(name, &(qw_strings){.items = &folder, .count = 1});
        free(folder);
    }
    qw_strings_free(&roots);
    return path;
}

char *qw_local_model_find(const char *name, qw_model_home *home) {
    qw_hub_name parsed;
    qw_error ignored;
    bool is_hub_name = qw_hub_name_parse(name, &parsed, &ignored) == QW_OK;
    *home = QW_IN_HUB_CACHE;
    char *path = is_hub_name ? qw_hub_cache_find(&parsed) : NULL;
    if (!path && is_hub_name) {
        *home = QW_IN_LM_STUDIO;
        path = find_in_lm_studio(&parsed);
    }
    if (!path) {
        *home = QW_IN_OLLAMA;
        path = qw_ollama_find(name);
    }
    qw_hub_name_free(&parsed);
    return path;
}

/* --- Listing --- */

/* Copies both strings. A model that is listed already is left out. */
static void add(qw_local_models *models, const char *name, const char *path, qw_model_home home) {
    for (size_t i = 0; i < models->count; i++)
        if (models->items[i].home == home && strcmp(models->items[i].name, name) == 0) return;
    qw_local_model model = {qw_strdup(name), qw_strdup(path), home};
    qw_strings files = qw_is_dir(path) ? qw_hub_weight_files(path) : qw_paths_of_parts(path);
    for (size_t i = 0; i < files.count; i++) {
        struct stat info;
        if (stat(files.items[i], &info) < 0) continue;
        model.bytes += (size_t)info.st_size;
        model.modified = qw_max(model.modified, (uint64_t)info.st_mtime);
    }
    qw_strings_free(&files);
    QW_PUSH(models, model);
}

/* `folders` are those of one repository. */
static void add_repo(qw_local_models *models, const char *repo, const qw_strings *folders,
                     qw_model_home home) {
    qw_strings names = qw_hub_names_among(repo, folders);
    for (size_t i = 0; i < names.count; i++) {
        qw_hub_name name;
        qw_error ignored;
        bool is_valid = qw_hub_name_parse(names.items[i], &name, &ignored) == QW_OK;
        char *path = is_valid ? qw_hub_find_among(&name, folders) : NULL;
        if (path) add(models, names.items[i], path, home);
        free(path);
        qw_hub_name_free(&name);
    }
    qw_strings_free(&names);
}

static void add_hub_cache(qw_local_models *models) {
    qw_strings repos = qw_hub_cached_repos();
    for (size_t i = 0; i < repos.count; i++) {
        qw_strings snapshots = qw_hub_snapshots(repos.items[i], "main");
        add_repo(models, repos.items[i], &snapshots, QW_IN_HUB_CACHE);
        qw_strings_free(&snapshots);
    }
    qw_strings_free(&repos);
}

static void add_lm_studio(qw_local_models *models, const char *root) {
    qw_strings owners = qw_folder_entries(root);
    for (size_t i = 0; i < owners.count; i++) {
        qw_strings repos = qw_folder_entries(owners.items[i]);
        for (size_t j = 0; j < repos.count; j++)
            add_repo(models, repos.items[j] + strlen(root) + 1,
                     &(qw_strings){.items = &repos.items[j], .count = 1}, QW_IN_LM_STUDIO);
        qw_strings_free(&repos);
    }
    qw_strings_free(&owners);
}

static void add_ollama(void *models, const char *name, const char *path) {
    add(models, name, path, QW_IN_OLLAMA);
}

static int by_name(const void *a, const void *b) {
    const qw_local_model *first = a;
    const qw_local_model *second = b;
    int order = strcmp(first->name, second->name);
    return order ? order : qw_compare(first->home, second->home);
}

qw_local_models qw_local_models_list(void) {
    qw_local_models models = {0};
    add_hub_cache(&models);
    qw_strings roots = lm_studio_folders();
    for (size_t i = 0; i < roots.count; i++) add_lm_studio(&models, roots.items[i]);
    qw_strings_free(&roots);
    qw_ollama_list(add_ollama, &models);
    if (models.count > 0) qsort(models.items, models.count, sizeof *models.items, by_name);
    return models;
}

void qw_local_models_free(qw_local_models *models) {
    for (size_t i = 0; i < models->count; i++) {
        free(models->items[i].name);
        free(models->items[i].path);
    }
    free(models->items);
}
