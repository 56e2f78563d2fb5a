#include "text/tokenizer_files.h"

#include "formats/file_names.h"

qw_status qw_tokenizer_load(const char *dir, qw_tokenizer **out, qw_error *err) {
    qw_strings files = qw_paths_below(dir);
    const char *name = qw_paths_choose_tokenizer(&files);
    if (!name) name = "tokenizer.json";
    qw_tokenizer *tokenizer = qw_alloc(1, sizeof *tokenizer);
    qw_status st = qw_str_ends(qw_str_of(name), ".json")
                       ? qw_tokenizer_read_json(tokenizer, dir, name, err)
                       : qw_tokenizer_read_tiktoken(tokenizer, dir, name, err);
    qw_strings_free(&files);
    qw_heap_trim();
    if (st != QW_OK) qw_tokenizer_free(tokenizer);
    *out = st == QW_OK ? tokenizer : NULL;
    return st;
}
