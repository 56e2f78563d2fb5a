/* qwarm rm */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/units.h"
#include "cli/commands.h"
#include "hub/local.h"
#include "hub/remove.h"
#include "store/store.h"

enum { ASK, DELETE, KEEP };

/* A model's checkpoints. It has a namespace for each precision and revision that was served. */
typedef struct {
    QW_ARRAY(qw_digest) namespaces;
    size_t count, bytes;
} checkpoints;

static char *path_of(const char *name) {
    qw_model_home home;
    return access(name, F_OK) == 0 ? qw_strdup(name) : qw_local_model_find(name, &home);
}

/* A checkpoint has the name that the model was served by, which may be another one for its files.
 */
static bool is_same_model(const char *served, const char *name) {
    if (strcmp(served, name) == 0) return true;
    char *paths[] = {path_of(served), path_of(name)};
    struct stat a;
    struct stat b;
    bool same = paths[0] && paths[1] && stat(paths[0], &a) == 0 && stat(paths[1], &b) == 0 &&
                a.st_dev == b.st_dev && a.st_ino == b.st_ino;
    free(paths[0]);
    free(paths[1]);
    return same;
}

static int by_namespace_and_model(const void *a, const void *b) {
    const qw_description *first = &((const qw_listing *)a)->about;
    const qw_description *second = &((const qw_listing *)b)->about;
    int order = memcmp(&first->namespace_id, &second->namespace_id, sizeof(qw_digest));
    return order ? order : strcmp(first->model, second->model);
}

static checkpoints find_checkpoints(qw_store *store, const char *name) {
    checkpoints found = {0};
    size_t count = 0;
    qw_listing *all = qw_store_list(store, &count);
    qsort(all, count, sizeof *all, by_namespace_and_model);
    for (size_t first = 0, end = 0; first < count; first = end) {
        qw_digest id = all[first].about.namespace_id;
        bool belongs = false;
        size_t bytes = 0;
        for (; end < count && qw_digest_equal(all[end].about.namespace_id, id); end++) {
            if (end == first || by_namespace_and_model(&all[end - 1], &all[end]) != 0)
                belongs |= is_same_model(all[end].about.model, name);
            bytes += all[end].segment_bytes + all[end].snapshot_bytes;
        }
        if (!belongs) continue;
        QW_PUSH(&found.namespaces, id);
        found.count += end - first;
        found.bytes += bytes;
    }
    free(all);
    return found;
}

/* Says why a model that is not in the hub's cache is left alone. */
static qw_status explain_absence(const char *name, qw_error *err) {
    qw_model_home home = QW_IN_HUB_CACHE;
    char *path = qw_local_model_find(name, &home);
    if (access(name, F_OK) == 0)
        qw_error_set(err, "%s is a path, and qwarm only deletes downloads by their names", name);
    else if (!path)
        qw_error_set(err, "there is no downloaded model %s; see 'qwarm list'", name);
    else if (home == QW_IN_OLLAMA)
        qw_error_set(err, "%s belongs to Ollama; delete it with 'ollama rm'", name);
    else
        qw_error_set(err, "%s belongs to LM Studio; delete it there, under My Models", name);
    free(path);
    return QW_NOT_FOUND;
}

static qw_status remove_model(const char *name, qw_error *err) {
    qw_hub_name parsed;
    size_t freed = 0;
    qw_status st = qw_hub_name_parse(name, &parsed, err);
    /* `serve` would take the path, so the download is not what the name stands for. */
    if (st == QW_OK && access(name, F_OK) == 0) st = QW_NOT_FOUND;
    if (st == QW_OK) st = qw_hub_remove(&parsed, &freed, err);
    if (st == QW_OK) printf("Deleted %s, and freed %s.\n", name, qw_format_bytes(freed).text);
    qw_hub_name_free(&parsed);
    return st == QW_NOT_FOUND ? explain_absence(name, err) : st;
}

static bool is_confirmed(const checkpoints *found, size_t choice) {
    if (choice != ASK || !isatty(STDIN_FILENO)) return choice == DELETE;
    fprintf(stderr, "Delete its %zu checkpoints, %s? [y/N] ", found->count,
            qw_format_bytes(found->bytes).text);
    char answer[16] = "";
    return fgets(answer, sizeof answer, stdin) && (answer[0] == 'y' || answer[0] == 'Y');
}

/* Returns whether they were deleted. */
static bool offer_checkpoints(qw_store *store, const checkpoints *found, size_t choice) {
    if (found->count == 0) return false;
    bool deletes = is_confirmed(found, choice);
    for (size_t i = 0; i < found->namespaces.count && deletes; i++)
        qw_store_remove_namespace(store, found->namespaces.items[i]);
    printf("%s its %zu checkpoints, %s%s.\n", deletes ? "Deleted" : "Kept", found->count,
           qw_format_bytes(found->bytes).text,
           deletes ? "" : "; --checkpoints delete removes them");
    return deletes;
}

static qw_status run(const qw_options *options, const qw_names *arguments, qw_error *err) {
    if (arguments->count == 0)
        return QW_FAIL(err, QW_INVALID, "rm needs a model's name; see 'qwarm list'");
    const char *name = arguments->items[0];
    char *dir = qw_runtime_config_cache_dir(&options->runtime);
    qw_store *store = qw_store_open(
        &(qw_store_config){.fs = qw_fs_posix(), .dir = dir, .mode = QW_STORE_MAINTAIN});
    checkpoints found = find_checkpoints(store, name); /* While the files are still there. */
    qw_status st = remove_model(name, err);
    bool is_absent = st == QW_NOT_FOUND;
    bool deleted = (st == QW_OK || is_absent) && offer_checkpoints(store, &found, options->removal);
    if (deleted && is_absent) {
        printf("No model was deleted: %s.\n", err->message);
        st = QW_OK;
    }
    free(found.namespaces.items);
    qw_store_close(store);
    free(dir);
    return st;
}

static const qw_flag FLAGS[] = {
    {QW_FLAG("checkpoints", CHOICE, removal), "ask|delete|keep",
     "what to do with the model's checkpoints; ask keeps them if there is no terminal"},
    {QW_FLAG("cache-dir", TEXT, runtime.cache_dir), "DIR",
     "where they are (default: ~/.cache/qwarm/checkpoints)"},
    {0},
};

const qw_command QW_RM = {
    .name = "rm",
    .arguments = "MODEL",
    .max_arguments = 1,
    .summary = "delete a downloaded model",
    .about = "Deletes a model from the Hugging Face cache, and offers to delete its checkpoints.\n"
             "Other models of the same repository stay. So do Ollama's and LM Studio's files, and\n"
             "those at a path: for these, only the checkpoints are offered.",
    .examples = "qwarm rm Qwen/Qwen3.5-4B\nqwarm rm OWNER/NAME:Q4_K_M --checkpoints delete",
    .groups = (const qw_flag_group[]){{"Checkpoints", FLAGS}, {0}},
    .run = run,
};
