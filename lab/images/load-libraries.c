/* Loads each named library as an application would, and prints one line for each:
 *
 *     libcuda.so.1: loaded, CUDA 13000
 *     libnvidia-ml.so.1: loaded
 *     libmissing.so.1: failed, <the loader's reason>
 *
 * Exits 1 if any failed. */
#include <dlfcn.h>
#include <stdio.h>

static int load(const char *name) {
    void *library = dlopen(name, RTLD_NOW);
    if (!library) {
        printf("%s: failed, %s\n", name, dlerror());
        return 1;
    }

    int (*get_cuda_version)(int *) = (int (*)(int *))dlsym(library, "cuDriverGetVersion");
    if (!get_cuda_version) {
        printf("%s: loaded\n", name);
        return 0;
    }

    int version = 0;
    int status = get_cuda_version(&version);
    if (status != 0) {
        printf("%s: failed, cuDriverGetVersion returned %d\n", name, status);
        return 1;
    }
    printf("%s: loaded, CUDA %d\n", name, version);
    return 0;
}

int main(int argc, char **argv) {
    int failed = 0;
    int i;
    for (i = 1; i < argc; i++)
        failed |= load(argv[i]);
    return failed;
}
