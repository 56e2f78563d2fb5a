#include "cli/terminal.h"

#include <histedit.h>
#include <locale.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/utf8.h"

enum { HISTORY_LINES = 1000 };

struct qw_terminal {
    EditLine *editor; /* NULL unless input and output are a terminal. */
    History *lines;
    const char *prompt;
};

/* Global, because a signal handler takes no context. */
static volatile sig_atomic_t last_signal;

static void record_signal(int number) {
    if (last_signal == 0 || number != SIGINT) last_signal = number;
}

static const char *prompt_of(EditLine *editor) {
    qw_terminal *terminal = NULL;
    el_get(editor, EL_CLIENTDATA, &terminal);
    return terminal->prompt;
}

qw_terminal *qw_terminal_open(void) {
    qw_terminal *terminal = qw_alloc(1, sizeof *terminal);
    static const int SIGNALS[] = {SIGINT, SIGTERM, SIGHUP};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < QW_COUNT(SIGNALS); i++) {
        sigaction(SIGNALS[i], &(struct sigaction){.sa_handler = record_signal}, NULL);
        sigaddset(&signals, SIGNALS[i]);
    }
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO)) return terminal;
    /* The editor drops what its locale cannot decode, and the model reads only UTF-8. Other threads
     * keep their locale. */
    locale_t utf8 = newlocale(LC_CTYPE_MASK, QW_UTF8_LOCALE, (locale_t)0);
    if (utf8) uselocale(utf8);
    terminal->editor = el_init("qwarm", stdin, stdout, stdout);
    terminal->lines = history_init();
    history(terminal->lines, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(terminal->editor, EL_CLIENTDATA, terminal);
    el_set(terminal->editor, EL_PROMPT, prompt_of);
    el_set(terminal->editor, EL_EDITOR, "emacs");
    el_set(terminal->editor, EL_HIST, history, terminal->lines);
    el_source(terminal->editor, NULL);
    return terminal;
}

void qw_terminal_close(qw_terminal *terminal) {
    if (terminal->editor) {
        el_end(terminal->editor);
        history_end(terminal->lines);
        locale_t own = uselocale(LC_GLOBAL_LOCALE);
        if (own != LC_GLOBAL_LOCALE) freelocale(own);
    }
    free(terminal);
}

bool qw_terminal_is_interactive(const qw_terminal *terminal) {
    return terminal->editor != NULL;
}

static bool read_edited(qw_terminal *terminal, qw_buf *line) {
    int count = 0;
    const char *text = el_gets(terminal->editor, &count);
    if (text) qw_buf_puts(line, text);
    if (line->size > 1) history(terminal->lines, &(HistEvent){0}, H_ENTER, text);
    if (!text) puts("");
    return text != NULL;
}

static bool read_plain(qw_buf *line) {
    char *text = NULL;
    size_t capacity = 0;
    ssize_t size = getline(&text, &capacity, stdin);
    if (size > 0) qw_buf_append(line, qw_utf8_skip_bom((qw_str){text, (size_t)size}));
    free(text);
    return size > 0;
}

qw_input qw_terminal_read(qw_terminal *terminal, const char *prompt, qw_buf *line) {
    qw_buf_truncate(line, 0);
    if (last_signal == SIGINT && terminal->editor) last_signal = 0;
    terminal->prompt = prompt;
    bool read = !last_signal && (terminal->editor ? read_edited(terminal, line) : read_plain(line));
    if (last_signal == SIGINT && terminal->editor) return QW_INPUT_INTERRUPTED;
    while (qw_str_ends(qw_buf_str(line), "\n") || qw_str_ends(qw_buf_str(line), "\r"))
        qw_buf_truncate(line, line->size - 1);
    return read && !last_signal ? QW_INPUT_LINE : QW_INPUT_ENDED;
}

bool qw_terminal_interrupted(void) {
    return last_signal != 0;
}

void qw_terminal_show(qw_str text, bool faint) {
    faint &= isatty(STDOUT_FILENO) && !qw_env("NO_COLOR");
    qw_buf shown = {0};
    qw_escape_controls(&shown, text, "\n\t");
    printf("%s%s%s", faint ? "\033[2m" : "", qw_buf_str(&shown).data, faint ? "\033[0m" : "");
    fflush(stdout);
    qw_buf_free(&shown);
}
