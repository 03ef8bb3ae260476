/* `gradpipe doctor`: names this machine's devices and libraries, and runs each kernel against `ref`. */
#pragma once

int doctor_main(int argc, char **argv);
