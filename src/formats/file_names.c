#include "formats/file_names.h"

#include <ctype.h>
#include <dirent.h>
#include <stdlib.h>
#include <strings.h>

#include "base/file.h"

bool qw_paths_have(const qw_strings *paths, const char *path) {
    for (size_t i = paths->count; i > 0; i--)
        if (strcmp(paths->items[i - 1], path) == 0) return true;
    return false;
}

char *qw_paths_join_inside(const char *folder, qw_str path) {
    if (path.size == 0 || path.data[0] == '/' || memchr(path.data, 0, path.size)) return NULL;
    qw_buf joined = {0};
    qw_buf_puts(&joined, folder);
    while (path.size > 0) {
        qw_str step = qw_str_slice(path, 0, qw_min(qw_str_find(path, QW_STR("/")), path.size));
        path = qw_str_from(path, qw_min(step.size + 1, path.size));
        if (qw_str_is(step, "..")) {
            if (joined.size == 0) {
                qw_buf_free(&joined);
                return NULL;
            }
            size_t slash = qw_str_find_last(qw_buf_str(&joined), QW_STR("/"));
            qw_buf_truncate(&joined, slash == QW_NOWHERE ? 0 : slash);
        } else if (step.size > 0 && !qw_str_is(step, ".")) {
            if (joined.size > 0) qw_buf_putc(&joined, '/');
            qw_buf_append(&joined, step);
        }
    }
    return joined.data ? joined.data : qw_strdup("");
}

static void list_folder(const char *root, const char *prefix, int levels, qw_strings *out) {
    char *dir = qw_format("%s/%s", root, prefix);
    DIR *folder = opendir(dir);
    for (const struct dirent *item = NULL; folder && (item = readdir(folder));) {
        if (item->d_name[0] == '.') continue;
        if (qw_file_exists(dir, item->d_name)) {
            QW_PUSH(out, qw_format("%s%s", prefix, item->d_name));
        } else if (levels > 0) {
            char *inner = qw_format("%s%s/", prefix, item->d_name);
            list_folder(root, inner, levels - 1, out);
            free(inner);
        }
    }
    if (folder) closedir(folder);
    free(dir);
}

qw_strings qw_paths_below(const char *dir) {
    qw_strings paths = {0};
    list_folder(dir, "", 2, &paths);
    return paths;
}

const char *qw_paths_choose_tokenizer(const qw_strings *paths) {
    static const char *const NAMES[] = {"tokenizer.json", QW_COMPAT_FOLDER "/tokenizer.json",
                                        "tiktoken.model"};
    for (size_t i = 0; i < QW_COUNT(NAMES); i++)
        if (qw_paths_have(paths, NAMES[i])) return NAMES[i];
    const char *first = NULL;
    for (size_t i = 0; i < paths->count; i++) {
        const char *path = paths->items[i];
        if (qw_str_ends(qw_str_of(path), ".tiktoken") && (!first || strcmp(path, first) < 0))
            first = path;
    }
    return first;
}

#define MTP_PREFIX "mtp-"
#define PART_PATTERN "-00000-of-00000"

/* Where the part's number starts in the path, with its dash; or NULL. */
static const char *find_part(const char *path) {
    const char *dot = strrchr(path, '.');
    size_t size = strlen(PART_PATTERN);
    if (!dot || (size_t)(dot - path) < size) return NULL;
    const char *part = dot - size;
    for (size_t i = 0; i < size; i++)
        if (PART_PATTERN[i] == '0' ? part[i] < '0' || part[i] > '9' : part[i] != PART_PATTERN[i])
            return NULL;
    return part;
}

qw_strings qw_paths_of_parts(const char *path) {
    qw_strings parts = {0};
    const char *part = find_part(path);
    size_t count = part ? strtoul(part + strlen("-00000-of-"), NULL, 10) : 0;
    for (size_t i = 1; i <= count; i++)
        QW_PUSH(&parts,
                qw_format("%.*s-%05zu%s", (int)(part - path), path, i, part + strlen("-00000")));
    if (count == 0) QW_PUSH(&parts, qw_strdup(path));
    return parts;
}

static const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool is_gguf_name(const char *name) {
    const char *dot = strrchr(name, '.');
    return dot && strcasecmp(dot, ".gguf") == 0;
}

static bool is_mtp_name(const char *name) {
    return strncasecmp(name, MTP_PREFIX, strlen(MTP_PREFIX)) == 0;
}

static int by_text(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

qw_strings qw_paths_of_mtp_beside(const char *path) {
    const char *own_name = base_name(path);
    char *dir = qw_format("%.*s", (int)(own_name - path), path);
    qw_strings names = {0};
    qw_strings paths = {0};
    list_folder(dir[0] ? dir : ".", "", 0, &names);
    if (names.count > 0) qsort((void *)names.items, names.count, sizeof *names.items, by_text);
    for (size_t pass = 0; pass < 2; pass++)
        for (size_t i = 0; i < names.count; i++) {
            const char *name = names.items[i];
            if (!is_mtp_name(name) || !is_gguf_name(name)) continue;
            bool named_for_it = strcmp(name + strlen(MTP_PREFIX), own_name) == 0;
            if (named_for_it == (pass == 0)) QW_PUSH(&paths, qw_format("%s%s", dir, name));
        }
    qw_strings_free(&names);
    free(dir);
    return paths;
}

static bool holds_model(const char *path) {
    const char *name = base_name(path);
    if (!is_gguf_name(name)) return false;
    /* A model's own name may contain "-MTP-" or "-imatrix-", so only its start and end count. */
    const char *imatrix = strcasestr(name, "imatrix");
    return !strcasestr(name, "mmproj") && !is_mtp_name(name) && imatrix != name &&
           !(imatrix && imatrix + strlen("imatrix") == strrchr(name, '.'));
}

/* Matches whole words, so that F16 is not found in BF16, nor Q2_K in Q2_K_L. */
static bool names_quant(const char *path, const char *quant) {
    for (const char *at = path; *at && (at = strcasestr(at, quant)); at++) {
        char after = at[strlen(quant)];
        if ((at == path || strchr("-./_", at[-1])) && (after == '\0' || strchr("-./", after)))
            return true;
    }
    return false;
}

static size_t stem_size(const char *path) {
    const char *name = base_name(path);
    return find_part(name) ? strlen(name) - strlen(PART_PATTERN) : strlen(name);
}

/* Of several with the quantisation the shortest name wins: Q4_K_M before UD-Q4_K_M. */
static const char *best_match(const qw_strings *paths, const char *quant) {
    const char *best = "";
    size_t best_size = SIZE_MAX;
    for (size_t i = 0; i < paths->count; i++) {
        const char *path = paths->items[i];
        if (!holds_model(path) || (quant && !names_quant(path, quant))) continue;
        size_t size = quant ? stem_size(path) : 0;
        if (size > best_size || (size == best_size && strcmp(path, best) > 0)) continue;
        best = path;
        best_size = size;
    }
    return best_size == SIZE_MAX ? NULL : best;
}

const char *qw_paths_choose_gguf(const qw_strings *paths, const char *quant) {
    if (quant) return best_match(paths, quant);
    const char *path = best_match(paths, "Q4_K_M");
    if (!path) path = best_match(paths, "Q8_0");
    return path ? path : best_match(paths, NULL);
}

/* --- Vision towers --- */

/* In the order of preference. BF16 goes before F16 here, as it ends with that. */
static const char *const TOWER_TYPES[] = {"bf16", "f16", "f32", "q80"};

/* The letters and digits of a file's name, in lower case. The caller frees them. */
static char *plain_name(const char *path) {
    qw_buf plain = {0};
    qw_buf_extend(&plain, 0);
    for (const char *c = base_name(path); *c; c++)
        if (isalnum((unsigned char)*c)) qw_buf_putc(&plain, (char)tolower((unsigned char)*c));
    return plain.data;
}

static bool remove_word(char *text, const char *word) {
    char *at = strstr(text, word);
    if (at) memmove(at, at + strlen(word), strlen(at + strlen(word)) + 1);
    return at != NULL;
}

/* Lower is likelier; SIZE_MAX if the file is no tower of this model. */
static size_t rank_mmproj(const char *path, const char *model_path) {
    char *name = plain_name(path);
    char *model = plain_name(model_path);
    bool is_tower = is_gguf_name(path) && remove_word(name, "mmproj");
    size_t rank = 0;
    while (rank < QW_COUNT(TOWER_TYPES) && !remove_word(name, TOWER_TYPES[rank])) rank++;
    static const char *const FILLERS[] = {"gguf", "model", "fp16", "fp32"};
    for (size_t i = 0; i < QW_COUNT(FILLERS); i++) remove_word(name, FILLERS[i]);
    if (!name[0]) rank += QW_COUNT(TOWER_TYPES) + 1;
    if (!is_tower || !strstr(model, name)) rank = SIZE_MAX;
    free(model);
    free(name);
    return rank;
}

/* The size of the path of the folder above the model's own, with its slash, if the model's folder
 * is named for its quantisation; otherwise that of its own folder. */
static size_t outer_folder_size(const char *path) {
    size_t own = (size_t)(base_name(path) - path);
    char *folder = qw_format("%.*s", (int)(own - (own > 0)), path);
    const char *name = base_name(folder);
    bool is_quant =
        name[0] && !qw_str_starts(qw_str_of(path + own), name) && names_quant(path + own, name);
    size_t size = is_quant ? (size_t)(name - folder) : own;
    free(folder);
    return size;
}

qw_strings qw_paths_choose_mmproj(const qw_strings *paths, const char *path) {
    size_t own = (size_t)(base_name(path) - path);
    size_t outer = outer_folder_size(path);
    qw_strings chosen = {0};
    for (size_t rank = 0; rank < 2 * (QW_COUNT(TOWER_TYPES) + 1); rank++) {
        size_t first = chosen.count;
        for (size_t i = 0; i < paths->count; i++) {
            const char *other = paths->items[i];
            size_t folder = (size_t)(base_name(other) - other);
            if ((folder == own || folder == outer) && strncmp(other, path, folder) == 0 &&
                rank_mmproj(other, path) == rank)
                QW_PUSH(&chosen, qw_strdup(other));
        }
        if (chosen.count > first)
            qsort((void *)(chosen.items + first), chosen.count - first, sizeof(char *), by_text);
    }
    return chosen;
}

qw_strings qw_paths_of_mmproj_beside(const char *path) {
    size_t sizes[] = {(size_t)(base_name(path) - path), outer_folder_size(path)};
    qw_strings files = {0};
    for (size_t i = 0; i < (sizes[0] == sizes[1] ? 1 : 2); i++) {
        char *folder = qw_format("%.*s", (int)sizes[i], path);
        list_folder(path[0] == '/' ? "" : ".", folder, 0, &files);
        free(folder);
    }
    qw_strings chosen = qw_paths_choose_mmproj(&files, path);
    qw_strings_free(&files);
    return chosen;
}

char *qw_paths_list_gguf(const qw_strings *paths) {
    qw_buf list = {0};
    for (size_t i = 0; i < paths->count; i++) {
        const char *part = find_part(paths->items[i]);
        if (holds_model(paths->items[i]) && (!part || qw_str_starts(qw_str_of(part), "-00001")))
            qw_buf_printf(&list, "%s%s", list.size ? ", " : "", paths->items[i]);
    }
    return list.data ? list.data : qw_strdup("none");
}
