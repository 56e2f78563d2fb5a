/* handlers.h: the routes that use the model or its tokenizer. */
#pragma once
#include "api/call.h"

/* chat_completions.c */
qw_handler qw_route_chat, qw_route_apply_template;
/* completions.c */
qw_handler qw_route_completions;
/* responses.c */
qw_handler qw_route_responses;
/* messages.c */
qw_handler qw_route_messages, qw_route_count_tokens;
/* llama_completion.c */
qw_handler qw_route_llama_completion, qw_route_infill;
/* ollama.c */
qw_handler qw_route_ollama_chat, qw_route_ollama_generate;
/* ollama_models.c */
qw_handler qw_route_ollama_tags, qw_route_ollama_show, qw_route_ollama_ps, qw_route_ollama_version;
/* tokens.c */
qw_handler qw_route_tokenize, qw_route_detokenize, qw_route_tokenizer_info;
