/* libcuda's entry points with the signatures of cuda.h, and a second opinion on the kernel.
 * The visible device's name says how it behaves. */
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, ECC = 214, NO_COMPILER = 221, UNKNOWN = 999 };
#define REQUIRE(condition) if (!(condition)) return INVALID_VALUE
/* Handles and addresses have high bits, which an argument passed as an int would lose. */
#define CONTEXT ((void *)0x1100000001)
#define MODULE ((void *)0x2200000002)
#define FUNCTION ((void *)0x3300000003)
#define ADDRESS 0x7f4400000000ULL
#define DEVICE 7

static uint32_t *memory;
static size_t memory_bytes;
static void *current;

static int is(const char *name) { return !strcmp(getenv("CUDA_VISIBLE_DEVICES"), name); }

int cuInit(unsigned flags) {
    REQUIRE(flags == 0);
    if (is("crash")) raise(SIGSEGV);
    if (is("killed")) raise(SIGKILL);
    while (is("hang")) pause();
    return is("odd") ? UNKNOWN : 0;
}

int cuGetErrorName(int error, const char **name) {
    *name = error == ECC ? "CUDA_ERROR_ECC_UNCORRECTABLE" : NULL;
    return *name ? 0 : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal) {
    REQUIRE(ordinal == 0);
    *device = DEVICE;
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    REQUIRE(attribute == 20 && device == DEVICE);
    *value = is("exclusive") ? 3 : is("prohibited") ? 2 : 0;
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    REQUIRE(device == DEVICE && !is("exclusive"));
    *context = CONTEXT;
    return is("full") ? OUT_OF_MEMORY : 0;
}

int cuCtxSetCurrent(void *context) {
    current = context;
    return 0;
}

int cuModuleLoadData(void **module, const void *image) {
    REQUIRE(current == CONTEXT && strstr(image, ".entry check("));
    *module = MODULE;
    return dlopen("libnvidia-ptxjitcompiler.so.1", RTLD_NOW) ? 0 : NO_COMPILER;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    REQUIRE(module == MODULE && !strcmp(name, "check"));
    *function = FUNCTION;
    return 0;
}

int cuMemAlloc_v2(unsigned long long *address, size_t bytes) {
    memory = calloc(memory_bytes = bytes, 1);
    *address = ADDRESS;
    return 0;
}

int cuLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void *stream, void **parameters, void **extra) {
    REQUIRE(function == FUNCTION && grid_y * grid_z * block_y * block_z == 1);
    REQUIRE(!shared_bytes && !stream && !extra && grid_x * block_x * 4 == memory_bytes);
    REQUIRE(*(unsigned long long *)parameters[0] == ADDRESS);
    for (uint32_t i = 0; i < grid_x * block_x; i++)
        memory[i] = (i * 2654435761u + *(uint32_t *)parameters[1]) ^ (uint32_t)(i * 3.0f + 1.0f);
    if (is("wrong")) memory[77]++;
    return 0;
}

int cuCtxSynchronize(void) { return is("ecc") ? ECC : 0; }

int cuMemcpyDtoH_v2(void *destination, unsigned long long source, size_t bytes) {
    REQUIRE(source == ADDRESS && bytes == memory_bytes);
    memcpy(destination, memory, bytes);
    return 0;
}
