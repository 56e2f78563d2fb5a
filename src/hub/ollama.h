/* ollama.h: finds the models that Ollama has downloaded.
 *
 * In its folder, manifests/HOST/OWNER/NAME/TAG lists a model's layers by their hashes, and
 * blobs/sha256-HASH holds each. The layer with the weights is a GGUF file. */
#pragma once

/* Calls `take` with each model's name, as Ollama shows it, and the path of its weights. */
void qw_ollama_list(void (*take)(void *context, const char *name, const char *path), void *context);

/* The path of a model's weights, or NULL. The caller frees it. Case does not count, and a name
 * without a tag means ":latest". */
char *qw_ollama_find(const char *name);
