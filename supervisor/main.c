/* gradpipe: the one front door. A command is the supervisor's own, or is handed to the stage that owns the job. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "base/system/output.h"
#include "supervisor/commands/commands.h"
#include "supervisor/commands/ctl.h"
#include "supervisor/commands/keygen.h"
#include "supervisor/conform/conform.h"
#include "supervisor/manifest/pipeline.h"
#include "supervisor/run/status.h"

static const struct {
    const char *name, *summary;
    int (*main)(int argc, char **argv);
    const char *stage;
} commands[] = {
    {"run", "train as a manifest says, or resume", .main = run_main},
    {"new", "print a shipped manifest", .main = new_main},
    {"check", "validate a manifest, read its data and plan its memory", .main = check_main},
    {"data", "show the rows that the trainer would get", .main = data_main},
    {"status", "show a run's state and processes, or compare runs", .main = status_main},
    {"ctl", "steer a live run: save, eval, pause, continue, stop, finish, swap, add", .main = ctl_main},
    {"tail", "print a run's records", .stage = "logger"},
    {"top", "watch a run in the terminal", .stage = "logger"},
    {"report", "write one HTML page on a run, or on several", .stage = "logger"},
    {"eval", "measure a model's loss on a file, or score its answers", .main = eval_main},
    {"generate", "sample text from a model, or answer a file of prompts", .stage = "trainer"},
    {"chat", "talk with a model in the terminal", .stage = "trainer"},
    {"predict", "classify texts with a model", .stage = "trainer"},
    {"export", "write a model folder or a GGUF file from a checkpoint", .stage = "checkpointer"},
    {"tokenize", "turn JSON strings into token ids", .stage = "loader"},
    {"cache", "list the token cache, or clear it", .stage = "loader"},
    {"keygen", "make a key that lets hosts join one run", .main = keygen_main},
    {"conform", "test a stage of your own", .main = conform_main},
    {"doctor", "test this machine's devices and libraries", .stage = "trainer"},
};

static void print_usage(FILE *to) {
    fputs("usage: gradpipe COMMAND [arguments]\n\n", to);
    for (size_t i = 0; i < COUNT(commands); i++)
        fprintf(to, "  %-10s %s\n", commands[i].name, commands[i].summary);
    fputs("\n`gradpipe COMMAND --help` says more. `gradpipe-STAGE --help` lists a stage's keys.\n", to);
}

/* Undoes what a parent may have left: with a standard descriptor closed, a socket would take its place, and with
 * SIGCHLD ignored no child could be waited for. */
static void settle_inheritance(void) {
    int descriptor;
    do
        descriptor = open("/dev/null", O_RDWR);
    while (descriptor >= 0 && descriptor <= STDERR_FILENO);
    if (descriptor >= 0)
        close(descriptor);
    signal(SIGCHLD, SIG_DFL);
}

int main(int argc, char **argv) {
    settle_inheritance();
    if (argc < 2 || text_equal(argv[1], "--help") || text_equal(argv[1], "-h") || text_equal(argv[1], "help")) {
        print_usage(argc < 2 ? stderr : stdout);
        return argc < 2 ? ERR_INPUT : 0;
    }
    if (text_equal(argv[1], "--version")) {
        puts("gradpipe " GRADPIPE_VERSION);
        return 0;
    }
    if (text_equal(argv[1], "--describe")) {
        json_t *own = json_build("{so}", "options", pipeline_describe_own_keys());
        json_print(own);
        json_decref(own);
        return 0;
    }
    error err;
    nearest_name nearest = {.wanted = argv[1]};
    for (size_t i = 0; i < COUNT(commands); i++) {
        nearest_offer(&nearest, commands[i].name);
        if (!text_equal(argv[1], commands[i].name))
            continue;
        if (commands[i].main == run_main) /* whose result is its folder; its output is only a view */
            return run_main(argc - 1, argv + 1);
        if (commands[i].main)
            return output_exit_code("gradpipe", commands[i].main(argc - 1, argv + 1));
        file_path program = path_format("%s/gradpipe-%s", path_programs().text, commands[i].stage);
        argv[0] = program.text;
        execv(program.text, argv);
        die("gradpipe: cannot run %s: %s", program.text, strerror(errno));
    }
    if (nearest.best)
        error_set(&err, ERR_INPUT, "unknown command %s; did you mean %s?", argv[1], nearest.best);
    else
        error_set(&err, ERR_INPUT, "unknown command %s; `gradpipe --help` lists them", argv[1]);
    return error_print("gradpipe", &err);
}
