/* file_names.h: which of a folder's or a repository's files hold a model's weights and tokenizer.
 */
#pragma once
#include "base/buffer.h"
#include "base/memory.h"

bool qw_paths_have(const qw_strings *paths, const char *path);

/* Follows `path` from `folder`, which is relative to some root and may be "". The result is
 * relative to that root, without "." or "..". NULL if `path` is empty or absolute, or leaves the
 * root. The caller frees it. */
char *qw_paths_join_inside(const char *folder, qw_str path);

/* The files in dir and two levels below it, relative to it. Hidden ones are left out. */
qw_strings qw_paths_below(const char *dir);

/* All N files for a name that ends in -0000i-of-0000N.EXTENSION, or else just that name. */
qw_strings qw_paths_of_parts(const char *path);

/* The GGUF file of a quantisation such as "Q4_K_M", in any case, or NULL. Without one it is Q4_K_M,
 * Q8_0 or else the first. Files that hold no language model are skipped. */
const char *qw_paths_choose_gguf(const qw_strings *paths, const char *quant);

/* The files named "mtp-*.gguf" in the folder of `path`: first "mtp-" with its own name, and then
 * the others by name. */
qw_strings qw_paths_of_mtp_beside(const char *path);

/* The files with "mmproj" in their names that may hold the vision tower of the GGUF model at
 * `path`, the likeliest first. They lie in its folder, or above that if it is named for a
 * quantisation. One that is named for another model is left out. */
qw_strings qw_paths_choose_mmproj(const qw_strings *paths, const char *path);
qw_strings qw_paths_of_mmproj_beside(const char *path); /* The same among the files on disk. */

/* Qwen4 keeps its tokenizer.json and chat template in this folder. */
#define QW_COMPAT_FOLDER "tokenizer-compat"

/* tokenizer.json, the one in QW_COMPAT_FOLDER, or else a tiktoken file. NULL if there is none. */
const char *qw_paths_choose_tokenizer(const qw_strings *paths);

/* The GGUF files that could be chosen, as a list for a message. The caller frees it. */
char *qw_paths_list_gguf(const qw_strings *paths);
