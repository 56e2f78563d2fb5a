#include "reply/token_bans.h"

static qw_token control_if(bool wanted, const qw_tokenizer *tokenizer, const char *spelling) {
    return wanted ? qw_tokenizer_control(tokenizer, spelling) : QW_NO_TOKEN;
}

qw_token_bans qw_token_bans_for(const qw_tokenizer *tokenizer, qw_ban_rules rules) {
    return (qw_token_bans){
        .turn_ends = {control_if(rules.needs_answer, tokenizer, "<|im_end|>"),
                      control_if(rules.needs_answer, tokenizer, "<|endoftext|>")},
        .think_tags = {control_if(rules.has_think_tags, tokenizer, "<think>"),
                       control_if(rules.has_think_tags, tokenizer, "</think>")},
        .next_turn_starts = {qw_tokenizer_control(tokenizer, "<tool_response>"),
                             qw_tokenizer_control(tokenizer, "<|im_start|>")},
        .call_start = control_if(rules.forbids_calls, tokenizer, "<tool_call>"),
    };
}

static void ban(qw_steering *steering, const qw_token *tokens, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] != QW_NO_TOKEN) steering->bans[steering->ban_count++] = tokens[i];
}

void qw_token_bans_apply(const qw_token_bans *bans, const qw_parser *parser,
                         qw_steering *steering) {
    static_assert(sizeof *bans <= sizeof steering->bans, "every ban fits");
    ban(steering, &bans->call_start, 1);
    if (qw_parser_is_after_call(parser))
        ban(steering, bans->next_turn_starts, QW_COUNT(bans->next_turn_starts));
    if (qw_parser_has_answer(parser)) return;
    ban(steering, bans->turn_ends, QW_COUNT(bans->turn_ends));
    if (!qw_parser_is_in_reasoning(parser))
        ban(steering, bans->think_tags, QW_COUNT(bans->think_tags));
}
