/* Hub names and pasted URLs. */
#include "hub/name.h"
#include "support/check.h"

#define PAGE "https://huggingface.co/o/m"

static void every_usual_form_is_read(void **state) {
    static const struct {
        const char *text, *name, *revision;
    } CASES[] = {
        {"o/m", "o/m", "main"},
        {" o/m:Q4_K_M\r\n", "o/m:Q4_K_M", "main"},
        {PAGE, "o/m", "main"},
        {PAGE "/", "o/m", "main"},
        {PAGE ".git", "o/m", "main"},
        {PAGE "#quickstart", "o/m", "main"},
        {PAGE "?library=transformers#a/b", "o/m", "main"},
        {PAGE "/discussions/3", "o/m", "main"},
        {PAGE "/tree/main", "o/m", "main"},
        {PAGE "/tree/v1.0/", "o/m", "v1.0"},
        {PAGE "/tree/main/Q8_0", "o/m:Q8_0", "main"},
        {PAGE "/tree/refs%2Fpr%2F2", "o/m", "refs/pr/2"},
        {PAGE "/commit/abc123", "o/m", "abc123"},
        {PAGE "/blob/main/README.md", "o/m", "main"},
        {PAGE "/blob/main/a/m.GGUF", "o/m:a/m.GGUF", "main"},
        {PAGE "/resolve/main/m.gguf?download=true", "o/m:m.gguf", "main"},
        {PAGE "/resolve/refs/pr/2/m.gguf", "o/m:m.gguf", "refs/pr/2"},
        {PAGE "/resolve/main/model-00001-of-00002.safetensors?download=true", "o/m", "main"},
        {PAGE "?a=b&show_file_info=Q8%2Fm.gguf&c=d", "o/m:Q8/m.gguf", "main"},
        {"HTTP://WWW.HuggingFace.co/o/m", "o/m", "main"},
        {"huggingface.co/o/m", "o/m", "main"},
        {"hf.co/o/m:Q8_0", "o/m:Q8_0", "main"},
        {"https://hf.co/o/m:Q8_0", "o/m:Q8_0", "main"},
        {"hf://o/m", "o/m", "main"},
        {"hf://o/m/a/m.gguf", "o/m:a/m.gguf", "main"},
        {"https://mirror.example/hub/o/m/tree/dev", "o/m", "dev"},
    };
    setenv("HF_ENDPOINT", "https://mirror.example/hub/", 1);
    for (size_t i = 0; i < QW_COUNT(CASES); i++) {
        qw_hub_name name;
        qw_error err;
        CHECK_OK(qw_hub_name_parse(CASES[i].text, &name, &err));
        char *text = qw_hub_name_text(&name);
        if (strcmp(text, CASES[i].name) != 0 || strcmp(name.revision, CASES[i].revision) != 0)
            FAIL("%s gave %s at %s", CASES[i].text, text, name.revision);
        free(text);
        qw_hub_name_free(&name);
    }
}

static void check_refused(const char *text, qw_status expected) {
    qw_hub_name name;
    qw_error err;
    if (qw_hub_name_parse(text, &name, &err) != expected) FAIL("%s", text);
    qw_hub_name_free(&name);
}

static void other_text_is_refused(void **state) {
    static const char *const NOT_NAMES[] = {"", "o", "o/", "/m", "../m", "o/m/", "o/m/x", "o/m:"};
    static const char *const BAD_URLS[] = {
        "https://huggingface.co/",
        "https://huggingface.co/o",
        "https://huggingface.co/datasets/o/m",
        "https://huggingface.co/collections/o/m",
        "https://huggingface.co.example/o/m",
        "https://example.com/o/m.gguf",
        PAGE "/tree/..",
        PAGE "/tree/%2E%2E%2Fx",
        PAGE "/blob/main/../m.gguf",
        PAGE "/blob/main/a%00.gguf",
    };
    for (size_t i = 0; i < QW_COUNT(NOT_NAMES); i++) check_refused(NOT_NAMES[i], QW_NOT_FOUND);
    for (size_t i = 0; i < QW_COUNT(BAD_URLS); i++) check_refused(BAD_URLS[i], QW_INVALID);
}

static void random_urls_never_give_a_path_that_leaves_its_folder(void **state) {
    static const char *const PIECES[] = {
        "/",     "/",        "..", ".",      "%2F", "%2e", "%", "tree/",
        "blob/", "refs/pr/", "x",  "x.gguf", "?",   "#",   ":", "show_file_info="};
    uint64_t seed = 1;
    size_t with_path = 0;
    for (size_t round = 0; round < 20000; round++) {
        qw_buf url = {0};
        qw_buf_puts(&url, PAGE "/");
        for (uint64_t n = qw_random_next(&seed) % 8; n > 0; n--)
            qw_buf_puts(&url, PIECES[qw_random_next(&seed) % QW_COUNT(PIECES)]);
        qw_hub_name name;
        qw_error err;
        if (qw_hub_name_parse(url.data, &name, &err) == QW_OK) {
            char *all =
                qw_format("/%s/%s/%s", name.repo, name.revision, name.path ? name.path : "");
            if (strstr(all, "/.") || strstr(all, "//") || strpbrk(all, "%?#:"))
                FAIL("%s", url.data);
            with_path += name.path != NULL;
            free(all);
        }
        qw_hub_name_free(&name);
        qw_buf_free(&url);
    }
    CHECK(with_path > 100);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_usual_form_is_read),
        cmocka_unit_test(other_text_is_refused),
        cmocka_unit_test(random_urls_never_give_a_path_that_leaves_its_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
