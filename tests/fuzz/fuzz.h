/* fuzz.h: the targets of `make fuzz`. Each takes any bytes, and aborts if an invariant fails. */
#pragma once
#include "cli/flags.h"
#include "runtime/runtime.h"

typedef void fuzz_target(qw_str input);

/* files.c. Their seeds and the files beside them come from seeds.py, in QWARM_FUZZ_FOLDER. */
fuzz_target fuzz_safetensors, fuzz_gguf, fuzz_config, fuzz_manifest, fuzz_tokenizer;
/* checkpoint.c */
fuzz_target fuzz_checkpoint;
/* chat.c */
fuzz_target fuzz_request, fuzz_reply, fuzz_schema;

/* Runs the target that QWARM_FUZZ_TARGET names. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size); /* NOLINT: libFuzzer's name. */
