/* `gradpipe export`: a model folder from any checkpoint of a run. */
#pragma once

int export_main(int argc, char **argv);
