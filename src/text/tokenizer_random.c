/* The tokenizer of random:SHAPE. Changing it changes those models' checkpoint namespaces. */
#include "text/byte_level.h"
#include "text/tokenizer.h"

enum { MAX_TOKENS = 2048 };

static const char *const CONTROLS[] = {
    "<|endoftext|>",   "<|im_start|>",     "<|im_end|>", "<tool_call>", "</tool_call>",
    "<tool_response>", "</tool_response>", "<think>",    "</think>",
};

/* The namespace leaves these out. They take ids that no checkpoint without them can hold, so such
 * checkpoints are valid with them too. */
static const char *const FIM_CONTROLS[] = {"<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>",
                                           "<|fim_pad|>",    "<|repo_name|>",  "<|file_sep|>"};

/* Each is built up from the left, one byte at a time. */
static const char *const WORDS[] = {
    "\n\n", "        ", " the",  " and",  " that", " with",    " for",      " this",  " you",
    " not", " are",     " from", " have", " file", " when",    " return",   "system", "user",
    "\":",  "\",",      " {\"",  ">\n",   "</",    "function", "parameter", ".\n\n",  "assistant",
};

static void add_merged(qw_vocab *vocab, size_t *size, qw_str bytes) {
    if (qw_vocab_find(vocab, bytes) != QW_NO_TOKEN) return;
    qw_vocab_add(vocab, (qw_token)(*size)++, bytes);
    if (bytes.size > 1 && !qw_vocab_add_merge(vocab, bytes, bytes.size - 1)) __builtin_trap();
}

qw_status qw_tokenizer_random(qw_tokenizer **out, qw_error *err) {
    *out = NULL;
    qw_tokenizer *tokenizer = qw_alloc(1, sizeof *tokenizer);
    qw_vocab *vocab = &tokenizer->vocab;
    tokenizer->nfc = true;
    qw_vocab_init(vocab, MAX_TOKENS, MAX_TOKENS);
    size_t size = 0;
    for (unsigned byte = 0; byte < 256; byte++)
        add_merged(vocab, &size, (qw_str){&(char){(char)byte}, 1});
    for (size_t i = 0; i < QW_COUNT(WORDS); i++)
        for (size_t end = 2; end <= strlen(WORDS[i]); end++)
            add_merged(vocab, &size, (qw_str){WORDS[i], end});
    /* All pairs of letters, with and without a space before them. */
    for (unsigned pair = 0; pair < 26 * 26; pair++) {
        char text[] = {' ', (char)('a' + pair / 26), (char)('a' + pair % 26)};
        add_merged(vocab, &size, (qw_str){text, 2});
        add_merged(vocab, &size, (qw_str){text, 3});
    }
    for (unsigned pair = 0; pair < 26 * 26; pair++)
        add_merged(vocab, &size,
                   (qw_str){(char[]){(char)('a' + pair / 26), (char)('a' + pair % 26)}, 2});
    for (size_t i = 0; i < QW_COUNT(CONTROLS); i++)
        qw_vocab_add_control(vocab, (qw_token)size++, qw_str_of(CONTROLS[i]));
    for (size_t i = 0; i < QW_COUNT(FIM_CONTROLS); i++)
        qw_vocab_add_control(vocab, (qw_token)size++, qw_str_of(FIM_CONTROLS[i]));
    tokenizer->unhashed_tokens = QW_COUNT(FIM_CONTROLS);
    vocab->size = size;
    qw_status st = qw_tokenizer_add_splitter(tokenizer, QW_STR(QW_QWEN_PATTERN), err);
    if (st == QW_OK)
        *out = tokenizer;
    else
        qw_tokenizer_free(tokenizer);
    return st;
}
