/* What host.py calls in the C library. The build makes the cffi module host_h.py of this file. */

void *malloc(size_t size);
int mprotect(void *address, size_t size, int protection);
unsigned long getauxval(unsigned long entry);
int munmap(void *address, size_t byte_count);
