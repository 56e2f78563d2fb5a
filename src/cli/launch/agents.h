/* agents.h: the variables, flags and files that connect each coding agent to a server. The user's
 * own settings are never changed. */
#pragma once
#include "base/memory.h"

typedef struct {
    char *name;  /* Of letters, digits and ._- only. */
    char *alias; /* See QW_MODEL_ALIAS. */
    size_t context;
    bool has_vision;
} qw_target_model;

/* Agents keep this much of the context free. */
size_t qw_reply_tokens(qw_target_model model);

typedef struct {
    const char *url; /* Without /v1. */
    const char *api_key;
    qw_target_model model;
    qw_target_model small; /* For background requests. It may be the same model. */
} qw_target;

/* Owns its strings. */
typedef struct {
    qw_strings variables; /* NAME=VALUE, or a bare NAME to remove. */
    qw_strings words;     /* The program and its flags. */
    char *file_path;      /* A settings file in qwarm's cache, or NULL. */
    char *file_text;      /* Never contains the API key. */
    const char *package;  /* The agent's name on npm. */
} qw_launch;

#define QW_AGENT_NAMES "claude|codex|opencode|pi|qwen"
enum { QW_AGENT_COUNT = 5 };

/* `agent` is an index into QW_AGENT_NAMES. */
qw_launch qw_launch_of(size_t agent, const qw_target *target);
void qw_launch_free(qw_launch *launch);
