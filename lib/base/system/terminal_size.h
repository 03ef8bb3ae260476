/* The size of a terminal, in characters. */
#pragma once

typedef struct {
    int rows, columns;
} terminal_size;

/* 24 by 80 if the terminal does not tell, or the descriptor is not one. */
terminal_size terminal_size_of(int descriptor);
