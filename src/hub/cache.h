/* cache.h: finds models in the cache that the hub's clients share. It uses no network.
 *
 * In a repository's folder, refs/REVISION holds a commit, and snapshots/COMMIT/PATH is a link to
 * blobs/ID. */
#pragma once
#include "base/memory.h"
#include "hub/name.h"

/* The caller frees these paths. */
char *qw_hub_home_path(const char *name); /* Under HF_HOME. */
char *qw_hub_repo_folder(const char *repo);
char *qw_hub_locks_folder(const char *repo);

/* The parts of the GGUF model that the name selects among a repository's files, or none. A name
 * without a quantisation or a path selects safetensors first. */
qw_strings qw_hub_choose_gguf(const qw_hub_name *name, const qw_strings *files);

qw_strings qw_hub_cached_repos(void); /* Each as OWNER/NAME. */

/* The snapshots in which a model of this revision is looked for, in that order. */
qw_strings qw_hub_snapshots(const char *repo, const char *revision);

/* The names of the models in folders that hold files of `repo`: OWNER/NAME for safetensors, and
 * OWNER/NAME:QUANT for GGUF. */
qw_strings qw_hub_names_among(const char *repo, const qw_strings *folders);

/* Both give the folder of a complete model, or its first GGUF file; NULL if there is none. The
 * caller frees it. */
char *qw_hub_find_among(const qw_hub_name *name, const qw_strings *folders);
char *qw_hub_cache_find(const qw_hub_name *name);

/* The paths of the weights in a folder of safetensors, even of an interrupted download. */
qw_strings qw_hub_weight_files(const char *folder);

/* The paths of all files with this name at the top of any snapshot of any model. */
qw_strings qw_hub_cache_find_everywhere(const char *file);
