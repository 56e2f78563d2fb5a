/* tool_instructions.h: finds the tool instructions that a Qwen model was trained on, when its own
 * chat template is missing or was edited. qwarm does not contain that text. */
#pragma once
#include "runtime/model_files.h"

/* Looks beside the model, in the hub's cache and then on the hub, and warns if all fail. It does
 * nothing for a template that is complete. */
void qw_find_tool_instructions(qw_model_files *files, qw_progress progress);
