/* What host.py calls in the C library. The build makes the cffi module host_h.py of this file. */

void *malloc(size_t size);
int mprotect(void *address, size_t size, int protection);
typedef struct {
  const char *file_name;
  void *file_base;
  const char *symbol_name;
  void *symbol_address;
} Dl_info;

int dladdr(const void *address, Dl_info *);
unsigned long getauxval(unsigned long entry);
int munmap(void *address, size_t byte_count);
