/* agents.h: the variables, flags and files that connect each coding agent to a server. The user's
 * own settings are never changed. */
#pragma once
#include "base/memory.h"

typedef struct {
    const char *url; /* Without /v1. */
    const char *api_key;
    const char *model; /* Of letters, digits and ._- only. */
    size_t context;
} qw_target;

/* Owns its strings. */
typedef struct {
    qw_strings variables; /* NAME=VALUE, or a bare NAME to remove. */
    qw_strings words;     /* The program and its flags. */
    char *file_path;      /* A settings file in qwarm's cache, or NULL. */
    char *file_text;      /* Never contains the API key. */
} qw_launch;

#define QW_AGENT_NAMES "claude|codex|opencode|pi|qwen"

/* `agent` is an index into QW_AGENT_NAMES. */
qw_launch qw_launch_of(size_t agent, const qw_target *target);
void qw_launch_free(qw_launch *launch);
