/* folders.h: lists and tidies the folders that models are kept in. One that cannot be read counts
 * as empty. Paths start with the folder's own. */
#pragma once
#include "base/memory.h"

/* `name` under the user's home folder. The caller frees it. */
char *qw_user_home_path(const char *name);

/* The entries of a folder, without hidden ones. */
qw_strings qw_folder_entries(const char *folder);

/* The files and links at any depth, hidden ones included. No link below `folder` is followed. */
qw_strings qw_files_under(const char *folder);

/* Removes the folders that hold no file, `folder` itself included. */
void qw_remove_empty_folders(const char *folder);
