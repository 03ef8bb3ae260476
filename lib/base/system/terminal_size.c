#include "base/system/terminal_size.h"

#include <sys/ioctl.h>

terminal_size terminal_size_of(int descriptor) {
    struct winsize size = {0};
    ioctl(descriptor, TIOCGWINSZ, &size);
    return (terminal_size){size.ws_row ? size.ws_row : 24, size.ws_col ? size.ws_col : 80};
}
