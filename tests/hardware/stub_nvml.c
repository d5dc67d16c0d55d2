/* NVML as driver 375 had it: two GPUs on a PCIe switch, and none of the newer symbols.
   The structures have their old sizes. XID 79 is raised while the file $STUB_XID exists. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct { unsigned index; } Gpu;
typedef struct { char bus_id[16]; unsigned domain, bus, device, device_id, subsystem_id, reserved[4]; } Pci;
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { Gpu *gpu; unsigned long long type, data; } Event;
enum { SUCCESS, TIMEOUT = 10 };

static Gpu gpus[] = {{0}, {1}};

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) { *gpu = &gpus[index]; return SUCCESS; }
int nvmlDeviceGetMinorNumber(Gpu *gpu, unsigned *minor) { *minor = 1 - gpu->index; return SUCCESS; }
int nvmlDeviceGetTopologyCommonAncestor(Gpu *a, Gpu *b, int *level) { *level = 10; return SUCCESS; }
int nvmlEventSetCreate(void **set) { *set = gpus; return SUCCESS; }
int nvmlDeviceRegisterEvents(Gpu *gpu, unsigned long long types, void *set) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  snprintf(text, size, "375.26");
  return SUCCESS;
}

int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
  snprintf(text, size, "GPU-stub-%u", gpu->index);
  return SUCCESS;
}

int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) {
  snprintf(text, size, "Tesla M40\033[2J\nforged");
  return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *memory) {
  *memory = (Memory){12ULL << 30, 12ULL << 30, 0};
  return SUCCESS;
}

int nvmlDeviceGetPciInfo_v2(Gpu *gpu, Pci *pci) {
  *pci = (Pci){.domain = 0xfe, .bus = 0x84 + gpu->index};
  return SUCCESS;
}

int nvmlEventSetWait(void *set, Event *event, unsigned milliseconds) {
  usleep(20000);
  if (!getenv("STUB_XID") || unlink(getenv("STUB_XID"))) return TIMEOUT;
  *event = (Event){&gpus[1], 8, 79};
  return SUCCESS;
}
