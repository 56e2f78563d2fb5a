#include "fuzz.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) { /* NOLINT: libFuzzer's name. */
    static fuzz_target *const TARGETS[] = {fuzz_safetensors, fuzz_gguf,      fuzz_config,
                                           fuzz_manifest,    fuzz_tokenizer, fuzz_checkpoint,
                                           fuzz_request,     fuzz_reply,     fuzz_schema};
    const char *name = qw_env("QWARM_FUZZ_TARGET");
    size_t index = 0;
    qw_error err;
    if (qw_choose("safetensors|gguf|config|manifest|tokenizer|checkpoint|request|reply|schema",
                  name ? name : "", &index, &err) != QW_OK) {
        fprintf(stderr, "QWARM_FUZZ_TARGET: %s\n", err.message);
        abort();
    }
    TARGETS[index]((qw_str){size ? (const char *)data : "", size});
    return 0;
}

#ifndef QW_LIBFUZZER
/* Without libFuzzer it runs the files that it is given. */
int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        qw_buf input = {0};
        qw_error err;
        if (qw_file_read(argv[i], QW_MIB, &input, &err) != QW_OK) return 1;
        puts(argv[i]);
        fflush(stdout);
        LLVMFuzzerTestOneInput((const uint8_t *)input.data, input.size);
        qw_buf_free(&input);
    }
    return 0;
}
#endif
