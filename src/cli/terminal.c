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
#include "cli/paste.h"

/* No keyboard sends these. on_enter queues them to run the editor's own command for Enter. */
#define ACCEPT_KEYS "\033[299~"
enum { HISTORY_LINES = 1000 };

struct qw_terminal {
    EditLine *editor; /* NULL unless input and output are a terminal. */
    History *lines;
    const char *prompt;
    qw_strings pasted; /* All blocks so far, as the history may hold their labels. */
    bool can_mark_pastes;
};

/* Global, because a signal handler takes no context. */
static volatile sig_atomic_t last_signal;

static void record_signal(int number) {
    if (last_signal == 0 || number != SIGINT) last_signal = number;
}

static qw_terminal *terminal_of(EditLine *editor) {
    qw_terminal *terminal = NULL;
    el_get(editor, EL_CLIENTDATA, &terminal);
    return terminal;
}

static const char *prompt_of(EditLine *editor) {
    return terminal_of(editor)->prompt;
}

/* Frees the text. The editor cannot show a block that is taller than the window, and drops a whole
 * string that is not UTF-8. */
static void insert_pasted(EditLine *editor, qw_buf *text) {
    qw_str pasted = qw_buf_str(text);
    bool is_plain = !qw_str_has(pasted, "\n") && qw_utf8_valid_prefix(pasted) == pasted.size;
    char *label = is_plain ? NULL : qw_paste_keep(&terminal_of(editor)->pasted, pasted);
    el_insertstr(editor, label ? label : pasted.data);
    free(label);
    qw_buf_free(text);
}

static unsigned char on_paste(EditLine *editor, int key) {
    qw_buf text = {0};
    qw_paste_read(true, 0, &text);
    insert_pasted(editor, &text);
    return CC_REFRESH;
}

/* Where pastes are not marked, a line break with more input right behind it is part of one. */
static unsigned char on_enter(EditLine *editor, int key) {
    qw_buf text = {0};
    if (qw_paste_is_arriving()) qw_paste_read(false, (char)key, &text);
    if (text.size == 0) {
        el_push(editor, ACCEPT_KEYS);
        return CC_NORM;
    }
    if (qw_str_ends(qw_buf_str(&text), "\n")) el_push(editor, ACCEPT_KEYS);
    qw_buf block = {0};
    qw_buf_printf(&block, "\n%s", text.data);
    qw_buf_free(&text);
    insert_pasted(editor, &block);
    return CC_REFRESH;
}

static void bind_keys(EditLine *editor) {
    el_set(editor, EL_ADDFN, "qwarm-paste", "Read a marked paste", on_paste);
    el_set(editor, EL_ADDFN, "qwarm-enter", "End the line, unless it is pasted", on_enter);
    el_set(editor, EL_BIND, QW_PASTE_START, "qwarm-paste", NULL);
    el_set(editor, EL_BIND, ACCEPT_KEYS, "ed-newline", NULL);
    el_set(editor, EL_BIND, "^J", "qwarm-enter", NULL);
    el_set(editor, EL_BIND, "^M", "qwarm-enter", NULL);
    el_set(editor, EL_BIND, "^I", "ed-insert", NULL);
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
    bind_keys(terminal->editor);
    terminal->can_mark_pastes = qw_env("TERM") && strcmp(qw_env("TERM"), "dumb") != 0;
    return terminal;
}

void qw_terminal_close(qw_terminal *terminal) {
    if (terminal->editor) {
        el_end(terminal->editor);
        history_end(terminal->lines);
        locale_t own = uselocale(LC_GLOBAL_LOCALE);
        if (own != LC_GLOBAL_LOCALE) freelocale(own);
    }
    qw_strings_free(&terminal->pasted);
    free(terminal);
}

bool qw_terminal_is_interactive(const qw_terminal *terminal) {
    return terminal->editor != NULL;
}

static bool read_edited(qw_terminal *terminal, qw_buf *line) {
    int count = 0;
    if (terminal->can_mark_pastes) fputs(QW_MARK_PASTES, stdout);
    const char *text = el_gets(terminal->editor, &count);
    if (terminal->can_mark_pastes) fputs(QW_UNMARK_PASTES, stdout);
    fflush(stdout);
    if (text) qw_paste_expand(&terminal->pasted, qw_str_of(text), line);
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
