#include "hub/folders.h"

#include <dirent.h>
#include <fts.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"

char *qw_user_home_path(const char *name) {
    return qw_format("%s/%s", qw_env("HOME") ? qw_env("HOME") : ".", name);
}

qw_strings qw_folder_entries(const char *folder) {
    qw_strings paths = {0};
    DIR *dir = opendir(folder);
    for (const struct dirent *item = NULL; dir && (item = readdir(dir));)
        if (item->d_name[0] != '.') QW_PUSH(&paths, qw_format("%s/%s", folder, item->d_name));
    if (dir) closedir(dir);
    return paths;
}

/* The files, or else the folders, each after those within it. */
static qw_strings walk(const char *folder, bool wants_folders) {
    qw_strings paths = {0};
    char *roots[] = {qw_strdup(folder), NULL};
    FTS *tree = fts_open(roots, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    for (const FTSENT *item = NULL; tree && (item = fts_read(tree));) {
        bool is_file = item->fts_level > 0 && (item->fts_info == FTS_F || item->fts_info == FTS_SL);
        if (wants_folders ? item->fts_info == FTS_DP : is_file)
            QW_PUSH(&paths, qw_strdup(item->fts_path));
    }
    if (tree) fts_close(tree);
    free(roots[0]);
    return paths;
}

qw_strings qw_files_under(const char *folder) {
    return walk(folder, false);
}

void qw_remove_empty_folders(const char *folder) {
    qw_strings folders = walk(folder, true);
    for (size_t i = 0; i < folders.count; i++) rmdir(folders.items[i]);
    qw_strings_free(&folders);
}
