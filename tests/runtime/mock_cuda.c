/* A mock for libcuda, with two devices. It runs nothing: it enforces the driver API's rules and logs each launch,
 * reading the parameters by the types that the PTX declares. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, INVALID_PTX = 218, NOT_FOUND = 500 };
typedef struct { char *ptx; void *context; int waits; } Module;
typedef struct { Module *module; char *name, *entry; int shared_limit; } Function;
typedef struct { int id; union { char bytes[64]; void *pointer; int allowed; } value; } Attribute;
typedef struct { unsigned gx, gy, gz, bx, by, bz, shared; void *stream; Attribute *given; unsigned count; } Configuration;

int mock_major = 9, mock_minor = 0, mock_shared = 232448, mock_refuse_ptx, mock_launch_status, mock_loads, mock_depth;
int mock_quiet;
char mock_log[1 << 16];
static int initialised, contexts[2];
static void *stack[8];
#define CURRENT (mock_depth ? stack[mock_depth - 1] : NULL)
#define LOG(...) snprintf(mock_log + strlen(mock_log), sizeof mock_log - strlen(mock_log), __VA_ARGS__)

int cuInit(unsigned flags) { initialised = 1; return flags ? INVALID_VALUE : SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 2; return initialised ? SUCCESS : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { *device = 100 + ordinal; return SUCCESS; }
int cuDeviceGetName(char *name, int length, int device) { snprintf(name, length, "Mock %d", device); return SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &contexts[device - 100]; return SUCCESS; }
int cuCtxGetCurrent(void **context) { *context = CURRENT; return SUCCESS; }
int cuCtxPushCurrent_v2(void *context) { stack[mock_depth++] = context; return context ? SUCCESS : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **context) { *context = CURRENT; return mock_depth-- ? SUCCESS : INVALID_CONTEXT; }

int cuGetErrorName(int error, const char **name) {
  *name = error == INVALID_PTX ? "CUDA_ERROR_INVALID_PTX" : NULL;
  return *name ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
    case 16: *value = device == 100 ? 132 : 3; return SUCCESS;
    case 75: *value = mock_major; return SUCCESS;
    case 76: *value = mock_minor; return SUCCESS;
    case 97: *value = mock_shared; return SUCCESS;
  }
  return INVALID_VALUE;
}

int cuModuleLoadDataEx(Module **module, const char *image, unsigned count, int *options, void **values) {
  if (!CURRENT) return INVALID_CONTEXT;
  if (count != 2 || options[0] != 5 || options[1] != 6) return INVALID_VALUE;
  if (mock_refuse_ptx) {
    snprintf(values[0], (uintptr_t)values[1], "ptxas: line 7 is wrong");
    return INVALID_PTX;
  }
  *module = malloc(sizeof(Module));
  **module = (Module){strdup(image), CURRENT, strstr(image, "griddepcontrol.wait") != NULL};
  mock_loads++;
  return SUCCESS;
}

int cuModuleGetFunction(Function **function, Module *module, const char *name) {
  char heading[128];
  snprintf(heading, sizeof heading, ".entry %s(", name);
  char *entry = strstr(module->ptx, heading);
  *function = malloc(sizeof(Function));
  **function = (Function){module, strdup(name), entry, 48 * 1024};
  return entry ? SUCCESS : NOT_FOUND;
}

int cuFuncSetAttribute(Function *function, int attribute, int value) {
  function->shared_limit = value;
  return attribute == 8 && value <= mock_shared ? SUCCESS : INVALID_VALUE;
}

int cuLaunchKernelEx(const Configuration *c, Function *function, void **parameters, void **extra) {
  if (CURRENT != function->module->context) return INVALID_CONTEXT;
  if (!c->gx || c->gy * c->gz * c->by * c->bz != 1 || c->bx > 1024) return INVALID_VALUE;
  if ((int)c->shared > function->shared_limit || extra) return INVALID_VALUE;
  if (c->count != (unsigned)function->module->waits) return INVALID_VALUE; /* only a kernel that waits starts early */
  if (c->count && (c->given->id != 6 || c->given->value.allowed != 1)) return INVALID_VALUE;
  if (mock_quiet) return mock_launch_status;
  int device = (int *)CURRENT - contexts;
  LOG("%s %d %zu %u %u %u", function->name, device, (size_t)c->stream, c->gx, c->bx, c->shared);
  char *end = strchr(function->entry, ')');
  for (char *at = function->entry; (at = strstr(at + 1, ".param .")) && at < end; parameters++)
    LOG(" %lld", at[9] == '6' ? *(long long *)*parameters : *(int *)*parameters);
  LOG("\n");
  return mock_launch_status;
}

int cuStreamSynchronize(void *stream) {
  LOG("wait %zu\n", (size_t)stream);
  return CURRENT ? SUCCESS : INVALID_CONTEXT;
}
