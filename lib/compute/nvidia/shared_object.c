#include "compute/nvidia/shared_object.h"

#include <elf.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/file.h"

static bool read_entry(int file, void *entry, size_t size, uint64_t table, uint64_t index) {
    return descriptor_read_at(file, entry, size, (int64_t)(table + index * size));
}

static char *read_text(int file, uint64_t offset) {
    char text[4 * PATH_MAX];
    const ssize_t size = pread(file, text, sizeof text - 1, (off_t)offset);
    text[MAX(size, 0)] = '\0';
    return text_copy(text);
}

static void read_dynamic(int file, uint64_t entries, uint64_t strings, shared_object_needs *needs) {
    Elf64_Dyn entry;
    for (uint64_t i = 0; read_entry(file, &entry, sizeof entry, entries, i) && entry.d_tag != DT_NULL; i++)
        if (entry.d_tag == DT_NEEDED)
            PUSH(&needs->libraries, read_text(file, strings + entry.d_un.d_val));
        else if (entry.d_tag == DT_RUNPATH && !needs->run_path)
            needs->run_path = read_text(file, strings + entry.d_un.d_val);
}

shared_object_needs shared_object_read_needs(const char *path) {
    shared_object_needs needs = {0};
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return needs;
    Elf64_Ehdr header;
    Elf64_Shdr section, strings;
    if (read_entry(file, &header, sizeof header, 0, 0) && memcmp(header.e_ident, ELFMAG, SELFMAG) == 0)
        for (uint64_t i = 0; i < header.e_shnum && read_entry(file, &section, sizeof section, header.e_shoff, i); i++)
            if (section.sh_type == SHT_DYNAMIC &&
                read_entry(file, &strings, sizeof strings, header.e_shoff, section.sh_link))
                read_dynamic(file, section.sh_offset, strings.sh_offset, &needs);
    close(file);
    return needs;
}

void shared_object_needs_free(shared_object_needs *needs) {
    text_list_free(&needs->libraries);
    free(needs->run_path);
}
