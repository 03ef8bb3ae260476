/* `gradpipe cache`: lists the token cache, or clears it. */
#pragma once

int cache_main(int argc, char **argv);
