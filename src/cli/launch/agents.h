/* agents.h: what points each coding agent at a server, without touching its own settings. */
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
    char *file_path;      /* A file in our own cache that the others refer to, or NULL. */
    char *file_text;      /* It holds no key. */
} qw_launch;

#define QW_AGENT_NAMES "claude|codex|opencode|pi|qwen"

/* `agent` is an index into QW_AGENT_NAMES. */
qw_launch qw_launch_of(size_t agent, const qw_target *target);
void qw_launch_free(qw_launch *launch);
