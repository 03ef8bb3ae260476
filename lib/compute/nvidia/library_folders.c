#include "compute/nvidia/library_folders.h"

#include <unistd.h>

#include "base/file.h"
#include "compute/nvidia/child.h"

typedef void (*folder_adder)(text_list *folders, const char *path);

static void add_folder(text_list *folders, const char *path) {
    char *real = path[0] == '/' && path_is_folder(path) ? realpath(path, NULL) : NULL;
    bool is_new = real != NULL;
    EACH (known, folders)
        is_new = is_new && !text_equal(*known, real);
    if (is_new)
        PUSH(folders, real);
    else
        free(real);
}

static void add_each(text_list *folders, folder_adder add, const char *paths) {
    text_list list = text_split(paths ? paths : "", ':');
    EACH (path, &list)
        add(folders, *path);
    text_list_free(&list);
}

/* PARENT/START*, then `inner` within each. */
static void add_matching(text_list *folders, folder_adder add, const char *parent, const char *start,
                         const char *inner) {
    text_list names = {0};
    error ignored;
    if (parent[0] == '/' && folder_list(parent, &names, &ignored))
        EACH (name, &names)
            if (text_starts(*name, start))
                add(folders, path_format("%s/%s/%s", parent, *name, inner).text);
    text_list_free(&names);
}

/* The wheels of CUDA 13 share nvidia/cu13/lib. The others have a folder each, such as nvidia/cudnn/lib. */
static void add_packages(text_list *folders, const char *site) {
    if (site[0] == '/')
        add_matching(folders, add_folder, path_join(site, "nvidia").text, "", "lib");
}

/* A virtual environment, a conda environment or a toolkit. */
static void add_prefix(text_list *folders, const char *prefix) {
    if (!prefix || prefix[0] != '/')
        return;
    add_matching(folders, add_packages, path_join(prefix, "lib").text, "python", "site-packages");
    add_folder(folders, path_join(prefix, "lib").text);
    add_folder(folders, path_join(prefix, "lib64").text);
    add_folder(folders, path_join(prefix, "targets/x86_64-linux/lib").text);
}

/* Only Python itself knows what a shim, a wrapper script or a .pth file leads to. */
static void add_python(text_list *folders, const char *program) {
    const char *script = "import os, sys; os.write(1, os.fsencode('\\n'.join(['', sys.prefix] + sys.path)))";
    text_list lines = child_lines((const char *[]){program, "-B", "-c", script, NULL});
    EACH (line, &lines) {
        add_packages(folders, *line);
        add_prefix(folders, *line);
    }
    text_list_free(&lines);
}

/* The first python3 on the PATH, and the first python if it lies elsewhere. */
static void add_pythons(text_list *folders) {
    text_list path = {0};
    add_each(&path, add_folder, getenv("PATH"));
    const char *names[] = {"python3", "python"}, *asked = NULL;
    for (size_t i = 0; i < COUNT(names); i++)
        EACH (folder, &path) {
            const file_path program = path_join(*folder, names[i]);
            if (access(program.text, X_OK) != 0)
                continue;
            if (*folder != asked)
                add_python(folders, program.text);
            asked = *folder;
            break;
        }
    text_list_free(&path);
}

static void add_system(text_list *folders) {
    text_list cached = child_lines((const char *[]){"/sbin/ldconfig", "-p", NULL});
    EACH (line, &cached) {
        const char *arrow = strstr(*line, " => ");
        if (arrow && (text_starts(*line, "libcu") || text_starts(*line, "libnvrtc") || text_starts(*line, "libnccl")))
            add_folder(folders, path_folder(arrow + strlen(" => ")).text);
    }
    text_list_free(&cached);
    add_each(folders, add_folder, "/usr/lib/x86_64-linux-gnu:/usr/lib64:/usr/lib");
}

text_list library_folders_named(void) {
    text_list folders = {0};
    add_each(&folders, add_folder, getenv("LD_LIBRARY_PATH"));
    return folders;
}

text_list library_folders_usual(const char *built_with) {
    text_list folders = {0};
    add_prefix(&folders, path_folder(path_programs().text).text);
    add_prefix(&folders, getenv("VIRTUAL_ENV"));
    add_prefix(&folders, getenv("CONDA_PREFIX"));
    add_pythons(&folders);
    const char *user_base = getenv("PYTHONUSERBASE");
    if (!getenv("PYTHONNOUSERSITE"))
        add_prefix(&folders, user_base ? user_base : path_expand("~/.local").text);
    add_each(&folders, add_folder, built_with);
    add_prefix(&folders, getenv("CUDA_HOME"));
    add_prefix(&folders, getenv("CUDA_PATH"));
    add_prefix(&folders, "/usr/local/cuda");
    add_system(&folders);
    return folders;
}
