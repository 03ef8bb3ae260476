/* `gradpipe chat`: a conversation in the terminal. */
#pragma once

int chat_main(int argc, char **argv);
