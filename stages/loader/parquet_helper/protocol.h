/* What the loader and its Parquet helper say to each other, over the socket that is the helper's standard input.
 *
 * The loader sends a file_path, whole. The helper answers with msgpack values: a map for each row, and then either nil
 * at the file's end or the array [error kind, error text]. After nil it waits for the next path.
 *
 * The helper is a program of its own because conda-forge's DuckDB needs a newer C++ library than the one that ZeroMQ
 * brings into the loader, and because a damaged file may crash DuckDB. */
#pragma once

/* From the programs' folder. */
#define PARQUET_HELPER "../lib/gradpipe/parquet-helper"
