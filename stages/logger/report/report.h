/* `gradpipe report`: a run as one HTML page that needs no other file and no network. */
#pragma once

int report_main(int argc, char **argv);
