/* Loads the plug-ins that it is given, with no driver, and prints NVIDIA's libraries as NAME VERSION FOLDER. A plug-in
 * of the tests may have the function `use`, which is then called. */
#include <dlfcn.h>

#include "compute/nvidia/library_choice.h"
#include "compute/plugin.h"

int main(int argc, char **argv) {
    int code = 0;
    for (int i = 1; i < argc; i++) {
        const void *table;
        error err;
        Dl_info plugin;
        if (!plugin_load(argv[i], &table, &err)) {
            code = error_print(argv[i], &err);
        } else if (dladdr(table, &plugin)) {
            int (*use)(void) = (int (*)(void))dlsym(dlopen(plugin.dli_fname, RTLD_NOW), "use");
            code |= use ? use() : 0;
        }
    }
    EACH (library, library_choice_loaded())
        printf("%s %s %s\n", library->name, library->version.text, library->folder);
    return code;
}
