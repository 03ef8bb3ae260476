/* `gradpipe predict`: a classifier's answer for each text. */
#pragma once

int predict_main(int argc, char **argv);
