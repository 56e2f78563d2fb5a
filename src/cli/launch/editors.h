/* editors.h: the settings for agents that live in an editor. qwarm cannot start those, and leaves
 * their files alone, so it prints what to enter. */
#pragma once
#include "cli/launch/agents.h"

#define QW_EDITOR_NAMES "cline|continue"

/* `editor` is an index into QW_EDITOR_NAMES. */
void qw_print_editor_settings(size_t editor, const qw_target *target);
