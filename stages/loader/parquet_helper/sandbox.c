#include "sandbox.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "base/memory.h"

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define REFUSE BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM)
#define REFUSE_CALL(name) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), REFUSE
#define ALLOW_ONLY_READING(name, flags)                                       \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 4), LOAD(args[flags]), \
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, O_WRONLY | O_RDWR | O_CREAT | O_TRUNC, 0, 1), REFUSE, ALLOW

void sandbox_enter(void) {
    /* clang-format off */
    static struct sock_filter rules[] = {
        LOAD(arch), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0), REFUSE,
        LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, __X32_SYSCALL_BIT, 0, 1), REFUSE,
        ALLOW_ONLY_READING(open, 1), ALLOW_ONLY_READING(openat, 2),
        REFUSE_CALL(socket), REFUSE_CALL(execve), REFUSE_CALL(execveat), REFUSE_CALL(io_uring_setup),
        REFUSE_CALL(openat2), REFUSE_CALL(creat), REFUSE_CALL(truncate), REFUSE_CALL(mknod), REFUSE_CALL(mknodat),
        REFUSE_CALL(mkdir), REFUSE_CALL(mkdirat), REFUSE_CALL(rmdir), REFUSE_CALL(unlink), REFUSE_CALL(unlinkat),
        REFUSE_CALL(rename), REFUSE_CALL(renameat), REFUSE_CALL(renameat2), REFUSE_CALL(link), REFUSE_CALL(linkat),
        REFUSE_CALL(symlink), REFUSE_CALL(symlinkat), REFUSE_CALL(chmod), REFUSE_CALL(fchmod), REFUSE_CALL(fchmodat),
        ALLOW,
    };
    /* clang-format on */
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0)
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(rules), rules});
}
