/* libcuda's entry points with the signatures of cuda.h, and a PTX interpreter that shares
 * nothing with the simulator's. The visible device's name says how it behaves. */
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    INVALID_VALUE = 1, OUT_OF_MEMORY = 2, ECC_UNCORRECTABLE = 214, INVALID_PTX = 218,
    JIT_COMPILER_NOT_FOUND = 221, ILLEGAL_ADDRESS = 700, UNKNOWN = 999,
};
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

/* The interpreter. Each register, parameter and literal of the kernel has a cell. */
enum { ROOM = 64 };
typedef struct {
    char name[ROOM];
    union { uint64_t u64; uint32_t u32; float f32; };
} Cell;
enum { MOVE_32, MOVE_64, ADD, XOR, MULTIPLY, MAD, FMA, TO_FLOAT, TO_INTEGER, STORE, RETURN };
static const struct { const char *name; int code; } OPCODES[] = {
    {"mov.u32", MOVE_32}, {"ld.param.u32", MOVE_32}, {"ld.param.u64", MOVE_64},
    {"cvta.to.global.u64", MOVE_64}, {"add.u64", ADD}, {"xor.b32", XOR},
    {"mul.wide.u32", MULTIPLY}, {"mad.lo.u32", MAD}, {"fma.rn.f32", FMA},
    {"cvt.rn.f32.u32", TO_FLOAT}, {"cvt.rzi.u32.f32", TO_INTEGER}, {"st.global.u32", STORE},
    {"ret", RETURN}, {NULL, 0},
};
static Cell cells[ROOM];
static struct { int code; Cell *operands[4]; } program[ROOM];
static struct { Cell *cell; int bits; } declared[ROOM];
static int program_length, declared_count, launch_result;
static char entry[ROOM];

static Cell *cell(const char *name) {
    Cell *found = cells;
    while (*found->name && strcmp(found->name, name))
        if (++found == cells + ROOM) abort();
    if (!*found->name) {
        snprintf(found->name, ROOM, "%s", name);
        if (strchr(name, '.')) found->f32 = strtof(name, NULL);
        else found->u64 = strtoull(name, NULL, 0);
    }
    return found;
}

static int parse_statement(char *text) {
    const char *separators = " \n,[]";
    char *word = strtok(text, separators);
    if (!word || !strcmp(word, ".reg")) return 0;
    int known = 0;
    while (OPCODES[known].name && strcmp(OPCODES[known].name, word)) known++;
    if (!OPCODES[known].name || program_length == ROOM) return INVALID_PTX;
    program[program_length].code = OPCODES[known].code;
    for (int i = 0; i < 4 && (word = strtok(NULL, separators)); i++)
        program[program_length].operands[i] = cell(word);
    program_length++;
    return 0;
}

static int parse(char *text) {
    char name[ROOM], *at = strstr(text, ".entry "), *body = strchr(text, '{'), *end;
    if (!at || !body || sscanf(at, ".entry %63[^(]", entry) != 1) return INVALID_PTX;
    while ((at = strstr(at + 1, ".param ")) && at < body) {
        if (sscanf(at, ".param .u%d %63[^,)]", &declared[declared_count].bits, name) != 2)
            return INVALID_PTX;
        declared[declared_count++].cell = cell(name);
    }
    for (at = body + 1; (end = strchr(at, ';')); at = end + 1) {
        *end = 0;
        if (parse_statement(at)) return INVALID_PTX;
    }
    return 0;
}

static int run_thread(void) {
    for (int i = 0; i < program_length; i++) {
        Cell **operands = program[i].operands;
        Cell *d = operands[0], *a = operands[1], *b = operands[2], *c = operands[3];
        switch (program[i].code) {
        case MOVE_32: d->u32 = a->u32; break;
        case MOVE_64: d->u64 = a->u64; break;
        case ADD: d->u64 = a->u64 + b->u64; break;
        case XOR: d->u32 = a->u32 ^ b->u32; break;
        case MULTIPLY: d->u64 = (uint64_t)a->u32 * b->u32; break;
        case MAD: d->u32 = a->u32 * b->u32 + c->u32; break;
        case FMA: d->f32 = (double)a->f32 * b->f32 + c->f32; break;
        case TO_FLOAT: d->f32 = a->u32; break;
        case TO_INTEGER: d->u32 = a->f32; break;
        case STORE:
            if (d->u64 - ADDRESS >= memory_bytes || d->u64 % 4) return ILLEGAL_ADDRESS;
            memory[(d->u64 - ADDRESS) / 4] = a->u32;
            break;
        case RETURN: return 0;
        }
    }
    return 0;
}

int cuInit(unsigned flags) {
    REQUIRE(flags == 0);
    if (is("crash")) raise(SIGSEGV);
    if (is("killed")) raise(SIGKILL);
    while (is("hang")) pause();
    return is("odd") ? UNKNOWN : 0;
}

int cuGetErrorName(int error, const char **name) {
    *name = error == ECC_UNCORRECTABLE ? "CUDA_ERROR_ECC_UNCORRECTABLE" : NULL;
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
    REQUIRE(device == DEVICE && !is("prohibited"));
    *context = CONTEXT;
    return is("full") ? OUT_OF_MEMORY : 0;
}

int cuCtxSetCurrent(void *context) {
    current = context;
    return 0;
}

int cuModuleLoadData(void **module, const void *image) {
    REQUIRE(current == CONTEXT);
    *module = MODULE;
    if (!dlopen("libnvidia-ptxjitcompiler.so.1", RTLD_NOW)) return JIT_COMPILER_NOT_FOUND;
    return parse(strdup(image));
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    REQUIRE(module == MODULE && !strcmp(name, entry));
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
    REQUIRE(!shared_bytes && !stream && !extra);
    for (int i = 0; i < declared_count; i++)
        memcpy(&declared[i].cell->u64, parameters[i], declared[i].bits / 8);
    Cell *block = cell("%ctaid.x"), *thread = cell("%tid.x");
    cell("%ntid.x")->u32 = block_x;
    for (block->u32 = 0; block->u32 < grid_x; block->u32++)
        for (thread->u32 = 0; thread->u32 < block_x && !launch_result; thread->u32++)
            launch_result = run_thread();
    if (is("wrong")) memory[77]++;
    return 0;
}

int cuCtxSynchronize(void) { return is("ecc") ? ECC_UNCORRECTABLE : launch_result; }

int cuMemcpyDtoH_v2(void *destination, unsigned long long source, size_t bytes) {
    REQUIRE(source == ADDRESS && bytes == memory_bytes);
    memcpy(destination, memory, bytes);
    return 0;
}
