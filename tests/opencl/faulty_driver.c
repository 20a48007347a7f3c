/* An OpenCL driver with one platform. It runs ON_LOAD when it is loaded, and ON_LISTING when it is asked
   for its devices, of which it has none. The compiler's command line defines both. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEVICE_NOT_FOUND = -1, PLATFORM_EXTENSIONS = 0x0904 };

__attribute__((constructor)) static void load(void) { ON_LOAD; }

static int get_device_ids(void) {
  ON_LISTING;
  return DEVICE_NOT_FOUND;
}

static int get_platform_info(void *platform, unsigned name, size_t room, char *value, size_t *size) {
  const char *text = name == PLATFORM_EXTENSIONS ? "cl_khr_icd" : "OpenCL 1.2 faulty";
  if (size) *size = strlen(text) + 1;
  if (value) snprintf(value, room, "%s", text);
  return 0;
}

static void *dispatch_table[256] = {[1] = get_platform_info, [2] = get_device_ids};
static void *only_platform = dispatch_table;

static int get_platform_ids(unsigned room, void **platforms, unsigned *count) {
  if (count) *count = 1;
  if (room) *platforms = &only_platform;
  return 0;
}

void *clGetExtensionFunctionAddress(const char *name) {
  if (!strcmp(name, "clIcdGetPlatformIDsKHR")) return get_platform_ids;
  if (!strcmp(name, "clGetPlatformInfo")) return get_platform_info;
  return NULL;
}
