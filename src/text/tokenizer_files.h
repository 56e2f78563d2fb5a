/* tokenizer_files.h: the readers behind qw_tokenizer_load. Each fills a zeroed tokenizer from the
 * file dir/name. */
#pragma once
#include "base/json.h"
#include "text/tokenizer.h"

QW_MUST_USE qw_status qw_tokenizer_read_json(qw_tokenizer *tokenizer, const char *dir,
                                             const char *name, qw_error *err);

/* The control tokens come from dir/tokenizer_config.json. */
QW_MUST_USE qw_status qw_tokenizer_read_tiktoken(qw_tokenizer *tokenizer, const char *dir,
                                                 const char *name, qw_error *err);

/* `token` is an added token as both of those JSON files describe it. */
QW_MUST_USE qw_status qw_read_added_token(qw_vocab *vocab, qw_token id, const qw_json *token,
                                          qw_error *err);
