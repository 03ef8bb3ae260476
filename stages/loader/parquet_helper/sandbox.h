#pragma once

/* From now on the kernel lets this process neither make a socket, start a program, nor write or remove a file. A kernel
 * without seccomp refuses nothing, and leaves only DuckDB's own settings in force. */
void sandbox_enter(void);
