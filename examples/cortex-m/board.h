/* All that the program needs of its board. */
void print(const char *text);
void print_number(unsigned number);
void stop(int status);
