/* fim.h: fill-in-the-middle (FIM) prompts, in the format that Qwen is trained on:
 *
 *     <|repo_name|>NAME\n  <|file_sep|>PATH\nTEXT ...  <|file_sep|>PATH\n     only with other files
 *     <|fim_prefix|>PREFIX<|fim_suffix|>SUFFIX<|fim_middle|> */
#pragma once
#include "prompt/prompt.h"

/* Each is QW_NO_TOKEN if the tokenizer lacks it. */
typedef struct {
    qw_token prefix, suffix, middle, pad, repo_name, file_sep;
} qw_fim_tokens;

qw_fim_tokens qw_fim_tokens_of(const qw_tokenizer *tokenizer);
bool qw_fim_is_supported(const qw_tokenizer *tokenizer);

/* Whether a completion is over once the model writes this token. */
bool qw_fim_ends_at(const qw_fim_tokens *fim, qw_token token);

typedef struct {
    qw_str path, text;
} qw_fim_file;

/* All of it is plain text, even where it spells a control token. */
typedef struct {
    qw_str prefix, suffix;       /* Before and after the cursor. */
    QW_ARRAY(qw_fim_file) files; /* Parts of other files, the oldest first. */
} qw_fim_input;

typedef struct {
    size_t max_tokens; /* QW_OVERFLOW if the prefix and suffix alone have more. */
    size_t
        wanted_tokens; /* The oldest files are left out until the prompt has at most this many. */
} qw_fim_limits;

/* Fills the empty `out`. QW_UNSUPPORTED for a tokenizer without the FIM tokens. */
QW_MUST_USE qw_status qw_fim_encode(const qw_tokenizer *tokenizer, const qw_fim_input *input,
                                    qw_fim_limits limits, qw_tokens *out, bool *dropped_files,
                                    qw_error *err);

/* Editors send a fixed number of lines before the cursor, so a new line moves the start of the
 * prefix, and nothing of it could be reused. For such a window this drops some of its first lines,
 * up to a line that is chosen by its text, and so stays first while the window moves. */
qw_str qw_fim_anchor_window(qw_str whole_lines);

/* If the prompt's tokens are a FIM prompt, replaces its save points with the places where the next
 * keystroke's prompt can resume, and returns true. */
bool qw_fim_place_save_points(const qw_fim_tokens *fim, qw_prompt *prompt);
